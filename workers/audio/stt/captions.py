"""`/v1/audio/transcriptions/realtime`, mlx_audio.server's WebSocket: settings first, then raw samples."""

from contextlib import aclosing, suppress

from aiohttp import web

from workers.audio.forms import Name, Rate, Text
from workers.audio.stt import sockets, transcript
from workers.audio.stt.recognizer import Recognizer
from workers.audio.stt.sockets import (
    BYTES_PER_MS,
    RATE,
    ClientSocket,
    Microphone,
    PauseRules,
    SpeechStarted,
    SpeechStopped,
    SpokenAudio,
    UtteranceDetector,
)
from workers.audio.stt.transcript import Ask
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields
from workers.runtime.server import WorkerRequest

PARTIAL_AFTER_MS = 1500
# This protocol's clients show captions, and expect one every few seconds however long somebody talks.
RULES = PauseRules(threshold=0.75, soft_limit_ms=5_000, hard_limit_ms=15_000)


class CaptionFields(FormFields):
    sample_rate: Rate = RATE
    streaming: bool = True
    language: Name | None = None
    prompt: Text | None = None


async def handle(recognizer: Recognizer, request: WorkerRequest) -> web.StreamResponse:
    async with sockets.accept(request) as socket:
        try:
            settings = CaptionFields.read(await socket.parse(await socket.receive() or ""))
            session = _CaptionSession(recognizer, socket, settings)
        except WorkerError as error:
            await _report(socket, error)
            raise
        request.cleanup.callback(session.close)
        await socket.send({"status": "ready", "message": "Ready to transcribe"})
        await session.run()
    return socket.response


async def _report(socket: ClientSocket, error: WorkerError) -> None:
    await socket.send({"status": "error", "error": str(error)})


class _CaptionSession:
    def __init__(self, recognizer: Recognizer, socket: ClientSocket, settings: CaptionFields) -> None:
        self._recognizer = recognizer
        self._socket = socket
        self._microphone = Microphone(settings.sample_rate, socket)
        stream = settings.streaming and recognizer.streams
        ask = Ask(language=settings.language, prompt=settings.prompt, stream=stream)
        self._ask = recognizer.check(ask)
        self._detector = UtteranceDetector(RULES)
        self._audio = SpokenAudio(recognizer)
        self._partial_sent = False

    def close(self) -> None:
        self._audio.close()

    async def run(self) -> None:
        while True:
            message = await self._socket.receive(sockets.QUIET_CLIENT_SECONDS if self._socket.busy else None)
            if isinstance(message, bytes):
                await self._hear(message)
            elif message is None or await self._is_stop(message):
                self._detector.end_utterance()
                await self._finish()
                if message is not None:
                    return

    async def _hear(self, data: bytes) -> None:
        for item in (item for pcm in self._microphone.convert(data) for item in self._detector.push(pcm)):
            if isinstance(item, SpeechStarted):
                await self._socket.set_busy(True)
            elif isinstance(item, SpeechStopped):
                await self._finish()
            else:
                self._audio.add(item)
        if not self._partial_sent and self._audio.size_bytes >= PARTIAL_AFTER_MS * BYTES_PER_MS:
            self._partial_sent = True
            await self._answer(partial=True)

    async def _finish(self) -> None:
        if self._audio.size_bytes:
            await self._answer(partial=False)
            self._audio.close()
            self._audio = SpokenAudio(self._recognizer)
        self._partial_sent = False
        await self._socket.set_busy(False)

    async def _answer(self, partial: bool) -> None:
        pieces = []
        try:
            results = self._audio.transcribe(self._ask, self._socket.rank)
            async with aclosing(results):
                async for piece in results:
                    pieces.append(piece)
                    if self._ask.stream and piece.text:
                        await self._socket.send({"type": "delta", "delta": piece.text})
        except WorkerError as error:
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

    async def _is_stop(self, message: str) -> bool:
        with suppress(WorkerError):
            return (await self._socket.parse(message)).get("action") == "stop"
        return False
