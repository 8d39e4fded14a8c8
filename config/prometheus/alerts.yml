groups:
  - name: mlx-swap
    rules:
      - alert: MlxSwapDown
        expr: up{job="mlx-swap"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} can't be scraped"
          description: The router is not running, or the scrape's key is missing or wrong.

      - alert: MlxSwapMachineDown
        expr: mlx_swap_front_machine_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The front {{ $labels.instance }} can't use {{ $labels.machine }}"
          description: "`mlx-swap ps` against the front gives the cause."

      # Swapping is the router's job. It is thrashing when loads take a large share of the time.
      - alert: MlxSwapThrashing
        expr: |
          sum by (instance) (increase(mlx_swap_evictions_total{reason=~"capacity|budget|pressure"}[10m])) > 10
          and
          sum by (instance) (rate(mlx_swap_load_duration_seconds_sum[10m])) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} spends over a fifth of its time loading models that evict each other"
          description: Raise memory_budget, max_resident_models or fair_wait, or move a model to another machine.

      - alert: MlxSwapCrashLoop
        expr: |
          sum by (instance, model) (increase(mlx_swap_worker_crashes_total[10m]))
          + sum by (instance, model) (increase(mlx_swap_loads_total{result="failure"}[10m]))
          >= 3
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} keeps failing on {{ $labels.instance }}"
          description: The cause is in `mlx-swap logs MODEL` and on the status page.

      - alert: MlxSwapMemoryNotReturned
        expr: mlx_swap_memory_not_returned_bytes > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Wired memory has not come back since {{ $labels.model }} exited on {{ $labels.instance }}"
          description: Only a reboot may free it. If the worker needed SIGKILL, raise its stop_timeout.

      # A first download may rightly take this long.
      - alert: MlxSwapQueueStuck
        expr: |
          mlx_swap_oldest_waiter_age_seconds > 120
          unless on (instance, model)
          max_over_time(mlx_swap_worker_state{state="downloading"}[2m]) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "A request for {{ $labels.model }} has waited over two minutes on {{ $labels.instance }}"
          description: The status page says what it waits for. Set drain_timeout if long requests hold the room.

      - alert: MlxSwapRegistryInvalid
        expr: mlx_swap_registry_valid == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} can't use its registry file"
          description: The router runs on the last good one, but would not start again. Run `mlx-swap check FILE`.
