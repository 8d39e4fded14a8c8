"""Health, status, metrics, events, logs and reload."""

import asyncio
import contextlib
import dataclasses
import importlib.metadata
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from router.api import guards, status
from router.api.service import Service
from router.config import ConfigError
from router.errors import ApiError
from router.pool.pool import Pool
from router.processes.output import Output

VERSION = importlib.metadata.version("mlx-swap")
POLL_SECONDS = 0.25
STATUS_SECONDS = 1.0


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
    text = generate_latest(service.metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def _snapshot(request: web.BaseRequest, service: Service) -> dict[str, Any]:
    pool, reloader = service.pool, service.reloader
    config = pool.registry.config
    return {
        "version": VERSION,
        "time": time.time(),  # happenings are dated by this clock, which may not be the reader's
        "admin": guards.caller(request, config).is_admin,
        "shutting_down": service.closing,
        "max_resident_models": config.settings.max_resident_models,
        "eviction": config.settings.eviction,
        "registry": {
            "path": str(config.path) if config.path else None,
            "error": reloader.error,
            "needs_restart": reloader.needs_restart,
        },
        "memory": status.memory(pool),
        "spares": status.spares(pool),
        "models": status.models(pool),
    }


async def get_status(request: web.BaseRequest, service: Service) -> web.Response:
    return web.json_response(_snapshot(request, service))


async def reload(request: web.BaseRequest, service: Service) -> web.Response:
    guards.require_admin(request, service.pool.registry.config)
    try:
        return web.json_response(dataclasses.asdict(await service.reloader.reload()))
    except ConfigError as error:
        raise ApiError(400, "invalid_registry", f"The running registry stays in force. {error}") from error


class _Tail:
    """A reader's place in a model's output."""

    def __init__(self, request: web.BaseRequest, pool: Pool, name: str | None) -> None:
        self._pool = pool
        guards.require_admin(request, pool.registry.config)
        if not name:
            raise ApiError(400, "missing_model", "Name the model in the query, as ?model=NAME.")
        self._name = pool.registry.names.resolve(name).model.name
        if not pool.registry.is_real(self._name):
            raise ApiError(404, "model_not_found", f"{self._name!r} has not been used yet.")
        self._output: Output | None = None
        self._count = 0

    def read(self) -> list[str]:
        # A model that leaves the registry and comes back has a new buffer.
        if (output := self._pool.fleet.outputs.get(self._name)) is not self._output:
            self._output, self._count = output, 0
        if output is None or output.count == self._count:
            return []
        lines, self._count = output.since(self._count), output.count
        return lines


async def _begin(request: web.BaseRequest, pool: Pool, content_type: str) -> web.StreamResponse:
    headers = {"Content-Type": f"{content_type}; charset=utf-8", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers | {"X-Content-Type-Options": "nosniff"})
    response.headers.extend(guards.cors_headers(request, pool.registry.config))
    await response.prepare(request)
    return response


def _has_shut_down(pool: Pool) -> bool:
    return pool.scheduler.table.shutdown_at is not None and pool.is_empty


async def _polls(request: web.BaseRequest, pool: Pool, *, admin_only: bool) -> AsyncIterator[None]:
    """Each reader polls at its own pace, so a slow one costs nothing but its own place.

    A stream lasts through a shutdown, when there is most to see, but not past a reload that withdraws its key.
    """
    config = pool.registry.config
    while request.method != "HEAD":
        if pool.registry.config is not config:
            config = pool.registry.config
            try:
                guards.check(request, config, is_open=False)
                if admin_only:
                    guards.require_admin(request, config)
            except ApiError:
                return
        is_last = _has_shut_down(pool)
        yield
        if is_last:
            return
        await asyncio.sleep(POLL_SECONDS)


async def logs(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    tail = _Tail(request, service.pool, request.query.get("model"))
    follow = request.query.get("follow", "").lower() in ("true", "1")
    response = await _begin(request, service.pool, "text/plain")
    with contextlib.suppress(ConnectionError):
        async for _ in _polls(request, service.pool, admin_only=True):
            await response.write("".join(f"{line}\n" for line in tail.read()).encode())
            if not follow:
                break
    return response


async def events(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    pool = service.pool
    tail = _Tail(request, service.pool, request.query["logs"]) if "logs" in request.query else None
    response = await _begin(request, service.pool, "text/event-stream")
    last_id, status_due = 0, 0.0
    with contextlib.suppress(ConnectionError):
        async for _ in _polls(request, service.pool, admin_only=tail is not None):
            news = [each for each in pool.journal.recent if each.id > last_id]
            batch: list[tuple[str, Any]] = [("happening", dataclasses.asdict(each)) for each in news]
            last_id = news[-1].id if news else last_id
            if tail and (lines := tail.read()):
                batch.append(("log", {"model": request.query["logs"], "lines": lines}))
            if news or service.closing or pool.clock.now() >= status_due:
                batch.append(("status", _snapshot(request, service)))
                status_due = pool.clock.now() + STATUS_SECONDS
            text = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in batch)
            await response.write(text.encode())
    return response
