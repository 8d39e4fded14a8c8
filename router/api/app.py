"""The routes, and what stands before all of them: the guards, CORS, and one shape for errors."""

import logging

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler

from router.api import guards, models, operator, page
from router.api.forward import forward
from router.api.service import SERVICE, Service
from router.errors import ApiError
from router.proxy.receive import check_size

log = logging.getLogger(__name__)

PREFLIGHT_SECONDS = 600
_OPEN_HANDLERS = (operator.health, page.serve)


def create_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_front_door])
    app[SERVICE] = service
    app.on_response_prepare.append(_add_cors)
    routes: list[tuple[str, str, Handler]] = [
        ("GET", "/", operator.home),
        ("GET", "/health", operator.health),
        ("GET", "/metrics", operator.metrics),
        ("GET", "/ui", page.serve),
        ("GET", "/ui/{file:.*}", page.serve),
        ("GET", "/api/status", operator.get_status),
        ("GET", "/api/events", operator.events),
        ("GET", "/api/logs", operator.logs),
        ("POST", "/api/reload", operator.reload),
        ("GET", "/v1/models", models.list_models),
        ("POST", "/v1/models", models.load),
        ("DELETE", "/v1/models", models.unload),
        ("GET", "/v1/models/{id:.+}", models.get_model),
        ("GET", "/v1/audio/models", models.list_speech_models),
        ("GET", "/v1/audio/voices", models.list_speech_voices),
        ("*", "/v1/{path:.+}", forward),
        ("*", "/upstream/{path:.+}", forward),
    ]
    app.add_routes(web.route(method, path, handler, expect_handler=_expect) for method, path, handler in routes)
    return app


def _check(request: web.Request) -> None:
    config = request.app[SERVICE].pool.registry.config
    guards.check(request, config, is_open=request.match_info.handler in _OPEN_HANDLERS)


async def _expect(request: web.Request) -> web.StreamResponse | None:
    """aiohttp's own would invite the body before any middleware had seen the key."""
    try:
        _check(request)
        check_size(request.content_length or 0, False, request.app[SERVICE].pool.registry.config.settings)
    except ApiError as error:
        response = _answer(error)
        response.force_close()  # the announced body may or may not follow
        return response
    if request.version == HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return None


@web.middleware
async def _front_door(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        _check(request)
        return _preflight(request) if guards.is_preflight(request) else await handler(request)
    except ApiError as error:
        return _answer(error)
    except web.HTTPNotFound:
        message = f"There is no route for {request.method} {request.path[:100]}. Clients' base URL should end in /v1."
        return _answer(ApiError(404, "unknown_route", message))
    except web.HTTPMethodNotAllowed as error:
        allowed = error.headers["Allow"]
        response = _answer(ApiError(405, "method_not_allowed", f"{request.path[:100]} takes only {allowed}."))
        response.headers["Allow"] = allowed
        return response
    except ConnectionError:
        return _answer(ApiError(499, "client_closed", "The client closed the connection."))
    except Exception:
        if request.writer.output_size:
            raise  # an answer has begun, so aiohttp breaks the connection
        log.exception("%s %s failed", request.method, request.path)
        return _answer(ApiError(500, "internal_error", "The router failed on this request. Its log has the cause."))


def _answer(error: ApiError) -> web.Response:
    return web.json_response(error.body(), status=error.status, headers=error.headers())


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": request.headers["Access-Control-Request-Method"],
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)


async def _add_cors(request: web.Request, response: web.StreamResponse) -> None:
    if origin := request.headers.get("Origin"):
        response.headers.add("Vary", "Origin")
        allowed = request.app[SERVICE].pool.registry.config.settings.allowed_origins
        if guards.is_allowed_origin(origin, None, allowed):  # the router's own origin needs no permission
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
