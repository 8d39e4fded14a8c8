"""The client's end of a call over HTTP: its request read, and its answer written, kept alive or broken off.

A stream's head is held back as long as it can be, so that a quick refusal has its status. Once the client has heard
nothing for SILENCE_SECONDS, the head goes out with a sign of life, and any later error is an event. Those signs are the
router's own and never touch the lease, so a silent worker still counts as stalled.
"""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from router.api import guards
from router.api.service import Handler, Service
from router.api.streams import EVENTS, RelayedEvents, Stream, ends_event, expected_stream
from router.calls.answer import Answer
from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import JsonBody, not_an_object
from router.calls.reading import read_request, wants_socket
from router.calls.records import ID_HEADER
from router.calls.request import Request, headers_to_client
from router.calls.sockets import SocketRelay
from router.dialects.chat_stream import worker_error
from router.errors import ApiError

SILENCE_SECONDS = 20.0  # proxies and clients give up after 30 s to 300 s
SMALL_ANSWER_BYTES = 64 * 1024
LARGEST_ERROR_BYTES = 2**20
LAST_WRITE_SECONDS = 0.5
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Client:
    def __init__(self, http: web.BaseRequest, service: Service, call: Call, request: Request) -> None:
        self.http, self.service, self.call, self.request = http, service, call, request
        self.stream_headers: dict[str, str] = {}  # for a head that is yet to be sent
        self._response: web.StreamResponse | None = None  # once its head has been sent
        self._stream: Stream | None = None  # if the router can write events of its own
        self._has_workers_head = False
        self._relayed_tail = b""  # the last bytes that a worker wrote itself
        self._written_at = 0.0
        self._pulse: asyncio.TimerHandle | asyncio.Task[None] | None = None

    @property
    def json(self) -> JsonBody:
        if not isinstance(self.request.fields, JsonBody):
            raise not_an_object()
        return self.request.fields

    @property
    def is_streaming(self) -> bool:
        return self._response is not None

    async def relay(self) -> web.StreamResponse:
        """Send the request as it is, and pass the answer on byte for byte, as it comes."""
        if stream := expected_stream(self.request, self.call):
            self.request.wants_plain_answer = True
            self.expect(stream)
        async with self.call.open(self.request) as answer:
            return await self._pass_on(answer)

    def expect(self, stream: Stream) -> None:
        """The answer is a stream of this form, which is to show life from now on."""
        self.close()
        loop = asyncio.get_running_loop()
        self._stream, self._written_at = stream, time.monotonic()
        self._pulse = loop.call_later(SILENCE_SECONDS, self._start_pulse)  # most streams end before they need a task

    async def write(self, data: bytes = b"") -> None:
        """Add to the expected stream, after its head and its opening events if this is the first."""
        assert self._stream
        if self._response is None:
            own = {"Content-Type": self._stream.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await self._send_head(CIMultiDict(self.stream_headers | own))
            data = self._stream.begin() + data
        if data:
            await self._write(data)

    async def end(self) -> web.StreamResponse:
        assert self._response is not None
        self.close()
        await self._response.write_eof()
        return self._response

    async def send_body(self, body: Body, headers: Mapping[str, str]) -> web.StreamResponse:
        """Answer with a whole body, which may be on disk."""
        await self._send_head(CIMultiDict({**headers, "Content-Length": str(body.size)}))
        async for block in body.blocks(0, body.size):
            await self._write(block)
        return await self.end()

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """End an answer that has begun, in a way that no client takes for a whole one."""
        assert self._response is not None
        self.close()
        self.call.fail(error)
        if self._stream and self._is_between_events:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(LAST_WRITE_SECONDS):
                    await self._write(self._stream.fail(error))
                    if not (self._has_workers_head or self._relayed_tail):  # else it must not look whole
                        return await self.end()
        if (transport := self.http.transport) and not transport.is_closing():
            if self.http.version < aiohttp.HttpVersion11:  # it has no chunks, so a plain close is a clean end
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            transport.abort()
        return self._response

    def close(self) -> None:
        """Give no more signs of life."""
        if self._pulse:
            self._pulse.cancel()
            self._pulse = None

    async def _pass_on(self, answer: Answer) -> web.StreamResponse:
        piece = b""
        if self._response is not None:
            await self._check_late_head(answer)
        else:
            headers = headers_to_client(answer)
            headers[ID_HEADER] = self.call.id
            headers.add("Server-Timing", answer.lease.server_timing())
            if _media_type(answer) == EVENTS:
                headers["X-Accel-Buffering"] = "no"
            self._follow_head(answer)
            if answer.length is not None and answer.length <= SMALL_ANSWER_BYTES:
                piece = await answer.next_piece()
                if answer.is_all_read:  # head and body leave in one write
                    return web.Response(status=answer.status, reason=answer.reason, headers=headers, body=piece or None)
            self._has_workers_head = True
            await self._send_head(headers, answer.status, answer.reason)
        while piece := piece or await answer.next_piece():
            self._relayed_tail = piece[-4:] if len(piece) >= 4 else self._relayed_tail[-3:] + piece
            await self._write(piece)
            piece = b""
        return await self.end()

    def _follow_head(self, answer: Answer) -> None:
        """The worker's head is in time, and says whether the router may write between events."""
        media_type = _media_type(answer)
        # An event could make up a declared length, and a broken answer would then look whole.
        is_open_ended = answer.length is None and "Content-Encoding" not in answer.headers
        if is_open_ended and self._stream and self._stream.content_type == media_type:
            return
        self.close()
        self._stream = None
        if is_open_ended and media_type == EVENTS:
            self.expect(RelayedEvents(self.request.path))

    async def _check_late_head(self, answer: Answer) -> None:
        """The router's own head has gone already, so the worker's answer must fit under it."""
        assert self._stream
        await raise_refusal(answer)
        is_whole_json = _media_type(answer) == "application/json" and self._stream.content_type == EVENTS
        if is_whole_json or answer.headers.get("Content-Encoding", "identity") != "identity":
            problem = f"{self.call.name!r} was asked for a stream, but its answer is no plain stream of events."
            raise ApiError(502, "worker_failed", f"{problem} Ask without `stream`.")

    async def _send_head(self, headers: CIMultiDict[str], status: int = 200, reason: str | None = None) -> None:
        headers.extend(guards.cors_headers(self.http, self.service.pool.config))
        headers[ID_HEADER] = self.call.id
        self._response = web.StreamResponse(status=status, reason=reason, headers=headers)
        await self._response.prepare(self.http)

    async def _write(self, data: bytes) -> None:
        """The data is with the transport before this first pauses, so two tasks' events never mix."""
        assert self._response is not None
        self._written_at = time.monotonic()
        await self._response.write(data)

    @property
    def _is_between_events(self) -> bool:
        assert self._stream
        return not self._relayed_tail or ends_event(self._stream, self._relayed_tail)

    def _start_pulse(self) -> None:
        self._pulse = asyncio.create_task(self._show_life())

    async def _show_life(self) -> None:
        with contextlib.suppress(ConnectionError):
            while self._stream and (transport := self.http.transport):
                if (left_seconds := self._written_at + SILENCE_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left_seconds)
                    continue
                self._written_at = time.monotonic()
                if self._is_between_events and not transport.get_write_buffer_size():  # else it has bytes to read
                    await self.write()
                    await self.write(self._stream.sign_of_life())


ClientHandler = Callable[[Client], Awaitable[web.StreamResponse]]


def naming(name_fields: Sequence[str]) -> Callable[[ClientHandler], Handler]:
    """Makes a route's handler into the whole life of a call, whose model is named in one of these fields."""

    def decorate(answer: ClientHandler) -> Handler:
        async def handle(http: web.BaseRequest, service: Service) -> web.StreamResponse:
            with service.begin_call(http) as call:
                client = Client(http, service, call, await read_request(http, call, name_fields))
                try:
                    return await answer(client)
                except ApiError as error:
                    if not client.is_streaming:
                        raise
                    return await client.fail(error)
                finally:
                    client.close()

        return handle

    return decorate


for_model = naming(("model",))
_relay = for_model(Client.relay)


async def forward(http: web.BaseRequest, service: Service) -> web.StreamResponse:
    """The routes that reach a model as they are, over HTTP or a WebSocket."""
    if not wants_socket(http):
        return await _relay(http, service)
    with service.begin_call(http, is_socket=True) as call:
        return await SocketRelay(http, call).run()


async def raise_refusal(answer: Answer) -> None:
    """Where a worker's own error can't be passed on as it is."""
    if answer.status != 200:
        error = worker_error(answer.status, await answer.read(LARGEST_ERROR_BYTES))
        retry_after = answer.headers.get("Retry-After", "")
        error.retry_after_seconds = int(retry_after[:9]) if retry_after.isdecimal() else None
        raise error


def _media_type(answer: Answer) -> str:
    return answer.headers.get("Content-Type", "").partition(";")[0].strip().lower()
