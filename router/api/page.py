"""The status page's files."""

from pathlib import Path

from aiohttp import web

FOLDER = Path(__file__).parent / "ui"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def serve(request: web.Request) -> web.StreamResponse:
    name = request.match_info.get("file") or "index.html"
    if name not in {path.name for path in FOLDER.glob("*.*")}:
        raise web.HTTPNotFound
    return web.FileResponse(FOLDER / name, headers=_HEADERS)
