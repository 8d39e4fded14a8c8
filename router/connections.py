"""Clients' connections: how many there may be, and how long one may take over a request's head.

Starting and stopping a worker takes file descriptors, so clients must never get them all.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import StreamReader, web

from router.calls.records import ID_HEADER, Record, Records, request_id
from router.errors import ApiError
from router.processes import descriptors

log = logging.getLogger(__name__)

HEAD_SECONDS = 30.0
# When connections run short, one that has had no request running for this long makes way for a new one.
UNUSED_SECONDS = 1.0
RESERVED_DESCRIPTORS = 256
DESCRIPTORS_PER_CONNECTION = 3  # its own, the one to its worker, and the file that holds a large upload
WARNING_INTERVAL_SECONDS = 60.0


def most_connections() -> int:
    limit = descriptors.limit()
    return (limit - min(RESERVED_DESCRIPTORS, limit // 2)) // DESCRIPTORS_PER_CONNECTION


class _Connection(web.RequestHandler):
    def __init__(self, server: "HttpServer", **options: Any) -> None:
        super().__init__(server, **options)
        self._server = server
        self.body: StreamReader | None = None  # of the request that is running

    def data_received(self, data: bytes) -> None:
        if data and self in self._server.unused:
            self._server.heads_begun.setdefault(self, time.monotonic())
        super().data_received(data)
        self.check_framing()

    def check_framing(self) -> None:
        """aiohttp's C parser doesn't tell a body's reader of a bad chunk. It queues the error as the next request.

        Nothing public shows that. If this attribute goes, a test fails, and such a body gets 408 at stall_timeout.
        """
        if self.body is not None and not self.body.is_eof() and getattr(self, "_messages", None):
            self.body.set_exception(web.RequestPayloadError("The body's framing is broken."))


class HttpServer(web.Server):
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], records: Records) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self._handler, self._records = handler, records
        self._open: dict[web.RequestHandler, asyncio.Transport] = {}
        self._surplus: set[web.RequestHandler] = set()  # let in only to be told why they are refused
        # Each holds a time by connection, the earliest first.
        self.unused: dict[web.RequestHandler, float] = {}
        self.heads_begun: dict[web.RequestHandler, float] = {}
        self._warned_at = -WARNING_INTERVAL_SECONDS

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, loop=asyncio.get_running_loop(), auto_decompress=False, access_log=None)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        now, most = time.monotonic(), most_connections()
        if len(self._open) >= most:
            self._drop_earlier(self.unused, now - UNUSED_SECONDS, 1)
        if len(self._open) - len(self._surplus) >= most:
            self._warn(now, most)
            if len(self._surplus) >= most // 8:
                asyncio.get_running_loop().call_soon(transport.abort)
                return
            self._surplus.add(handler)
        self._open[handler] = transport
        self.unused[handler] = self.heads_begun[handler] = now

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        self._forget(handler)
        super().connection_lost(handler, exc)

    async def time_out_heads(self) -> None:
        while True:
            await asyncio.sleep(HEAD_SECONDS / 10)
            self._drop_earlier(self.heads_begun, time.monotonic() - HEAD_SECONDS, len(self.heads_begun))

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        if connection in self._surplus or connection not in self._open:
            error = ApiError(503, "too_many_connections", f"The router takes {most_connections()} connections at most.")
            error.request_id = request_id(request.headers.get(ID_HEADER, ""))
            self._records.add(Record(error.request_id, request.path, error.status, error.code), "", is_listed=False)
            headers = error.headers() | {ID_HEADER: error.request_id}
            refusal = web.json_response(error.body(), status=error.status, headers=headers)
            refusal.force_close()
            return refusal
        self.unused.pop(connection, None)
        self.heads_begun.pop(connection, None)
        assert isinstance(connection, _Connection)
        connection.body = request.content
        connection.check_framing()
        try:
            response = await self._handler(request)
            if request.content.exception():
                request.content.feed_eof()  # or aiohttp would try to read the rest, and log that as its own fault
                response.force_close()
            return response
        finally:
            connection.body = None
            if connection in self._open:
                self.unused[connection] = time.monotonic()

    def _drop_earlier(self, times: dict[web.RequestHandler, float], before: float, count: int) -> None:
        for _ in range(count):
            handler = next(iter(times), None)
            if handler is None or times[handler] > before:
                return
            self._open[handler].abort()  # closing would wait for a client that doesn't read
            self._forget(handler)

    def _forget(self, handler: web.RequestHandler) -> None:
        self._surplus.discard(handler)
        for table in (self._open, self.unused, self.heads_begun):
            table.pop(handler, None)

    def _warn(self, now: float, most: int) -> None:
        if now - self._warned_at >= WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            log.warning("refusing connections beyond %d. A higher limit on open files (ulimit -n) allows more", most)
