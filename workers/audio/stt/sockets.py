"""What the two transcription WebSockets share."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from workers.audio import recordings
from workers.audio.stt.recognizer import Recognizer
from workers.audio.stt.transcript import Ask, Transcript
from workers.audio.stt.utterances import RATE
from workers.contract.protocol import SOCKET_BUSY, SOCKET_IDLE
from workers.runtime import payloads
from workers.runtime.errors import explain
from workers.runtime.server import WorkerRequest

MAX_MESSAGE_BYTES = 16 * 2**20
# A client that stops sending in mid-speech, as on mute, has finished. Otherwise it would hold the model for ever.
QUIET_CLIENT_SECONDS = 2.0


def transcribe(recognizer: Recognizer, pcm: bytes, ask: Ask, rank: int) -> AsyncGenerator[Transcript, None]:
    def pieces() -> Iterator[Transcript]:
        with recordings.recorded(pcm, RATE, recognizer.runner.scratch) as recording:
            yield from recognizer.transcribe(recording, ask)

    return recognizer.runner.inference.stream(pieces, rank)


class ClientSocket:
    """A client's WebSocket, which also tells the router when it holds the model."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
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
async def accept(request: WorkerRequest) -> AsyncIterator[ClientSocket]:
    socket = ClientSocket(request.rank)
    await socket.response.prepare(request.http)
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
