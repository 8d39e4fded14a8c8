"""What the two transcription WebSockets share."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from workers import payloads
from workers.audio import decoding, server, turns
from workers.audio.inference import Inference
from workers.audio.recognizer import Recognizer
from workers.audio.transcript import Ask, Transcript
from workers.contract.protocol import SOCKET_BUSY, SOCKET_IDLE, LoadSpec
from workers.errors import explain

MAX_MESSAGE_BYTES = 16 * 2**20
# A client that stops sending in mid-speech, as on mute, has finished. Otherwise it would hold the model for ever.
QUIET_CLIENT_SECONDS = 2.0


@dataclass(frozen=True)
class Transcriber:
    spec: LoadSpec
    inference: Inference
    recognizer: Recognizer
    max_seconds: float

    def transcribe(self, pcm: bytes, ask: Ask) -> AsyncGenerator[Transcript, None]:
        def pieces() -> Iterator[Transcript]:
            with decoding.recorded(pcm, turns.RATE, server.scratch_folder(self.spec)) as recording:
                yield from self.recognizer.transcribe(recording, ask)

        return self.inference.stream(pieces)


class Socket:
    """A client's WebSocket, which also tells the router when it holds the model."""

    def __init__(self) -> None:
        # Compression gains nothing on a unix socket.
        self.response = web.WebSocketResponse(
            max_msg_size=MAX_MESSAGE_BYTES + 1, compress=False, protocols=["realtime"]
        )
        self.busy = False

    async def receive(self, timeout_seconds: float | None = None) -> str | bytes | None:
        """The next message, or None if none came in time."""
        try:
            message = await self.response.receive(timeout_seconds)
        except TimeoutError:
            return None
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            raise ConnectionResetError
        data: str | bytes = message.data
        return data

    async def send(self, message: Any) -> None:
        await self.response.send_frame(payloads.to_json(message), WSMsgType.TEXT)

    async def set_busy(self, busy: bool) -> None:
        if busy != self.busy:
            self.busy = busy
            await self.response.send_str(SOCKET_BUSY if busy else SOCKET_IDLE)


@asynccontextmanager
async def accept(request: web.Request) -> AsyncIterator[Socket]:
    socket = Socket()
    await socket.response.prepare(request)
    with suppress(ConnectionError):
        try:
            yield socket
        except ConnectionError:
            raise
        except Exception as error:
            failure = explain(error)
            code = WSCloseCode.POLICY_VIOLATION if failure.status < 500 else WSCloseCode.INTERNAL_ERROR
            await socket.response.close(code=code, message=failure.code.encode())
        await socket.response.close()
