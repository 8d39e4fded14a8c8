"""The series that every request adds to. Plain counts, since the client library's locks cost more than the counting."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from router.pool.lease import Lease
from router.proxy.call import UPSTREAM_PREFIX
from workers.contract.kinds import KINDS

PREFIX = "mlx_swap_"
NO_MODEL = "unknown"
BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_ROUTES = {route for kind in KINDS.values() for route in kind.routes}
_ROUTES |= {"/v1/images/generations", "/v1/images/edits", "/v1/moderations"}
_HISTOGRAMS = {
    "request_duration_seconds": "From a request's arrival to its last byte.",
    "queue_wait_seconds": "From asking for a lease to getting it, any load included.",
    "first_byte_seconds": "From a request's arrival to its answer's first byte.",
}


@dataclass(slots=True)
class Observation:
    """One request, filled in as it goes."""

    path: str
    began_at: float
    model: str | None = None
    status: int = 500
    lease: Lease | None = None
    first_byte_at: float | None = None


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    total_seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class Traffic(Collector):
    def __init__(self, is_real: Callable[[str], bool]) -> None:
        self._is_real = is_real
        self._requests: Counter[tuple[str, str, int]] = Counter()
        self._times: dict[str, list[_Histogram]] = defaultdict(lambda: [_Histogram() for _ in _HISTOGRAMS])

    def observe(self, seen: Observation) -> None:
        model = seen.model if seen.model and self._is_real(seen.model) else NO_MODEL
        route = seen.path if seen.path in _ROUTES else "/upstream" if seen.path.startswith(UPSTREAM_PREFIX) else "other"
        self._requests[model, route, seen.status] += 1
        if lease := seen.lease:
            now = lease.now()
            duration, queue_wait, first_byte = self._times[model]
            duration.add(now - seen.began_at)
            queue_wait.add((lease.granted_at or now) - lease.arrived_at)
            if seen.first_byte_at:
                first_byte.add(seen.first_byte_at - seen.began_at)

    def collect(self) -> Iterator[Metric]:
        text = "Requests by outcome; 499 if the client left."
        requests = CounterMetricFamily(PREFIX + "requests", text, labels=["model", "route", "status"])
        for (model, route, status), count in self._requests.items():
            requests.add_metric([model, route, str(status)], count)
        yield requests
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        for index, (name, text) in enumerate(_HISTOGRAMS.items()):
            family = HistogramMetricFamily(PREFIX + name, text, labels=["model"])
            for model, histograms in self._times.items():
                buckets = zip(bounds, accumulate(histograms[index].counts), strict=True)
                family.add_metric([model], list(buckets), histograms[index].total_seconds)
            yield family
