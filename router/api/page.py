"""The status page's files."""

from pathlib import Path

from aiohttp import web

from router.api.service import Service
from router.errors import ApiError

PREFIX = "/ui/"
FOLDER = Path(__file__).parent / "ui"
# Not left to the system's table: with nosniff, a wrong entry there would keep the scripts from running.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def serve(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    name = request.path[len(PREFIX) :] or "index.html"
    path = next((path for path in FOLDER.iterdir() if path.name == name and path.suffix in _TYPES), None)
    if path is None:
        raise ApiError(404, "unknown_route", "The status page has no such file.")
    return web.FileResponse(path, headers={**_HEADERS, "Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})
