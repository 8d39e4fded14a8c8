"""The front's routes, its health and its metrics. Any route that isn't named here is a request for a model."""

import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client import Counter as Total
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from router.api import guards, operator
from router.api.app import with_v1
from router.api.models import PREFIX
from router.calls.reading import UPSTREAM_PREFIX, wants_socket
from router.calls.records import Record
from router.dialects.errors import error_body
from router.errors import CLIENT_LEFT, ApiError
from router.front import relay, union
from router.front.front import Front
from router.front.protocol import OFFER_PATH, REPORT_PATH
from router.front.visit import Visit

log = logging.getLogger(__name__)

Handler = Callable[[Visit], Awaitable[web.StreamResponse]]


async def handle(front: Front, http: web.BaseRequest) -> web.StreamResponse:
    visit = Visit(http := with_v1(http), front)
    try:
        return await _find(http)(visit)
    except ApiError as refusal:
        error = refusal
    except ConnectionError:
        error = ApiError(CLIENT_LEFT, "client_closed", "The client closed the connection.")
    except Exception:
        if http.writer.output_size:
            raise  # an answer has begun, so aiohttp breaks the connection
        log.exception("request %s, %s %r, failed", visit.id, http.method, http.path[:200])
        error = ApiError(500, "internal_error", "The front failed on this request. Its log has the cause.")
    error.request_id = visit.id
    # The front can't tell keys apart, but it can keep those that no router accepts from crowding out the rest.
    front.records.add(Record(visit.id, http.path, error.status, error.code), str(error.status == 401), is_listed=False)
    response = visit.answer(error_body(http.path, error), error.status)
    response.headers.update(error.headers())
    return response


def _find(http: web.BaseRequest) -> Handler:
    method, path = "GET" if http.method == "HEAD" else http.method, http.path
    if handler := _ROUTES.get((method, path)):
        return handler
    if method == "GET" and path.startswith(PREFIX):
        return union.card
    if method == "GET" and path.startswith(operator.PAGE_PREFIX):
        return _page
    if wants_socket(http):
        return relay.forward_socket
    is_for_model = http.body_exists or path.startswith(("/v1/", UPSTREAM_PREFIX))
    return relay.forward if is_for_model and not guards.is_preflight(http) else relay.to_any


async def _page(visit: Visit) -> web.StreamResponse:
    """From the front's own files, so that it opens while every machine is down."""
    await visit.check_origin()
    return operator.page_file(visit.http.path)


async def _health(visit: Visit) -> web.Response:
    await visit.check_origin()
    if visit.front.is_closing or not any(machine.state == "up" for machine in visit.front.reachable):
        state = "shutting_down" if visit.front.is_closing else "no_machine"
        return web.json_response({"status": state}, status=503, headers={"Retry-After": "5"})
    return web.json_response({"status": "ok"})


async def _not_a_router(visit: Visit) -> web.Response:
    raise ApiError(404, "unknown_route", "This is a front. Give another front the routers' own addresses.")


async def _metrics(visit: Visit) -> web.Response:
    """No model is named, so every key may see all of it."""
    await visit.admit()
    front, registry = visit.front, CollectorRegistry()
    places = list(front.placement.open_machines().values())
    models, sent = Counter(number for numbers in places for number in numbers), {}
    with contextlib.suppress(OSError):
        sent = await front.haproxy.requests_sent()
    prefix = "mlx_swap_front"
    up = Gauge(f"{prefix}_machine_up", "Whether the front can use the machine.", ["machine"], registry=registry)
    placed = Gauge(f"{prefix}_models", "Models that are placed on the machine.", ["machine"], registry=registry)
    requests = Total(
        f"{prefix}_requests", "Requests for models, by what carried them.", ["machine", "through"], registry=registry
    )
    for number, machine in front.machines.items():
        up.labels(machine.name).set(machine.report is not None)
        placed.labels(machine.name).set(models[number])
        requests.labels(machine.name, "haproxy").inc(sent.get(number, 0))
        requests.labels(machine.name, "front").inc(front.relayed[number])
    replicas = Gauge(f"{prefix}_replicas", "Machines that models have besides their first.", registry=registry)
    replicas.set(sum(len(numbers) - 1 for numbers in places))
    Total(f"{prefix}_haproxy_restarts", "Times that HAProxy was replaced.", registry=registry).inc(
        front.haproxy.restarts
    )
    lines = (line for line in generate_latest(registry).splitlines(keepends=True) if b"_created" not in line)
    return web.Response(body=b"".join(lines), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


_ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "/health"): _health,
    ("GET", "/metrics"): _metrics,
    ("GET", "/ui"): _page,
    ("GET", "/api/status"): union.status,
    ("GET", "/api/events"): union.events,
    ("GET", "/api/requests"): union.requests,
    ("GET", "/api/logs"): union.logs,
    ("DELETE", "/api/prompts"): union.forget_prompts,
    ("POST", "/api/reload"): union.reload,
    ("DELETE", "/v1/models"): union.unload,
    ("GET", "/v1/audio/voices"): union.voices,
    **{("GET", path): union.listing for path in ("/v1/models", PREFIX, "/v1/audio/models", "/api/tags", "/api/ps")},
    **{("GET", path): _not_a_router for path in (REPORT_PATH, OFFER_PATH)},
}
