"""The HTTP server on a text worker's socket. It keeps connections alive and cancels a call whose client has left."""

import asyncio
import gc
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import orjson
import uvloop
from aiohttp import web

from workers.access import Forbidden
from workers.host import Host
from workers.kinds import KINDS
from workers.protocol import MODEL_HEADER, LoadSpec
from workers.text.errors import ApiError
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


def event(data: object, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"


def listen(backend: Backend, spec: LoadSpec, host: Host) -> None:
    """Report ready and answer the kind's routes, for as long as the process lives."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        try:
            answer = await backend(await _read(request, spec))
            if isinstance(answer, dict):
                return _json(answer, 200)
            async with aclosing(answer):
                return await _stream(request, answer)
        except Exception as error:
            failure = _for_client(error)
            return _json(failure.body(request.path), failure.status)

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
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise ApiError(f"Send a JSON object. The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError("Send a JSON object as the body.", code="invalid_json")
    model = unquote(request.headers.get(MODEL_HEADER, "")) or spec.name
    return Call(request.path, model, without_nulls(body), len(raw))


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
            await response.write(event(_for_client(error).body(request.path), name))
            # Without its last chunk the stream can't pass for a whole answer, even to a client that skips the event.
            request.transport.close()
    return response


def _for_client(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Forbidden):
        return ApiError(str(error), status=403, code="forbidden")
    traceback.print_exception(error)
    return ApiError(f"The model failed: {error!r}. Its log has the traceback.", status=500, code="inference_failed")


def _json(body: dict[str, Any], status: int) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")
