"""The routes, and what stands before all of them: the guards, CORS, and one shape for errors.

This is a handler for aiohttp's low-level server. An `Application` would invite a body with `100 Continue` before any
middleware had seen the key, and its routing and middleware cost a tenth of a small request.
"""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import HttpVersion11, web

from router.api import guards, models, operator, page
from router.api.forward import forward
from router.api.service import Service
from router.errors import ApiError
from router.proxy.call import UPSTREAM_PREFIX
from router.proxy.receive import check_size

log = logging.getLogger(__name__)

Handler = Callable[[web.BaseRequest, Service], Awaitable[web.StreamResponse]]

PREFLIGHT_SECONDS = 600
_OPEN_HANDLERS = (operator.health, page.serve)
_ROUTES: dict[str, dict[str, Handler]] = {
    "/": {"GET": operator.home},
    "/health": {"GET": operator.health},
    "/metrics": {"GET": operator.metrics},
    "/ui": {"GET": page.serve},
    "/api/status": {"GET": operator.get_status},
    "/api/events": {"GET": operator.events},
    "/api/logs": {"GET": operator.logs},
    "/api/reload": {"POST": operator.reload},
    "/v1/models": {"GET": models.list_models, "POST": models.load, "DELETE": models.unload},
    "/v1/audio/models": {"GET": models.list_speech_models},
    "/v1/audio/voices": {"GET": models.list_speech_voices},
}


async def handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    config = service.pool.registry.config
    handler = _find(request.method, request.path)
    try:
        guards.check(request, config, is_open=handler in _OPEN_HANDLERS)
        if "Expect" in request.headers:
            check_size(request.content_length or 0, False, config.settings)
            if request.version == HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        response = _preflight(request) if guards.is_preflight(request) else await handler(request, service)
    except ApiError as error:
        response = _answer(error)
        if "Expect" in request.headers:
            response.force_close()  # the announced body may or may not follow
    except ConnectionError:
        response = _answer(ApiError(499, "client_closed", "The client closed the connection."))
    except Exception:
        if request.writer.output_size:
            raise  # an answer has begun, so aiohttp breaks the connection
        log.exception("%s %s failed", request.method, request.path)
        response = _answer(ApiError(500, "internal_error", "The router failed on this request. Its log has the cause."))
    if "Origin" in request.headers and not response.prepared:
        response.headers.extend(guards.cors_headers(request, config))
    return response


def _find(method: str, path: str) -> Handler:
    reads = method in ("GET", "HEAD")
    if path in _ROUTES and (handler := _ROUTES[path].get("GET" if reads else method)):
        return handler
    if reads and path.startswith(models.PREFIX):
        return models.get_model if path != models.PREFIX else models.list_models
    if reads and path.startswith(page.PREFIX):
        return page.serve
    return forward if path.startswith(("/v1/", UPSTREAM_PREFIX)) else _no_route


async def _no_route(request: web.BaseRequest, _: Service) -> web.StreamResponse:
    path = request.path[:100]
    if path not in _ROUTES:
        message = f"There is no route for {request.method} {path}. Clients' base URL should end in /v1."
        raise ApiError(404, "unknown_route", message)
    allowed = ",".join(_ROUTES[path]).replace("GET", "GET,HEAD")
    response = _answer(ApiError(405, "method_not_allowed", f"{path} takes only {allowed}."))
    response.headers["Allow"] = allowed
    return response


def _answer(error: ApiError) -> web.Response:
    return web.json_response(error.body(), status=error.status, headers=error.headers())


def _preflight(request: web.BaseRequest) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": request.headers["Access-Control-Request-Method"],
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)
