"""Following the router: its events, its recent requests, and a worker's output."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from router.api import guards
from router.api.models import operated
from router.api.service import REQUEST_ID, Service
from router.calls.caller import Caller
from router.calls.json_body import encode_json
from router.calls.records import ID_HEADER, KEPT_FOR_A_KEY
from router.errors import ApiError
from router.journal import Happening, What
from router.pool.pool import Pool
from router.processes.output import Output

POLL_SECONDS = 0.25
PIECE_BYTES = 128 * 1024


class _Tail:
    """A reader's place in a model's output."""

    def __init__(self, request: web.BaseRequest, pool: Pool, name: str | None) -> None:
        caller = guards.require_admin(request, pool.config)
        if not name:
            raise ApiError(400, "missing_model", "Name the model in the query, as ?model=NAME.")
        self._pool, self.model = pool, operated(pool, caller, name)
        if not pool.registry.is_real(self.model) and pool.view.worker_of(self.model) is None:
            raise ApiError(404, "model_not_found", f"{self.model!r} has not been used yet.")
        self._output: Output | None = None
        self._count = 0

    def read(self) -> list[str]:
        # A model that leaves the registry and comes back has a new buffer. The old one may have last words.
        if (output := self._pool.output(self.model) or self._output) is not self._output:
            self._output, self._count = output, 0
        if output is None or output.count == self._count:
            return []
        lines, self._count = output.since(self._count), output.count
        return lines


async def logs(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    tail = _Tail(request, service.pool, request.query.get("model"))
    follow = request.query.get("follow", "").lower() in ("true", "1")
    response = await _begin(request, service.pool, "text/plain")
    with contextlib.suppress(ConnectionError):
        async for _ in _polls(request, service.pool, tail):
            await response.write("".join(f"{line}\n" for line in tail.read()).encode())
            if not follow:
                break
    return response


async def events(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    pool = service.pool
    tail = _Tail(request, pool, request.query["logs"]) if "logs" in request.query else None
    await pool.registry.refresh()
    response = await _begin(request, pool, "text/event-stream")
    last_id, last_serial, last_status = 0, 0, None
    with contextlib.suppress(ConnectionError):
        async for caller in _polls(request, pool, tail):
            news = [each for each in pool.journal.recent if each.id > last_id]
            last_id = news[-1].id if news else last_id
            batch = [_event("happening", told) for each in news if (told := _as_told(each, pool, caller))]
            if records := _records(service, caller, last_serial):
                last_serial = records[-1]["serial"]
                batch += [_event("request", record) for record in records]
            if tail and (lines := tail.read()):
                batch.append(_event("log", {"model": request.query["logs"], "lines": lines}))
            if (status := await service.snapshots.event(caller, service.closing)) is not last_status:
                batch.append(last_status := status)
            await _write_in_pieces(response, batch)
    return response


async def requests(request: web.BaseRequest, service: Service) -> web.Response:
    records = _records(service, guards.caller(request, service.pool.config), 0)
    return web.json_response(body=encode_json({"requests": records}))


def _records(service: Service, caller: Caller, after_serial: int) -> list[dict[str, Any]]:
    """An admin sees those of every key, for the models that it sees."""
    own_id, pool = caller.key_id, service.pool
    seen = [
        record
        for key_id, record in service.calls.records.since(after_serial)
        if key_id == own_id
        or (caller.is_admin and (not caller.is_bounded or (record.model and _sees(pool, caller, record.model))))
    ]
    return [dataclasses.asdict(record) for record in seen[-KEPT_FOR_A_KEY:]]


async def _write_in_pieces(response: web.StreamResponse, events: list[bytes]) -> None:
    """The status of thousands of models is megabytes, and every follower gets it at the same moment."""
    text = b"".join(events)
    for start in range(0, len(text), PIECE_BYTES):
        await response.write(text[start : start + PIECE_BYTES])
        await asyncio.sleep(0)


def _event(name: str, data: dict[str, Any]) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode_json(data))


def _as_told(happening: Happening, pool: Pool, caller: Caller) -> dict[str, Any] | None:
    """A happening of no single model, such as a reload, may name any of them."""
    if caller.is_bounded and not (happening.model and _sees(pool, caller, happening.model)):
        return None
    if happening.type is What.RELOAD_FAILED and not caller.is_admin:
        return dataclasses.asdict(happening) | {"message": "the registry was not reloaded"}
    return dataclasses.asdict(happening) | {"message": caller.censor(happening.message, pool.registry.names)}


def _sees(pool: Pool, caller: Caller, model: str) -> bool:
    return caller.sees(pool.registry.models.get(model, model))


async def _begin(request: web.BaseRequest, pool: Pool, content_type: str) -> web.StreamResponse:
    headers = {"Content-Type": f"{content_type}; charset=utf-8", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(
        headers=headers | {"X-Content-Type-Options": "nosniff", ID_HEADER: request[REQUEST_ID]}
    )
    response.headers.extend(guards.cors_headers(request, pool.config))
    await response.prepare(request)
    return response


async def _polls(request: web.BaseRequest, pool: Pool, tail: _Tail | None) -> AsyncIterator[Caller]:
    """Each reader polls at its own pace, so a slow one costs nothing but its own place.

    A stream lasts through a shutdown, when there is most to see, but not past a reload that changes what its key
    may see: its reader must forget what it was told.
    """
    first = guards.caller(request, pool.config)
    while request.method != "HEAD":
        try:
            guards.check(request, pool.config, is_open=False)
            caller = guards.caller(request, pool.config)
        except ApiError:
            return
        if caller != first or (tail and not (caller.is_admin and _sees(pool, caller, tail.model))):
            return
        is_last = pool.is_shutting_down and pool.is_empty
        yield caller
        if is_last:
            return
        await asyncio.sleep(POLL_SECONDS)
