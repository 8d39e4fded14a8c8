"""`/v1/audio/transcriptions/realtime`, mlx_audio.server's WebSocket: settings first, then raw samples."""

from contextlib import aclosing, suppress

from aiohttp import web

from workers.audio import sockets, transcript
from workers.audio.decoding import MAX_RATE
from workers.audio.fields import Fields
from workers.audio.sockets import Socket, Transcriber
from workers.audio.transcript import Ask
from workers.audio.turns import BYTES_PER_MS, RATE, Microphone, Started, Stopped, TurnDetector, TurnRules
from workers.errors import ApiError

PARTIAL_AFTER_MS = 1500
# This protocol's clients show captions, and expect one every few seconds however long somebody talks.
RULES = TurnRules(threshold=0.75, soft_limit_ms=5_000, hard_limit_ms=15_000)


async def handle(transcriber: Transcriber, request: web.Request) -> web.StreamResponse:
    async with sockets.accept(request) as socket:
        try:
            session = _Session(transcriber, socket, Fields.from_json(await socket.receive() or ""))
        except ApiError as error:
            await _report(socket, error)
            raise
        await socket.send({"status": "ready", "message": "Ready to transcribe"})
        await session.run()
    return socket.response


async def _report(socket: Socket, error: ApiError) -> None:
    await socket.send({"status": "error", "error": str(error)})


class _Session:
    def __init__(self, transcriber: Transcriber, socket: Socket, settings: Fields) -> None:
        self._transcriber = transcriber
        self._socket = socket
        self._microphone = Microphone(settings.integer("sample_rate", 8000, MAX_RATE) or RATE)
        stream = settings.flag("streaming") is not False and transcriber.recognizer.streams
        ask = Ask(language=settings.text("language", 100), prompt=settings.text("prompt"), stream=stream)
        self._ask = transcriber.recognizer.check(ask)
        self._detector = TurnDetector(RULES)
        self._audio = bytearray()
        self._partial_sent = False

    async def run(self) -> None:
        while True:
            message = await self._socket.receive(sockets.QUIET_CLIENT_SECONDS if self._socket.busy else None)
            if isinstance(message, bytes):
                await self._hear(message)
            elif message is None or _is_stop(message):
                self._detector.end_turn()
                await self._finish()
                if message is not None:
                    return

    async def _hear(self, data: bytes) -> None:
        for item in self._detector.push(self._microphone.convert(data)):
            if isinstance(item, Started):
                await self._socket.set_busy(True)
            elif isinstance(item, Stopped):
                await self._finish()
            else:
                self._audio += item
        if not self._partial_sent and len(self._audio) >= PARTIAL_AFTER_MS * BYTES_PER_MS:
            self._partial_sent = True
            await self._answer(partial=True)

    async def _finish(self) -> None:
        if self._audio:
            await self._answer(partial=False)
        self._audio.clear()
        self._partial_sent = False
        await self._socket.set_busy(False)

    async def _answer(self, partial: bool) -> None:
        pieces = []
        try:
            async with aclosing(self._transcriber.transcribe(bytes(self._audio), self._ask)) as results:
                async for piece in results:
                    pieces.append(piece)
                    if self._ask.stream and piece.text:
                        await self._socket.send({"type": "delta", "delta": piece.text})
        except ApiError as error:
            await _report(self._socket, error)
            return
        whole = transcript.join(pieces)
        await self._socket.send(
            {
                **({"type": "complete"} if self._ask.stream else {}),
                "text": whole.text,
                "segments": transcript.segments_json(whole) or None,
                "language": whole.language or self._ask.language,
                "is_partial": partial,
            }
        )


def _is_stop(message: str) -> bool:
    with suppress(ApiError):
        return bool(Fields.from_json(message).get("action") == "stop")
    return False
