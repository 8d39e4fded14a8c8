"""Prometheus series. A name or route that a client made up never becomes a label."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.calls.call import Call
from router.calls.caller import Caller, key_digest
from router.calls.reading import UPSTREAM_PREFIX
from router.config import Key
from router.journal import GuessSettled, Happening, Report, StoreUsed, Used, What
from router.pool.pool import Pool
from router.pool.view import Status
from router.reloading import Reloader
from router.scheduler.states import Reason, State
from workers.contract.kinds import KINDS

PREFIX = "mlx_swap_"
NO_MODEL = "unknown"
BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_ROUTES = {route for kind in KINDS.values() for route in kind.routes}
_ROUTES |= {"/v1/images/generations", "/v1/images/edits", "/v1/moderations"}
_ROUTES |= {"/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens"}
# A model has some 40 series, all 0 until it is used. Past this many models, an unused one has only its state.
MOST_UNUSED_MODELS = 200
MOST_UNUSED_KEYS = 10
SAMPLES_AT_ONCE = 500
_EVICTION_REASONS = [reason for reason in Reason if reason not in (Reason.FAILURE, Reason.SHUTDOWN)]

ROUTER_GAUGES = {
    "budget_bytes": ("memory_budget_bytes", "The most memory that all workers may be charged."),
    "charged_bytes": ("memory_charged_bytes", "What all workers are charged, spares included."),
    "spare_bytes": ("spare_memory_bytes", "What spares are charged."),
    "system_total_bytes": ("system_memory_total_bytes", "The machine's memory, or the cgroup's limit."),
    "system_available_bytes": ("system_memory_available_bytes", "Memory to be had, page cache included."),
    "system_wired_bytes": ("system_memory_wired_bytes", "Wired memory, on macOS."),
    "pressure": ("memory_pressure", "1 while system memory use is too high."),
    "registry_valid": ("registry_valid", "0 while the file can't be used."),
    "prompt_store_bytes": ("prompt_store_bytes", "What saved prompts take on disk."),
}
_MODEL_GAUGES = {
    "memory_bytes": ("worker_memory_bytes", "The measured size of the worker's process tree."),
    "charged_bytes": ("worker_charged_bytes", "What the worker counts for in the budget."),
    "in_flight": ("in_flight_requests", "Requests that hold a lease."),
    "queued": ("queued_requests", "Requests that wait for a lease."),
    "waiting_for_memory": ("requests_waiting_for_memory", "Requests that wait in the worker for a larger charge."),
    "oldest_wait_seconds": ("oldest_waiter_age_seconds", "How long the oldest request in the queue has waited."),
    "not_returned_bytes": ("memory_not_returned_bytes", "Wired memory still missing after the worker's exit."),
}


def _counter(
    registry: prometheus.CollectorRegistry, name: str, text: str, labels: Sequence[str] = ()
) -> prometheus.Counter:
    return prometheus.Counter(PREFIX + name, text, ["model", *labels], registry=registry)


def _histogram(
    registry: prometheus.CollectorRegistry, name: str, text: str, labels: Sequence[str] = ()
) -> prometheus.Histogram:
    return prometheus.Histogram(
        f"{PREFIX}{name}_seconds", text, ["model", *labels], buckets=BUCKET_SECONDS, registry=registry
    )


@lru_cache(maxsize=1)
def _key_names(keys: tuple[Key, ...]) -> dict[str, str]:
    return {key_digest(key.key): key.name or "" for key in keys}


def _route_label(route: str) -> str:
    """Clients choose the paths under /v1/ and /upstream/. Any other route is one of the router's own."""
    if route.startswith(UPSTREAM_PREFIX):
        return "/upstream"
    return route if route in _ROUTES or not route.startswith("/v1/") else "other"


