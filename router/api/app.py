"""The routes, and what stands before all of them: the guards, CORS, and one shape for errors.

This is a handler for aiohttp's low-level server. An `Application` would invite a body with `100 Continue` before any
middleware had seen the key, and its routing and middleware cost a tenth of a small request.
"""

import contextlib
import logging
import re

from aiohttp import HttpVersion11, web
from yarl import URL

from router.api import following, guards, models, operator, placement
from router.api.client import forward
from router.api.dialects.routes import DIALECT_ROUTES
from router.api.service import REQUEST_ID, Handler, Service
from router.calls.caller import ANYONE
from router.calls.reading import STORED_OBJECTS, UPSTREAM_PREFIX, check_size
from router.calls.records import ID_HEADER, Record, request_id
from router.dialects.errors import error_body
from router.errors import CLIENT_LEFT, ApiError
from router.front.protocol import OFFER_PATH, REPORT_PATH

log = logging.getLogger(__name__)

PREFLIGHT_SECONDS = 600
# A path that ends in a slash, other than the root, stands for all below it.
_ROUTES: dict[str, dict[str, Handler]] = {
    "/": {"GET": operator.home},
    "/health": {"GET": operator.health},
    "/metrics": {"GET": operator.metrics},
    "/ui": {"GET": operator.page},
    operator.PAGE_PREFIX: {"GET": operator.page},
    "/api/status": {"GET": operator.get_status},
    "/api/events": {"GET": following.events},
    "/api/requests": {"GET": following.requests},
    "/api/logs": {"GET": following.logs},
    REPORT_PATH: {"GET": placement.report},
    OFFER_PATH: {"GET": placement.offer},
    "/api/prompts": {"DELETE": operator.forget_prompts},
    "/api/reload": {"POST": operator.reload},
    "/v1/models": {"GET": models.list_models, "POST": models.load, "DELETE": models.unload},
    models.PREFIX: {"GET": models.get_model},
    "/v1/audio/models": {"GET": models.list_speech_models},
    "/v1/audio/voices": {"GET": models.list_speech_voices},
    **DIALECT_ROUTES,
    # Cohere's clients and llama-server's own have no /v1.
    **{path: {"POST": forward} for path in ("/rerank", "/v2/rerank", "/infill", "/completion", "/tokenize")},
}
_PREFIXES = tuple(path for path in _ROUTES if path.endswith("/") and path != "/")
# The first segments of OpenAI's routes, and of Anthropic's one, which also work without /v1 before them.
_UNDER_V1 = re.compile(
    r"/(chat|completions|responses|messages|embeddings|models|audio|realtime|images|videos|moderations"
    rf"|{STORED_OBJECTS})(/|$)"
)


def with_v1(request: web.BaseRequest) -> web.BaseRequest:
    if _UNDER_V1.match(request.path):
        return request.clone(rel_url=URL(f"/v1{request.rel_url.raw_path_qs}", encoded=True))
    return request


async def handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    config, request = service.pool.config, with_v1(request)
    request[REQUEST_ID] = request_id(request.headers.get(ID_HEADER, ""))
    handler = _find(request.method, request.path)
    try:
        guards.check(request, config, is_open=_is_open(request, handler))
        if "Expect" in request.headers:
            check_size(request.content_length or 0, False, config.settings)
            if request.version == HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        response = _preflight(request) if guards.is_preflight(request) else await handler(request, service)
    except ApiError as error:
        if error.code in ("unknown_route", "missing_model"):
            error.message += _base_url_advice(request.path)
        if error.request_id is None:
            _record_refusal(service, request, error)
        response = _answer(request, error)
        placement.decline(request, error, response)
        if "Expect" in request.headers:
            response.force_close()  # the announced body may or may not follow
    except ConnectionError:
        response = _answer(request, ApiError(CLIENT_LEFT, "client_closed", "The client closed the connection."))
    except Exception:
        if request.writer.output_size:
            raise  # an answer has begun, so aiohttp breaks the connection
        log.exception("request %s, %s %r, failed", request[REQUEST_ID], request.method, request.path[:200])
        response = _answer(
            request, ApiError(500, "internal_error", "The router failed on this request. Its log has the cause.")
        )
    if not response.prepared:
        response.headers[ID_HEADER] = request[REQUEST_ID]
        if "Origin" in request.headers:
            response.headers.extend(guards.cors_headers(request, config))
    return response


def _record_refusal(service: Service, request: web.BaseRequest, error: ApiError) -> None:
    """For one that came before any call had begun. A front logs the end of its own questions."""
    if request.path == OFFER_PATH:
        return
    caller = ANYONE
    with contextlib.suppress(ApiError):
        caller = guards.key_holder(request, service.pool.config)
    record = Record(request[REQUEST_ID], request.path, error.status, error.code, caller.key_name or None)
    service.calls.records.add(record, caller.key_id, is_listed=request.method == "POST")


def _methods(path: str) -> dict[str, Handler]:
    if path not in _ROUTES and path.startswith(_PREFIXES):
        path = next(prefix for prefix in _PREFIXES if path.startswith(prefix))
    return _ROUTES.get(path, {})


def _find(method: str, path: str) -> Handler:
    handler = _methods(path).get("GET" if method == "HEAD" else method)
    return handler or (forward if path.startswith(("/v1/", UPSTREAM_PREFIX)) else _no_route)


def _is_open(request: web.BaseRequest, handler: Handler) -> bool:
    """The root is open to a browser, which is sent on to the page, and to the check for life of Ollama's CLI."""
    if handler is operator.home:
        return request.method == "HEAD" or operator.is_browser(request)
    return handler is operator.health or handler is operator.page


async def _no_route(request: web.BaseRequest, _: Service) -> web.StreamResponse:
    path = request.path[:100]
    if not (methods := _methods(request.path)):
        raise ApiError(404, "unknown_route", f"There is no route for {request.method} {path}.")
    allowed = ",".join(methods).replace("GET", "GET,HEAD")
    response = _answer(request, ApiError(405, "method_not_allowed", f"{path} takes only {allowed}."))
    response.headers["Allow"] = allowed
    return response


def _base_url_advice(path: str) -> str:
    if "//" in path:
        return " Take the last slash off the client's base URL."
    if path.startswith(("/v1/v1/", "/v1/api/")):
        return " Take /v1 off the base URL: this client adds the whole path itself."
    is_known = path == "/v1" or path.startswith(("/v1/", UPSTREAM_PREFIX)) or _methods(path)
    return "" if is_known else " The base URL of an OpenAI client should end in /v1."


def _answer(request: web.BaseRequest, error: ApiError) -> web.Response:
    error.request_id = request[REQUEST_ID]
    return web.json_response(error_body(request.path, error), status=error.status, headers=error.headers())


def _preflight(request: web.BaseRequest) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": request.headers["Access-Control-Request-Method"],
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)
