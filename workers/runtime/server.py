"""The HTTP server on a worker's socket. It keeps connections alive, and cancels a handler whose client has left."""

import asyncio
import gc
import shutil
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import ExitStack, aclosing, closing, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import uvloop
from aiohttp import web

from workers import media
from workers.contract.protocol import CALL_HEADER, KEY_HEADER, MODEL_HEADER, PRIORITY_HEADER, LoadSpec
from workers.runtime.errors import WorkerError, explain
from workers.runtime.fields import without_nulls
from workers.runtime.host import Host
from workers.runtime.payloads import SMALL_BYTES, Body, event, json_response, line

# The router drops the connections that it no longer wants. One closed from this end could fail a request.
KEEPALIVE_SECONDS = 365 * 24 * 3600
PRIORITIES = ("high", "normal", "low")

EVENT_STREAM = "text/event-stream"
NDJSON = "application/x-ndjson"
_ERROR_FRAMES: dict[str, Callable[[Any], bytes]] = {EVENT_STREAM: event, NDJSON: line}


@dataclass(frozen=True)
class WorkerRequest:
    http: web.BaseRequest
    model: str  # the name to answer with
    priority: str  # one of PRIORITIES
    cleanup: ExitStack  # closed once the answer has been sent, or the client has left
    spec: LoadSpec
    host: Host

    @property
    def rank(self) -> int:
        """The priority as a sort key: the lowest is served first."""
        return PRIORITIES.index(self.priority)

    @property
    def key(self) -> str:
        """What stands for the caller's key. Empty without one."""
        return self.http.headers.get(KEY_HEADER, "")

    def report_usage(self, **counts: float) -> None:
        """From any thread. Several reports add up."""
        self.host.send("usage", call=int(self.http.headers.get(CALL_HEADER, 0)), key=self.key, **counts)

    async def json(self) -> dict[str, Any]:
        """The body, without the fields that are null. A large one waits until the charge covers it."""
        with closing(Body(media.scratch_folder(self.spec))) as body:
            async for data in self.http.content.iter_any():
                body.add(data)
            return without_nulls(await body.parse(self.host.memory))

    async def parse(self, message: bytes) -> dict[str, Any]:
        """The same for a message on a WebSocket, where null may have a meaning."""
        with closing(Body(media.scratch_folder(self.spec))) as body:
            body.add(message)
            try:
                return await body.parse(self.host.memory)
            finally:
                if body.parsing_bytes > SMALL_BYTES:
                    _clear_up(self.host, len(message))


@dataclass(frozen=True)
class Streamed:
    """An answer that is sent as it is made. The head waits for the first chunk, so an early failure has its status."""

    chunks: AsyncGenerator[bytes, None]
    content_type: str = EVENT_STREAM
    filename: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)  # read after the first chunk, which may add to them


Answer = dict[str, Any] | Streamed | web.StreamResponse
Handler = Callable[[WorkerRequest], Awaitable[Answer]]
Routes = Mapping[str, Handler]  # by method and path, as in "POST /v1/embeddings"


def listen(routes: Routes, spec: LoadSpec, host: Host) -> None:
    """Report ready and answer `routes` on this thread, for as long as the process lives."""
    media.scratch_folder(spec).mkdir(exist_ok=True)
    host.on_stop(lambda: shutil.rmtree(media.scratch_folder(spec), ignore_errors=True))

    async def run() -> None:
        server = web.Server(
            lambda http: respond(routes, spec, host, http),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=KEEPALIVE_SECONDS,
        )
        listener = await asyncio.get_running_loop().create_unix_server(server, spec.socket_path, backlog=1024)
        # What the load made lives as long as the process, so later collections need not look at it.
        gc.collect()
        gc.freeze()
        host.ready()
        await listener.serve_forever()

    uvloop.run(run())


async def respond(routes: Routes, spec: LoadSpec, host: Host, http: web.BaseRequest) -> web.StreamResponse:
    model = unquote(http.headers.get(MODEL_HEADER, "")) or spec.name
    priority = http.headers.get(PRIORITY_HEADER, "")
    priority = priority if priority in PRIORITIES else "normal"
    if task := asyncio.current_task():  # it ends when the answer has been sent
        task.add_done_callback(lambda _: _clear_up(host, http.content.total_bytes))
    try:
        with ExitStack() as cleanup:
            request = WorkerRequest(http, model, priority, cleanup, spec, host)
            answer = await _handler(routes, spec, http)(request)
            if isinstance(answer, Streamed):
                async with aclosing(answer.chunks):
                    return await _stream(http, answer)
            return json_response(answer) if isinstance(answer, dict) else answer
    except web.HTTPException as error:  # aiohttp's own refusal, as of a WebSocket's handshake
        failure = WorkerError(str(error.text), error.reason.lower().replace(" ", "_"), error.status)
    except Exception as error:
        failure = explain(error)
    response = json_response(_told(http, failure), failure.status)
    response.headers.update(failure.headers)
    return response


def _told(http: web.BaseRequest, failure: WorkerError) -> dict[str, Any]:
    body = failure.body()
    if request_id := http.headers.get("X-Request-Id"):
        body["error"]["request_id"] = request_id
    return body


def _clear_up(host: Host, received_bytes: int) -> None:
    """Have the worker rest, even if its model never heard of this request.

    A failed request is often left in a cycle of frames and futures. Python collects by the number of objects and not
    their size, and a busy worker may not rest for long, so a large one is collected now.
    """
    host.post(gc.collect if received_bytes > SMALL_BYTES // 4 else lambda: None)


def _handler(routes: Routes, spec: LoadSpec, http: web.BaseRequest) -> Handler:
    if handler := routes.get(f"{http.method} {http.path}"):
        return handler
    methods = {path: method for method, path in map(str.split, routes)}
    if http.path in methods:
        raise WorkerError(f"Use {methods[http.path]} for {http.path}.", "method_not_allowed", 405)
    raise WorkerError(f"A model of kind {spec.kind} answers only {', '.join(methods)}.", "not_found", 404)


async def _stream(http: web.BaseRequest, answer: Streamed) -> web.StreamResponse:
    first = await anext(answer.chunks, b"")
    response = web.StreamResponse(headers={"Content-Type": answer.content_type, "Cache-Control": "no-cache"})
    response.headers.update(answer.headers)
    if answer.filename:
        response.headers["Content-Disposition"] = f"attachment; filename={answer.filename}"
    try:
        await response.prepare(http)
        await response.write(first)
        async for chunk in answer.chunks:
            await response.write(chunk)
    except Exception as error:
        if http.transport is not None and not http.transport.is_closing():
            failure = explain(error)
            # Audio has no place for an error.
            if frame := _ERROR_FRAMES.get(answer.content_type):
                with suppress(ConnectionError):
                    await response.write(frame(_told(http, failure)))
            # Without its last chunk the stream can't pass for a whole answer, even to a client that skips the error.
            if http.transport is not None:
                http.transport.close()
    return response