class Traffic:
    """The series that every call adds to."""

    def __init__(self, registry: prometheus.CollectorRegistry, is_real: Callable[[str], bool]) -> None:
        self._is_real = is_real
        text = "Requests by outcome; 499 if the client left."
        requests = _counter(registry, "requests", text, ["route", "status", "key"])
        duration = _histogram(registry, "request_duration", "From a request's arrival to its last byte.")
        first_byte = _histogram(registry, "first_byte", "From a request's arrival to its answer's first byte.")
        text = "From asking for a lease to getting it, any load included."
        queue_wait = _histogram(registry, "queue_wait", text, ["priority"])
        # Looking a series up by its labels costs more than adding to it.
        self._requests, self._duration = cache(requests.labels), cache(duration.labels)
        self._first_byte, self._queue_wait = cache(first_byte.labels), cache(queue_wait.labels)

    def observe(self, call: Call) -> None:
        model = name if (name := call.model_name) and self._is_real(name) else NO_MODEL
        self._requests(model, _route_label(call.route), call.status, call.caller.key_name).inc()
        if lease := call.lease:
            self._duration(model).observe(lease.now() - call.began_at)
            self._queue_wait(model, lease.priority).observe(lease.wait_seconds)
            if call.first_byte_at:
                self._first_byte(model).observe(call.first_byte_at - call.began_at)


class Metrics:
    def __init__(self, pool: Pool, reloader: Reloader) -> None:
        self._pool, self._reloader = pool, reloader
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.traffic = Traffic(registry, pool.registry.is_real)
        self._loads = _counter(registry, "loads", "Starts of a worker.", ["result"])
        self._evictions = _counter(registry, "evictions", "Workers evicted.", ["reason"])
        self._released = _counter(registry, "released_bytes", "What evicted workers held at their end.", ["reason"])
        self._crashes = _counter(registry, "worker_crashes", "Workers that died or wedged after loading.")
        self._kills = _counter(registry, "forced_kills", "Workers that needed SIGKILL.")
        self._load_time = _histogram(registry, "load_duration", "From a worker's start to its readiness.")
        self._drain_time = _histogram(registry, "drain_duration", "From an evicted worker's drain to its SIGTERM.")
        self._stop_time = _histogram(registry, "eviction_duration", "From SIGTERM to the exit of the whole tree.")
        self._prefetches = _counter(registry, "prefetches", "Loads on a guess, by whether a request came.", ["result"])
        self._prompt_tokens = _counter(registry, "prompt_tokens", "Tokens in prompts, cached ones included.", ["key"])
        self._cached_tokens = _counter(
            registry, "cached_tokens", "Tokens in prompts that were not read again.", ["key"]
        )
        self._generated_tokens = _counter(registry, "generated_tokens", "Tokens in answers.", ["key"])
        self._audio = _counter(registry, "audio_seconds", "Audio that was heard or spoken.", ["key"])
        self._generation_time = _counter(registry, "generation_seconds", "Time that answers took to generate.")
        self._speed = prometheus.Gauge(
            f"{PREFIX}tokens_per_second", "How fast the latest answer was generated.", ["model"], registry=registry
        )
        self._store = {
            "save": _counter(registry, "prompt_store_saves", "Prompts written to the prompt store."),
            "hit": _counter(registry, "prompt_store_hits", "Requests that a saved prompt served."),
            "miss": _counter(registry, "prompt_store_misses", "Requests for which the prompt store had nothing."),
        }
        self._zeroed: set[str] = set()
        self._one_scrape = asyncio.Lock()
        pool.journal.listeners.append(self._count_happening)
        pool.subscribers.append(self._count_report)

    def _count_happening(self, happening: Happening) -> None:
        model = happening.model or NO_MODEL
        match happening.type:
            case What.LOADED:
                self._start_at_zero(model)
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

    def _count_report(self, report: Report) -> None:
        model = report.model
        match report:
            case Used(usage=usage):
                key = _key_names(self._pool.config.keys).get(report.key_id, "")
                self._prompt_tokens.labels(model, key).inc(usage.prompt_tokens)
                self._cached_tokens.labels(model, key).inc(usage.cached_tokens)
                self._generated_tokens.labels(model, key).inc(usage.generated_tokens)
                self._audio.labels(model, key).inc(usage.audio_seconds)
                self._generation_time.labels(model).inc(usage.generation_seconds)
                if usage.generated_tokens > 1 and usage.generation_seconds > 0:
                    self._speed.labels(model).set(usage.generated_tokens / usage.generation_seconds)
            case StoreUsed():
                self._store[report.event].labels(model).inc()
            case GuessSettled():
                self._prefetches.labels(model, "used" if report.used else "wasted").inc()

    def _start_at_zero(self, model: str) -> None:
        """`increase` can't see the first step of a counter that appears with it."""
        if model in self._zeroed:
            return
        self._zeroed.add(model)
        for series, values in (
            (self._loads, ("success", "failure")),
            (self._evictions, _EVICTION_REASONS),
            (self._released, _EVICTION_REASONS),
            (self._prefetches, ("used", "wasted")),
        ):
            for value in values:
                series.labels(model, value)
        keys = [key.name or "" for key in self._pool.config.keys if key.allows(model)][:MOST_UNUSED_KEYS] or [""]
        for series, key in itertools.product(
            (self._prompt_tokens, self._cached_tokens, self._generated_tokens, self._audio), keys
        ):
            series.labels(model, key)
        for series in (self._crashes, self._kills, self._generation_time, *self._store.values()):
            series.labels(model)

    async def scrape(self, caller: Caller) -> bytes:
        async with self._one_scrape:
            registry, view = self._pool.registry, self._pool.view
            for name in list(itertools.islice(filter(registry.is_real, registry.models), MOST_UNUSED_MODELS)):
                if name not in self._zeroed:
                    self._start_at_zero(name)
                    await asyncio.sleep(0)
            models: dict[str, Status | None] = dict.fromkeys(filter(registry.is_real, registry.models))
            models |= {each["id"]: each for each in view.active_models() if each["id"] in models or each["pid"]}
            router = view.memory() | {
                "budget_bytes": view.budget_bytes,
                "registry_valid": not self._reloader.error,
                "prompt_store_bytes": self._pool.prompt_store_bytes,
            }
            known = dict(registry.models)

            def shows(labels: dict[str, str]) -> bool:
                is_own = labels.get("key", caller.key_name) == caller.key_name
                return is_own and ("model" not in labels or caller.sees(known.get(labels["model"], labels["model"])))

            families = itertools.chain(_gauges(router, models, set(self._zeroed)), self._registry.collect())
            return await _as_text(_only(families, shows) if caller.is_bounded else families)


