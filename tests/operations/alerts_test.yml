# For `promtool test rules`. Asking ALERTS keeps the alerts' wording out of the expectations.
rule_files:
  - ../../config/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: only a router that stays down alerts
    interval: 1m
    input_series:
      - {series: 'up{job="mlx-swap", instance="gone"}', values: 1 0 0 0 0}
      - {series: 'up{job="mlx-swap", instance="restarted"}', values: 1 1 1 0 0}
      - {series: 'up{job="other", instance="other"}', values: 0 0 0 0 0}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, model) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="MlxSwapDown", instance="gone"}', value: 1}

  - name: only a machine that a front goes on missing alerts
    interval: 1m
    input_series:
      - {series: 'mlx_swap_front_machine_up{instance="front", machine="gone"}', values: 1 0 0 0 0}
      - {series: 'mlx_swap_front_machine_up{instance="front", machine="restarted"}', values: 1 1 1 0 0}
    promql_expr_test:
      - expr: count by (alertname, machine) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="MlxSwapMachineDown", machine="gone"}', value: 1}

  - name: costly evictions for room are thrashing, but cheap or idle ones are not
    interval: 1m
    input_series:
      - {series: 'mlx_swap_evictions_total{instance="costly", model="a", reason="budget"}', values: 0+1x20}
      - {series: 'mlx_swap_evictions_total{instance="costly", model="b", reason="capacity"}', values: 0+1x20}
      - {series: 'mlx_swap_load_duration_seconds_sum{instance="costly", model="a"}', values: 0+20x20}
      - {series: 'mlx_swap_evictions_total{instance="cheap", model="a", reason="budget"}', values: 0+5x20}
      - {series: 'mlx_swap_load_duration_seconds_sum{instance="cheap", model="a"}', values: 0+2x20}
      - {series: 'mlx_swap_evictions_total{instance="idle", model="a", reason="idle"}', values: 0+5x20}
      - {series: 'mlx_swap_load_duration_seconds_sum{instance="idle", model="a"}', values: 0+20x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MlxSwapThrashing", instance="costly"}', value: 1}

  - name: crashes and failed starts add up to a crash loop, which ends when they do
    interval: 1m
    input_series:
      - {series: 'mlx_swap_worker_crashes_total{instance="mac", model="looping"}', values: 0 1 1 2+0x20}
      - {series: 'mlx_swap_loads_total{instance="mac", model="looping", result="failure"}', values: 0 0 1 2+0x20}
      - {series: 'mlx_swap_worker_crashes_total{instance="mac", model="once"}', values: 0 1+0x22}
      - {series: 'mlx_swap_loads_total{instance="mac", model="once", result="failure"}', values: 0+0x23}
      - {series: 'mlx_swap_loads_total{instance="mac", model="once", result="success"}', values: 0+5x23}
      - {series: 'mlx_swap_loads_total{instance="mac", model="unknown", result="failure"}', values: 0+5x23}
    alert_rule_test:
      - alertname: MlxSwapCrashLoop
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: mac, model: looping}
            exp_annotations:
              summary: looping keeps failing on mac
              description: The cause is in `mlx-swap logs MODEL` and on the status page.
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: memory that comes back late is no alert
    interval: 1m
    input_series:
      - {series: 'mlx_swap_memory_not_returned_bytes{instance="mac", model="lost"}', values: 0 4e9+0x9}
      - {series: 'mlx_swap_memory_not_returned_bytes{instance="mac", model="late"}', values: 0 4e9 4e9 0+0x7}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="MlxSwapMemoryNotReturned", instance="mac", model="lost"}', value: 1}

  - name: a queue is stuck unless it moves or waits for a download
    interval: 1m
    input_series:
      - {series: 'mlx_swap_oldest_waiter_age_seconds{instance="mac", model="stuck"}', values: 0+60x6}
      - {series: 'mlx_swap_worker_state{instance="mac", model="stuck", state="downloading"}', values: 0+0x6}
      - {series: 'mlx_swap_oldest_waiter_age_seconds{instance="mac", model="moving"}', values: 30+0x6}
      - {series: 'mlx_swap_oldest_waiter_age_seconds{instance="mac", model="new"}', values: 0+60x6}
      - {series: 'mlx_swap_worker_state{instance="mac", model="new", state="downloading"}', values: 1+0x4 0 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="MlxSwapQueueStuck", instance="mac", model="stuck"}', value: 1}

  - name: a registry that is soon mended is no alert
    interval: 1m
    input_series:
      - {series: 'mlx_swap_registry_valid{instance="broken"}', values: 1 0+0x8}
      - {series: 'mlx_swap_registry_valid{instance="mended"}', values: 1 0 0 1+0x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="MlxSwapRegistryInvalid", instance="broken"}', value: 1}
