"""Health, status, metrics, events, logs and reload."""

import asyncio
import contextlib
import dataclasses
import importlib.metadata
import json
from typing import Any

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from router.api import guards, status
from router.api.service import SERVICE, Service
from router.config import ConfigError
from router.errors import ApiError
from router.pool.output import Output

VERSION = importlib.metadata.version("mlx-swap")
POLL_SECONDS = 0.25
STATUS_SECONDS = 1.0


async def home(_: web.Request) -> web.Response:
    return web.json_response({"name": "mlx-swap", "version": VERSION, "message": "The status page is at /ui."})


async def health(request: web.Request) -> web.Response:
    if request.app[SERVICE].closing:
        return web.json_response({"status": "shutting_down"}, status=503, headers={"Retry-After": "5"})
    return web.json_response({"status": "ok"})


async def metrics(request: web.Request) -> web.Response:
    text = generate_latest(request.app[SERVICE].metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def _snapshot(service: Service) -> dict[str, Any]:
    pool, reloader = service.pool, service.reloader
    config = pool.registry.config
    return {
        "version": VERSION,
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


async def get_status(request: web.Request) -> web.Response:
    return web.json_response(_snapshot(request.app[SERVICE]))


async def reload(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    guards.require_admin(request, service.pool.registry.config)
    try:
        return web.json_response(dataclasses.asdict(await service.reloader.reload()))
    except ConfigError as error:
        raise ApiError(400, "invalid_registry", f"The running registry stays in force. {error}") from error


def _output(request: web.Request, name: str | None) -> Output:
    pool = request.app[SERVICE].pool
    guards.require_admin(request, pool.registry.config)
    if not name:
        raise ApiError(400, "missing_model", "Name the model in the query, as ?model=NAME.")
    name = pool.registry.names.resolve(name).model.name
    if not pool.registry.is_real(name):
        raise ApiError(404, "model_not_found", f"{name!r} has not been used yet.")
    return pool.fleet.outputs.setdefault(name, Output(name))


async def _begin(request: web.Request, content_type: str) -> web.StreamResponse:
    headers = {"Content-Type": f"{content_type}; charset=utf-8", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers | {"X-Content-Type-Options": "nosniff"})
    await response.prepare(request)
    return response


async def logs(request: web.Request) -> web.StreamResponse:
    service, output = request.app[SERVICE], _output(request, request.query.get("model"))
    follow = request.query.get("follow", "").lower() in ("true", "1")
    response = await _begin(request, "text/plain")
    count = 0
    with contextlib.suppress(ConnectionError):
        while True:
            lines, count = output.since(count), output.count
            await response.write("".join(f"{line}\n" for line in lines).encode())
            if not follow or service.closing:
                break
            await asyncio.sleep(POLL_SECONDS)
    return response


async def events(request: web.Request) -> web.StreamResponse:
    """Each reader polls at its own pace, so a slow one costs nothing but its own place."""
    service = request.app[SERVICE]
    pool = service.pool
    output = _output(request, request.query["logs"]) if "logs" in request.query else None
    response = await _begin(request, "text/event-stream")
    last_id, count, status_due = 0, 0, 0.0
    with contextlib.suppress(ConnectionError):
        while True:
            news = [each for each in pool.journal.recent if each.id > last_id]
            batch: list[tuple[str, Any]] = [("happening", dataclasses.asdict(each)) for each in news]
            last_id = news[-1].id if news else last_id
            if output and output.count > count:
                batch.append(("log", {"model": request.query["logs"], "lines": output.since(count)}))
                count = output.count
            closing = service.closing
            if news or closing or pool.clock.now() >= status_due:
                batch.append(("status", _snapshot(service)))
                status_due = pool.clock.now() + STATUS_SECONDS
            await response.write(
                "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in batch).encode()
            )
            if closing:
                break
            await asyncio.sleep(POLL_SECONDS)
    return response