@dataclass(frozen=True)
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


async def _as_text(families: Iterable[Metric]) -> bytes:
    """In slices, so that no stream pauses. A thread would not do: it keeps the GIL from the loop for 5 ms at a time."""
    pieces = []
    for family in families:
        samples = family.samples
        for start in range(0, len(samples) or 1, SAMPLES_AT_ONCE):
            await asyncio.sleep(0)
            family.samples = samples[start : start + SAMPLES_AT_ONCE]
            text = prometheus.generate_latest(_OneFamily(family))
            pieces.append(text.split(b"\n", 2)[2] if start else text)  # its HELP and TYPE lines may come only once
    return b"".join(pieces)


def _gauges(router: Status, models: dict[str, Status | None], zeroed: set[str]) -> Iterator[Metric]:
    """A model's status is None while it is unloaded and has only zeros to report."""
    for key, (name, text) in ROUTER_GAUGES.items():
        if router[key] is not None:
            yield GaugeMetricFamily(PREFIX + name, text, router[key])
    in_full = {model: status or {} for model, status in models.items() if status or model in zeroed}
    for key, (name, text) in _MODEL_GAUGES.items():
        family = GaugeMetricFamily(PREFIX + name, text, labels=["model"])
        for model, status in in_full.items():
            family.add_metric([model], status.get(key) or 0)
        yield family
    states = GaugeMetricFamily(PREFIX + "worker_state", "1 for the model's state.", labels=["model", "state"])
    for model in models:
        present = in_full.get(model, {}).get("state", State.UNLOADED)
        for state in State if model in in_full else (present,):
            states.add_metric([model, state], state == present)
    yield states


def _only(families: Iterable[Metric], shows: Callable[[dict[str, str]], bool]) -> Iterator[Metric]:
    for family in families:
        family.samples = [sample for sample in family.samples if shows(sample.labels)]
        yield family
