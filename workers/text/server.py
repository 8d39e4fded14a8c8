"""The HTTP server on a text worker's socket. It keeps connections alive and cancels a call whose client has left."""

import asyncio
import gc
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import uvloop
from aiohttp import web

from workers.contract.kinds import KINDS
from workers.contract.protocol import MODEL_HEADER, LoadSpec
from workers.errors import ApiError, explain
from workers.host import Host
from workers.payloads import event, json_response, parse_object
from workers.text.fields import without_nulls

# Longer than the router keeps a connection, so that this side never closes one that is about to be reused.
IDLE_CONNECTION_SECONDS = 24 * 3600

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


@dataclass(frozen=True)
class Call:
    path: str
    model: str  # the name to answer with
    body: dict[str, Any]
    size_bytes: int


Events = AsyncGenerator[bytes, None]
Answer = dict[str, Any] | Events
Backend = Callable[[Call], Awaitable[Answer]]


def listen(backend: Backend, spec: LoadSpec, host: Host) -> None:
    """Report ready and answer the kind's routes, for as long as the process lives."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        try:
            answer = await backend(await _read(request, spec))
            if isinstance(answer, dict):
                return json_response(answer)
            async with aclosing(answer):
                return await _stream(request, answer)
        except Exception as error:
            failure = explain(error)
            return json_response(failure.body(request.path), failure.status)

    async def run() -> None:
        server = web.Server(
            handle, handler_cancellation=True, access_log=None, keepalive_timeout=IDLE_CONNECTION_SECONDS
        )
        listener = await asyncio.get_running_loop().create_unix_server(server, spec.socket_path, backlog=1024)
        # What the load made lives on, and mlx-vlm runs a full collection after each answer.
        gc.collect()
        gc.freeze()
        host.ready()
        await listener.serve_forever()

    uvloop.run(run())


async def _read(request: web.BaseRequest, spec: LoadSpec) -> Call:
    raw = await request.content.read()  # the router has limited its size
    routes = KINDS[spec.kind].routes
    if request.path not in routes:
        raise ApiError(f"A model of kind {spec.kind} answers only {', '.join(routes)}.", status=404, code="not_found")
    if request.method != "POST":
        raise ApiError(f"Use POST for {request.path}.", status=405, code="method_not_allowed")
    model = unquote(request.headers.get(MODEL_HEADER, "")) or spec.name
    return Call(request.path, model, without_nulls(parse_object(raw)), len(raw))


async def _stream(request: web.BaseRequest, events: Events) -> web.StreamResponse:
    # The status waits for the first event, so that a bad request still gets its own.
    first = await anext(events)
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        await response.prepare(request)
        await response.write(first)
        async for chunk in events:
            await response.write(chunk)
    except ConnectionError:
        pass
    except Exception as error:
        name = None if request.path.endswith("/completions") else "error"
        if request.transport is not None and not request.transport.is_closing():
            await response.write(event(explain(error).body(request.path), name))
            # Without its last chunk the stream can't pass for a whole answer, even to a client that skips the event.
            request.transport.close()
    return response
