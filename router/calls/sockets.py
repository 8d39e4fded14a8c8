"""WebSockets. One holds its model only while an utterance or an answer is under way."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from router import tasks
from router.calls.answer import worker_failed
from router.calls.body import BLOCK_BYTES
from router.calls.call import SOCKET_OPENED, Call, connect
from router.calls.json_body import PIECE_BYTES, read_json
from router.calls.reading import direct, read_request, request_of
from router.calls.records import ID_HEADER
from router.calls.request import Request
from router.errors import CLIENT_LEFT, ApiError
from router.pool.endpoint import BROKEN
from router.pool.lease import Lease
from router.pool.worker import Worker
from workers.contract.protocol import SOCKET_BUSY, SOCKET_IDLE

LARGEST_MESSAGE_BYTES = 16 * 2**20
REFUSED_BYTES = LARGEST_MESSAGE_BYTES + 1  # aiohttp's limit is the first size that it refuses
KEY_PROTOCOL = "openai-insecure-api-key."  # how a browser, which can't set headers, sends its key
# A new socket gets time to begin, or a model in demand would be taken from it at every attempt.
OPENING_SECONDS = 2.0
# A built-in worker says when it is busy. Of other servers, one can only go by who spoke last, and when.
QUIET_AFTER_ANSWER_SECONDS = 2.0
QUIET_WHILE_BUSY_SECONDS = 30.0
CLOSE_TIMEOUT_SECONDS = 2.0
FIRST_MESSAGE_SECONDS = 30.0
MOST_EARLY_MESSAGES = 10_000
UNSENDABLE_CODES = (1005, 1006, 1015)
NAMED_IN_FIRST_MESSAGE = "/v1/audio/transcriptions/realtime"
# Where the update of a transcription session names its model: in OpenAI's present form, and in its beta's.
_SESSION_MODELS = (("audio", "input", "transcription"), ("input_audio_transcription",), ())
_BETA = "openai-beta.realtime-v1"
OPENAI_MODELS = ("whisper-1", "gpt-")

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

# aiohttp warns when no subprotocol is chosen, and lists those offered, of which one may be a key.
logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)


def offered_protocols(request: web.BaseRequest) -> list[str]:
    return [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]


def protocols_without_key(request: web.BaseRequest) -> list[str]:
    return [name for name in offered_protocols(request) if not name.startswith(KEY_PROTOCOL)]


def is_unnamed_session(http: web.BaseRequest) -> bool:
    return http.path == "/v1/realtime" and http.query.get("intent") == "transcription" and not http.query.get("model")


def greeting(http: web.BaseRequest) -> dict[str, Any]:
    session = {"id": f"sess_{uuid.uuid4().hex[:20]}", "object": "realtime.session", "type": "transcription"}
    is_beta = "realtime=v1" in http.headers.get("OpenAI-Beta", "") or _BETA in offered_protocols(http)
    kind = "transcription_session.created" if is_beta else "session.created"
    return {"event_id": f"event_{uuid.uuid4().hex[:20]}", "type": kind, "session": session}


async def accept(http: web.BaseRequest, protocols: Sequence[str], request_id: str) -> web.WebSocketResponse:
    # aiohttp's own reply to a close is always 1000, which a browser would report in place of the code it gave.
    client = web.WebSocketResponse(protocols=protocols, max_msg_size=REFUSED_BYTES, compress=False, autoclose=False)
    client.headers[ID_HEADER] = request_id
    await client.prepare(http)
    return client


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


async def send(socket: Socket, data: str | bytes) -> None:
    with contextlib.suppress(OSError):  # the pump that reads from it reports how it closed
        await (socket.send_str(data) if isinstance(data, str) else socket.send_bytes(data))


async def first_message(client: web.WebSocketResponse) -> str | bytes | None:
    """None if the client is silent."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
            message = await client.receive()
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            raise ApiError(CLIENT_LEFT, "client_closed", "The client closed the socket before it named a model.")
        data: str | bytes = message.data
        return data
    return None


