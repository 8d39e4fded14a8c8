"""The series that every request adds to. A name or route that a client made up never becomes a label."""

from collections.abc import Callable, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram

from router.calls.call import UPSTREAM_PREFIX, CallOutcome
from workers.contract.kinds import KINDS

PREFIX = "mlx_swap_"
NO_MODEL = "unknown"
BUCKET_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_ROUTES = {route for kind in KINDS.values() for route in kind.routes}
_ROUTES |= {"/v1/images/generations", "/v1/images/edits", "/v1/moderations"}
_ROUTES |= {"/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens"}


def counter(registry: CollectorRegistry, name: str, text: str, labels: Sequence[str] = ()) -> Counter:
    return Counter(PREFIX + name, text, ["model", *labels], registry=registry)


def histogram(registry: CollectorRegistry, name: str, text: str, labels: Sequence[str] = ()) -> Histogram:
    return Histogram(f"{PREFIX}{name}_seconds", text, ["model", *labels], buckets=BUCKET_SECONDS, registry=registry)


def route_label(route: str) -> str:
    """Clients choose the paths under /v1/ and /upstream/. Any other route is one of the router's own."""
    if route.startswith(UPSTREAM_PREFIX):
        return "/upstream"
    return route if route in _ROUTES or not route.startswith("/v1/") else "other"


class Traffic:
    def __init__(self, registry: CollectorRegistry, is_real: Callable[[str], bool]) -> None:
        self._is_real = is_real
        text = "Requests by outcome; 499 if the client left."
        requests = counter(registry, "requests", text, ["route", "status", "key"])
        duration = histogram(registry, "request_duration", "From a request's arrival to its last byte.")
        first_byte = histogram(registry, "first_byte", "From a request's arrival to its answer's first byte.")
        text = "From asking for a lease to getting it, any load included."
        queue_wait = histogram(registry, "queue_wait", text, ["priority"])
        # Looking a series up by its labels costs more than adding to it.
        self._requests, self._duration = cache(requests.labels), cache(duration.labels)
        self._first_byte, self._queue_wait = cache(first_byte.labels), cache(queue_wait.labels)

    def observe(self, outcome: CallOutcome) -> None:
        model = outcome.model if outcome.model and self._is_real(outcome.model) else NO_MODEL
        self._requests(model, route_label(outcome.route), outcome.status, outcome.key_name).inc()
        if lease := outcome.lease:
            self._duration(model).observe(lease.now() - outcome.began_at)
            self._queue_wait(model, lease.priority).observe(lease.wait_seconds)
            if outcome.first_byte_at:
                self._first_byte(model).observe(outcome.first_byte_at - outcome.began_at)
