"""The status page, health, status, metrics, reload and saved prompts."""

import dataclasses
from pathlib import Path

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from router.api import guards
from router.api.models import operated
from router.api.service import Service
from router.api.snapshots import VERSION
from router.config import ConfigError
from router.errors import ApiError

PAGE_PREFIX = "/ui/"
_PAGE_FOLDER = Path(__file__).parent / "ui"
# Not left to the system's table: with nosniff, a wrong entry there would keep the scripts from running.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def page(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    return page_file(request.path)


def page_file(route: str) -> web.StreamResponse:
    name = route[len(PAGE_PREFIX) :] or "index.html"
    path = next((path for path in _PAGE_FOLDER.iterdir() if path.name == name and path.suffix in _TYPES), None)
    if path is None:
        raise ApiError(404, "unknown_route", "The status page has no such file.")
    return web.FileResponse(path, headers={**_PAGE_HEADERS, "Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})


def is_browser(request: web.BaseRequest) -> bool:
    return "text/html" in request.headers.get("Accept", "")


async def home(request: web.BaseRequest, service: Service) -> web.Response:
    if is_browser(request):
        return web.Response(status=302, headers={"Location": "/ui"})
    return web.json_response({"name": "mlx-swap", "version": VERSION, "message": "The status page is at /ui."})


async def health(request: web.BaseRequest, service: Service) -> web.Response:
    if service.closing:
        return web.json_response({"status": "shutting_down"}, status=503, headers={"Retry-After": "5"})
    return web.json_response({"status": "ok"})


async def metrics(request: web.BaseRequest, service: Service) -> web.Response:
    text = await service.metrics.scrape(guards.caller(request, service.pool.config))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def get_status(request: web.BaseRequest, service: Service) -> web.Response:
    caller = guards.caller(request, service.pool.config)
    return web.json_response(body=await service.snapshots.take(caller, service.closing))


async def reload(request: web.BaseRequest, service: Service) -> web.Response:
    guards.require_admin(request, service.pool.config, of_all_models=True)
    try:
        return web.json_response(dataclasses.asdict(await service.reloader.reload()))
    except ConfigError as error:
        raise ApiError(400, "invalid_registry", f"The running registry stays in force. {error}") from error


async def forget_prompts(request: web.BaseRequest, service: Service) -> web.Response:
    pool, name = service.pool, request.query.get("model")
    # A misspelt or empty name must not come to mean every model.
    if request.query.keys() - {"model"} or name == "":
        raise ApiError(400, "missing_model", "Name one model as ?model=NAME, or send no query for all of them.")
    caller = guards.require_admin(request, pool.config, of_all_models=name is None)
    model = None if name is None else operated(pool, caller, name)
    entries, size_bytes = await pool.forget_prompts(model)
    return web.json_response({"model": model, "entries": entries, "bytes": size_bytes})