def _event(message: str | bytes | None) -> dict[str, Any]:
    """Empty unless the message is a small JSON object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message, str) and len(message) <= PIECE_BYTES and isinstance(event := json.loads(message), dict):
            return event
    return {}


class SessionUpdate:
    """A `session.update` that names a model."""

    def __init__(self, event: dict[str, Any], holder: dict[str, Any]) -> None:
        self._event, self._holder = event, holder
        self.name: str = holder["model"]

    @classmethod
    def of(cls, message: str | bytes | None) -> "SessionUpdate | None":
        event = _event(message)
        for path in _SESSION_MODELS:
            holder = event.get("session")
            for key in path:
                holder = holder.get(key) if isinstance(holder, dict) else None
            if isinstance(holder, dict) and holder.get("model") and isinstance(holder["model"], str):
                return cls(event, holder)
        return None

    def text(self, name: str) -> str:
        self._holder["model"] = name
        return json.dumps(self._event)


class SocketRelay:
    """A client's socket and a worker's. It is what its call opens, and then takes a lease whenever it is busy."""

    uncapped = True
    _request: Request

    def __init__(self, http: web.BaseRequest, call: Call) -> None:
        self._http, self._call, self._pool = http, call, call.pool
        self._client: web.WebSocketResponse | None = None
        self._worker: Worker | None = None
        self._upstream: aiohttp.ClientWebSocketResponse | None = None
        self._pumps: list[asyncio.Task[None]] = []  # the client's, and then the worker's
        self._early: deque[str | bytes] = deque()  # what the client has sent before there was a worker
        self._early_bytes = 0
        self._connected = asyncio.Event()
        self._first_update: SessionUpdate | None = None
        self._has_greeted = False
        self._client_close: tuple[int, str] = (WSCloseCode.GOING_AWAY, "")
        self._worker_close: tuple[int, str] | None = None
        self._changed = asyncio.Event()
        self._told_busy = False
        self._quiet_at = 0.0

    @property
    def route(self) -> str | None:
        return self._request.route

    @property
    def label(self) -> str:
        return f"a WebSocket ({self._request.label})"

    def check(self, call: Call) -> None:
        self._request.check(call)

    async def run(self) -> web.WebSocketResponse:
        """An error is raised if it comes before the handshake, and is otherwise sent."""
        if not web.WebSocketResponse().can_prepare(self._http):
            raise ApiError(400, "invalid_handshake", "This is not a valid WebSocket handshake.")
        call = self._call
        self._pool.on_change.add(self._changed.set)
        try:
            await self._find_model()
            call.status = SOCKET_OPENED
            async with call.open(self) as lease:
                await self._until_quiet(lease)
            while await self._until_busy():
                async with call.new_lease(self) as lease:
                    await self._until_quiet(lease)
            await self._finish(lease)
        except ApiError as error:
            if self._client is None:
                raise
            error.message = call.caller.censor(error.message, call.registry.names)
            call.fail(error)
            await close_with_error(self._client, error)
        finally:
            self._pool.on_change.discard(self._changed.set)
            for pump in self._pumps:
                pump.cancel()
            if self._upstream:
                # A client that hangs up cancels this task, at any moment. The worker's end must be closed all the same.
                await asyncio.shield(tasks.spawn(close(self._upstream, *self._client_close)))
        assert self._client is not None
        return self._client

    async def _find_model(self) -> None:
        http, is_session = self._http, is_unnamed_session(self._http)
        if not (is_session or http.path == NAMED_IN_FIRST_MESSAGE):
            self._request = await read_request(http, self._call)
            return
        client = await self._accept(protocols_without_key(http)[:1])
        await (self._read_session(client) if is_session else self._read_settings(client))
        self._start_pump(client)  # now, so that its pings are answered while the model loads

    async def _read_settings(self, client: web.WebSocketResponse) -> None:
        """The first message is the request's body."""
        text = await first_message(client)
        if not (isinstance(text, str) and len(text) <= BLOCK_BYTES and text.lstrip().startswith("{")):
            raise ApiError(400, "missing_model", 'The first message must be a JSON object, like {"model": "whisper"}.')
        body = self._call.new_body()
        body.append(text.encode())
        self._request = request_of(self._http, body, await read_json(body))
        await direct(self._call, self._request)

    async def _read_session(self, client: web.WebSocketResponse) -> None:
        """Clients wait to be greeted before they name the model, so the router greets them in the worker's place."""
        await client.send_json(greeting(self._http))
        self._has_greeted = True
        self._request = request = request_of(self._http, self._call.new_body(), None)
        first = await first_message(client)
        self._first_update = update = SessionUpdate.of(first)
        if update is None and first is not None:
            self._early.append(first)
        try:
            await direct(self._call, request, name=update.name if update else None)
        except ApiError as error:
            # Clients send OpenAI's names out of habit.
            is_habit = error.status == 404 and update and update.name.startswith(OPENAI_MODELS)
            if not (is_habit and self._call.registry.names.default_for(request.path)):
                raise
            await direct(self._call, request)

    async def _accept(self, protocols: Sequence[str]) -> web.WebSocketResponse:
        self._client = await accept(self._http, protocols, self._call.id)
        return self._client

    async def send(self, call: Call, lease: Lease, held: AsyncExitStack) -> Lease:
        self._worker, model, request = lease.worker, call.target.model, self._request
        async with AsyncExitStack() as slot:
            await request.take_slot(call, lease, slot)
        protocols, (raw_path, splices) = protocols_without_key(self._http), request.edited(call, {}, ())
        headers = request.headers_for(call, lease)
        offered = [name for name in protocols if name == _BETA or not model.builtin]
        try:
            attempt = partial(lease.endpoint.open_socket, raw_path, headers, offered, REFUSED_BYTES)
            self._upstream = upstream = await connect(lease, attempt)
        except aiohttp.WSServerHandshakeError as error:
            message = f"{model.name!r} refused a WebSocket on this route, with status {error.status}."
            raise ApiError(error.status if error.status >= 400 else 502, "socket_refused", message) from error
        except BROKEN as error:
            raise await worker_failed(call, lease, error) from error
        if self._client is None:
            chosen = protocols[:1] if model.builtin else list(filter(None, [upstream.protocol]))
            self._start_pump(await self._accept(chosen))
        elif self._first_update:
            self._early.appendleft(self._first_update.text(model.entry.upstream_model or call.name))
        elif request.fields:
            self._early.appendleft(request.body.spliced(splices).decode())
        self._quiet_at = lease.now() + OPENING_SECONDS
        self._start_pump(upstream)
        while self._early:
            await send(upstream, self._early.popleft())
        self._connected.set()
        return lease

    def _start_pump(self, source: Socket) -> None:
        self._pumps.append(pump := asyncio.create_task(self._pump(source)))
        pump.add_done_callback(lambda _: self._changed.set())

    async def _pump(self, source: Socket) -> None:
        from_worker = source is self._upstream
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (self._to_client if from_worker else self._to_worker)(message.data)
        if message.type is WSMsgType.CLOSE and message.data not in UNSENDABLE_CODES:
            code_and_reason = message.data or WSCloseCode.OK, message.extra or ""
            if from_worker:
                self._worker_close = code_and_reason
            else:
                self._client_close = code_and_reason

    async def _to_worker(self, data: str | bytes) -> None:
        if not self._connected.is_set():
            self._early_bytes += len(data)
            if self._early_bytes <= LARGEST_MESSAGE_BYTES and len(self._early) < MOST_EARLY_MESSAGES:
                self._early.append(data)
                return
            await self._connected.wait()
        assert self._upstream
        self._note_activity(False, None)
        await send(self._upstream, data)

    async def _to_client(self, data: str | bytes) -> None:
        assert self._client is not None
        is_signal = self._call.target.model.builtin and data in (SOCKET_BUSY, SOCKET_IDLE)
        self._note_activity(True, data if is_signal else None)
        if is_signal:
            return
        has_greeted, self._has_greeted = self._has_greeted, False
        if not (has_greeted and str(_event(data).get("type")).endswith("session.created")):
            await send(self._client, data)

    def _note_activity(self, from_worker: bool, signal: str | bytes | None) -> None:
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
        assert self._client is not None and self._upstream
        from_client, _ = self._pumps
        if from_client.done():
            await close(self._upstream, *self._client_close)  # first, as closing the client's end cancels this task
            await close(self._client, *self._client_close)
        elif self._must_go and not (self._worker and self._worker.death):
            await close(self._client, WSCloseCode.TRY_AGAIN_LATER, "The model is being unloaded. Connect again.")
        elif self._worker_close:
            await close(self._client, *self._worker_close)
        else:
            raise await worker_failed(self._call, lease, ConnectionResetError("it sent no close frame"))
