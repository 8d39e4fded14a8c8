"""Prometheus series. A name or route that a client made up never becomes a label."""

import math
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from router.api import status
from router.api.traffic import BUCKET_SECONDS, NO_MODEL, PREFIX, Traffic
from router.journal import Happening, What
from router.pool.pool import Pool
from router.reloading import Reloader
from router.scheduler.states import Reason, State

_EVICTION_REASONS = [reason for reason in Reason if reason not in (Reason.FAILURE, Reason.SHUTDOWN)]

ROUTER_GAUGES = {
    "budget_bytes": ("memory_budget_bytes", "The most memory that all workers may be charged."),
    "charged_bytes": ("memory_charged_bytes", "What all workers are charged, spares included."),
    "spare_bytes": ("spare_memory_bytes", "What spares are charged."),
    "system_total_bytes": ("system_memory_total_bytes", "The machine's memory, or the cgroup's limit."),
    "system_available_bytes": ("system_memory_available_bytes", "Memory to be had, page cache included."),
    "system_wired_bytes": ("system_memory_wired_bytes", "Wired memory, on macOS."),
    "pressure": ("memory_pressure", "1 while system memory use is too high."),
}
_MODEL_GAUGES = {
    "memory_bytes": ("worker_memory_bytes", "The measured size of the worker's process tree."),
    "charged_bytes": ("worker_charged_bytes", "The larger of the worker's expected and measured size."),
    "in_flight": ("in_flight_requests", "Requests that hold a lease."),
    "queued": ("queued_requests", "Requests that wait for a lease."),
    "oldest_wait_seconds": ("oldest_waiter_age_seconds", "How long the first request in the queue has waited."),
    "not_returned_bytes": ("memory_not_returned_bytes", "Wired memory still missing after the worker's exit."),
}


class Metrics(Collector):
    def __init__(self, pool: Pool, reloader: Reloader) -> None:
        self._pool, self._reloader = pool, reloader
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry(auto_describe=False)
        self.registry.register(self)  # first, so that the series it starts at zero are in the same scrape
        prometheus.ProcessCollector(registry=self.registry)
        self.traffic = Traffic(self.registry, pool.registry.is_real)
        self._loads = self._counter("loads", "Starts of a worker.", "result")
        self._evictions = self._counter("evictions", "Workers evicted.", "reason")
        self._released = self._counter("released_bytes", "Memory that evicted workers held at their end.", "reason")
        self._crashes = self._counter("worker_crashes", "Workers that died or wedged after loading.")
        self._kills = self._counter("forced_kills", "Workers that needed SIGKILL.")
        self._load_time = self._histogram("load_duration", "From a worker's start to its readiness.")
        self._drain_time = self._histogram("drain_duration", "From an evicted worker's drain to its SIGTERM.")
        self._stop_time = self._histogram("eviction_duration", "From SIGTERM to the exit of the whole tree.")
        self._zeroed: set[str] = set()
        pool.journal.listeners.append(self._count)

    def _counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(PREFIX + name, text, ["model", *labels], registry=self.registry)

    def _histogram(self, name: str, text: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"{PREFIX}{name}_seconds", text, ["model"], buckets=BUCKET_SECONDS, registry=self.registry
        )

    def _count(self, happening: Happening) -> None:
        model = happening.model or NO_MODEL
        match happening.type:
            case What.LOADED:
                self._loads.labels(model, "success").inc()
                self._load_time.labels(model).observe(happening.seconds or 0)
            case What.LOAD_FAILED:
                self._loads.labels(model, "failure").inc()
            case What.EVICTED:
                self._evictions.labels(model, happening.reason).inc()
                self._released.labels(model, happening.reason).inc(happening.size_bytes or 0)
                self._drain_time.labels(model).observe(happening.drain_seconds or 0)
                self._stop_time.labels(model).observe(happening.seconds or 0)
            case What.CRASHED:
                self._crashes.labels(model).inc()
            case What.KILLED:
                self._kills.labels(model).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        memory, models = status.memory(self._pool), status.models(self._pool)
        for key, (name, text) in ROUTER_GAUGES.items():
            if memory[key] is not None or key == "budget_bytes":
                yield GaugeMetricFamily(PREFIX + name, text, math.inf if memory[key] is None else memory[key])
        yield GaugeMetricFamily(PREFIX + "registry_valid", "0 while the file can't be used.", not self._reloader.error)
        models = [model for model in models if self._pool.registry.is_real(model["id"])]
        for key, (name, text) in _MODEL_GAUGES.items():
            family = GaugeMetricFamily(PREFIX + name, text, labels=["model"])
            for model in models:
                family.add_metric([model["id"]], model[key] or 0)
            yield family
        states = GaugeMetricFamily(PREFIX + "worker_state", "1 for the model's state.", labels=["model", "state"])
        for model in models:
            self._start_at_zero(model["id"])
            for state in State:
                states.add_metric([model["id"], state], model["state"] == state)
        yield states

    def _start_at_zero(self, model: str) -> None:
        """`increase` can't see the first step of a counter that appears with it."""
        if model not in self._zeroed:
            self._zeroed.add(model)
            for result in ("success", "failure"):
                self._loads.labels(model, result)
            for reason in _EVICTION_REASONS:
                self._evictions.labels(model, reason)
                self._released.labels(model, reason)
            self._crashes.labels(model)
            self._kills.labels(model)
