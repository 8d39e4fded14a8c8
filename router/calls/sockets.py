"""WebSockets. One holds its model only while an utterance or an answer is under way."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from router import tasks
from router.calls.body import apply_splices
from router.calls.call import Call
from router.calls.exchange import worker_failed
from router.calls.outgoing import prepare
from router.calls.switchboard import Switchboard
from router.errors import ApiError
from router.pool.endpoint import BROKEN
from router.pool.lease import Lease
from router.pool.worker import Worker
from workers.contract.protocol import SOCKET_BUSY, SOCKET_IDLE

LARGEST_MESSAGE_BYTES = 16 * 2**20
_REFUSED_BYTES = LARGEST_MESSAGE_BYTES + 1  # aiohttp's limit is the first size that it refuses
KEY_PROTOCOL = "openai-insecure-api-key."  # how a browser, which can't set headers, sends its key
# A new socket gets time to begin, or a model in demand would be taken from it at every attempt.
OPENING_SECONDS = 2.0
# A built-in worker says when it is busy. Of other servers, one can only go by who spoke last, and when.
QUIET_AFTER_ANSWER_SECONDS = 2.0
QUIET_WHILE_BUSY_SECONDS = 30.0
CLOSE_TIMEOUT_SECONDS = 2.0
_UNSENDABLE_CODES = (1005, 1006, 1015)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

# aiohttp warns when no subprotocol is chosen, and lists those offered, of which one may be a key.
logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)


def offered_protocols(request: web.BaseRequest) -> list[str]:
    return [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]


def protocols_without_key(request: web.BaseRequest) -> list[str]:
    return [name for name in offered_protocols(request) if not name.startswith(KEY_PROTOCOL)]


async def close(socket: Socket, code: int, reason: str = "") -> None:
    message = reason.encode(errors="replace")[:120].decode(errors="ignore").encode()
    with contextlib.suppress(OSError):
        async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
            await socket.close(code=code, message=message)


async def close_with_error(client: web.WebSocketResponse, error: ApiError) -> None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
            await client.send_json({"type": "error", **error.body()})
    code = WSCloseCode.INTERNAL_ERROR if error.status >= 500 else WSCloseCode.POLICY_VIOLATION
    await close(client, WSCloseCode.TRY_AGAIN_LATER if error.status in (429, 503) else code, error.message)


class SocketRelay:
    _call: Call

    def __init__(self, request: web.BaseRequest, switchboard: Switchboard) -> None:
        self._request, self._switchboard, self._pool = request, switchboard, switchboard.pool
        self.client: web.WebSocketResponse | None = None
        self._worker: Worker | None = None
        self._upstream: aiohttp.ClientWebSocketResponse | None = None
        self._pumps: list[asyncio.Task[None]] = []
        self._client_close: tuple[int, str] = (WSCloseCode.GOING_AWAY, "")
        self._worker_close: tuple[int, str] | None = None
        self._changed = asyncio.Event()
        self._told_busy = False
        self._quiet_at = 0.0

    async def accept(self, protocols: Sequence[str]) -> web.WebSocketResponse:
        # aiohttp's own reply to a close is always 1000, which a browser would report in place of the code it gave.
        client = web.WebSocketResponse(
            protocols=protocols, max_msg_size=_REFUSED_BYTES, compress=False, autoclose=False
        )
        await client.prepare(self._request)
        self.client = client
        return client

    async def run(self, call: Call) -> None:
        """A socket that has been accepted already named its model in a first message, which is the call's body."""
        self._call = call
        self._pool.on_change.add(self._changed.set)
        try:
            async with self._switchboard.reach(call, self._open) as lease:
                await self._until_quiet(lease)
            while await self._until_busy():
                async with self._switchboard.lease(call) as lease:
                    await self._until_quiet(lease)
            await self._finish(lease)
        finally:
            self._pool.on_change.discard(self._changed.set)
            for pump in self._pumps:
                pump.cancel()
            if self._upstream:
                # A client that hangs up cancels this task, at any moment. The worker's end must be closed all the same.
                await asyncio.shield(tasks.spawn(close(self._upstream, *self._client_close)))

    async def _open(self, call: Call, lease: Lease) -> Lease:
        self._worker, model, outgoing = lease.worker, call.target.model, prepare(call, lease.priority)
        protocols = protocols_without_key(self._request)
        try:
            self._upstream = upstream = await lease.endpoint.open_socket(
                outgoing.raw_path, outgoing.headers, () if model.builtin else protocols, _REFUSED_BYTES
            )
            if self.client is not None:
                await upstream.send_str(apply_splices(call.body.read(0, call.body.size), outgoing.splices).decode())
        except aiohttp.WSServerHandshakeError as error:
            message = f"{model.name!r} refused a WebSocket on this route, with status {error.status}."
            raise ApiError(error.status if error.status >= 400 else 502, "socket_refused", message) from error
        except BROKEN as error:
            raise await worker_failed(call, lease, error) from error
        client = self.client
        if client is None:
            client = await self.accept(protocols[:1] if model.builtin else list(filter(None, [upstream.protocol])))
        self._quiet_at = lease.now() + OPENING_SECONDS
        self._pumps = [asyncio.create_task(self._pump(*ends)) for ends in ((client, upstream), (upstream, client))]
        for pump in self._pumps:
            pump.add_done_callback(lambda _: self._changed.set())
        return lease

    async def _pump(self, source: Socket, sink: Socket) -> None:
        from_worker = source is self._upstream
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            data = message.data
            is_signal = from_worker and self._call.target.model.builtin and data in (SOCKET_BUSY, SOCKET_IDLE)
            self._note_activity(from_worker, data if is_signal else None)
            if not is_signal:
                with contextlib.suppress(OSError):  # the other pump reports how that end closed
                    await (sink.send_str(data) if isinstance(data, str) else sink.send_bytes(data))
        if message.type is WSMsgType.CLOSE and message.data not in _UNSENDABLE_CODES:
            code_and_reason = message.data or WSCloseCode.OK, message.extra or ""
            if from_worker:
                self._worker_close = code_and_reason
            else:
                self._client_close = code_and_reason

    def _note_activity(self, from_worker: bool, signal: str | None) -> None:
        now, was = self._pool.clock.now(), self._quiet_at
        if not self._call.target.model.builtin:
            self._quiet_at = now + (QUIET_AFTER_ANSWER_SECONDS if from_worker else QUIET_WHILE_BUSY_SECONDS)
        elif signal or self._told_busy:
            self._told_busy = signal != SOCKET_IDLE
            self._quiet_at = now + (QUIET_WHILE_BUSY_SECONDS if self._told_busy else 0)
        if was <= now < self._quiet_at or self._quiet_at < was:
            self._changed.set()

    @property
    def _is_closed(self) -> bool:
        return any(pump.done() for pump in self._pumps)

    @property
    def _must_go(self) -> bool:
        return self._worker.leaving if self._worker else self._pool.is_shutting_down

    def _busy_seconds(self) -> float:
        working_until = self._worker.progress_at + QUIET_WHILE_BUSY_SECONDS if self._worker and self._told_busy else 0
        return max(self._quiet_at, working_until) - self._pool.clock.now()

    async def _until_quiet(self, lease: Lease) -> None:
        lease.watched = False  # silence ends the lease, and may well be the client's
        while not self._is_closed and (seconds := self._busy_seconds()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                # Not `wait_for`, which on Python 3.11 swallows a cut that comes together with a change.
                async with asyncio.timeout(seconds):
                    await self._changed.wait()

    async def _until_busy(self) -> bool:
        while not (self._is_closed or self._must_go or (self._worker and self._worker.ended.is_set())):
            if self._busy_seconds() > 0:
                return True
            self._changed.clear()
            await self._changed.wait()
        return False

    async def _finish(self, lease: Lease) -> None:
        assert self.client is not None and self._upstream
        from_client, _ = self._pumps
        if from_client.done():
            await close(self._upstream, *self._client_close)  # first, as closing the client's end cancels this task
            await close(self.client, *self._client_close)
        elif self._must_go and not (self._worker and self._worker.death):
            await close(self.client, WSCloseCode.TRY_AGAIN_LATER, "The model is being unloaded. Connect again.")
        elif self._worker_close:
            await close(self.client, *self._worker_close)
        else:
            raise await worker_failed(self._call, lease, ConnectionResetError("it sent no close frame"))
