"""What the two transcription WebSockets share: the connection, and finding utterances in live audio.

Time here is the audio's own, not the clock's.
"""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import av
import numpy as np
import webrtcvad
from aiohttp import WSCloseCode, WSMsgType, web

from workers.audio.recordings import Recording
from workers.audio.stt.recognizer import Recognizer
from workers.audio.stt.transcript import Ask, Transcript
from workers.contract.protocol import SOCKET_BUSY, SOCKET_IDLE
from workers.media import sound
from workers.runtime import payloads
from workers.runtime.allowance import HandedBack, NeverFits
from workers.runtime.errors import explain
from workers.runtime.server import WorkerRequest

RATE = 16_000
BYTES_PER_MS = RATE * 2 // 1000
FRAME_MS = 30
# A click or a breath is shorter than this.
ONSET_FRAMES = 3

MAX_MESSAGE_BYTES = 16 * 2**20
# A client that stops sending in mid-speech, as on mute, has finished. Otherwise it would hold the model for ever.
QUIET_CLIENT_SECONDS = 2.0
_CONVERTED_BYTES = 2**18


class Microphone:
    """A client's 16-bit mono samples, in messages of any size, as one stream at RATE."""

    def __init__(self, rate: int, socket: "ClientSocket") -> None:
        self.rate, self._socket = rate, socket
        self._resampler = av.AudioResampler("s16", "mono", RATE)
        self._odd_byte = b""

    def convert(self, data: bytes) -> Iterator[bytes]:
        """In slices, so that a long message takes no more memory than it has."""
        self._socket.report_usage(audio_seconds=len(data) / 2 / self.rate)
        for start in range(0, len(data), _CONVERTED_BYTES):
            yield self._convert(data[start : start + _CONVERTED_BYTES])

    def _convert(self, data: bytes) -> bytes:
        data = self._odd_byte + data
        count = len(data) // 2
        self._odd_byte = data[count * 2 :]
        if not count:
            return b""
        frame = av.AudioFrame.from_ndarray(np.frombuffer(data, "<i2", count)[None], "s16", "mono")
        frame.sample_rate = self.rate
        return b"".join(converted.to_ndarray().tobytes() for converted in self._resampler.resample(frame))


@dataclass(frozen=True)
class PauseRules:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    soft_limit_ms: int = 30_000  # past this, any pause ends the utterance
    hard_limit_ms: int = 60_000


@dataclass(frozen=True)
class SpeechStarted:
    at_ms: int


@dataclass(frozen=True)
class SpeechStopped:
    at_ms: int


class UtteranceDetector:
    def __init__(self, rules: PauseRules, position_ms: int = 0) -> None:
        self.rules = rules
        self.position_ms = position_ms
        self._vad = webrtcvad.Vad(min(3, int(rules.threshold * 4)))
        self._unread = b""
        self._lead_in: deque[bytes] = deque(maxlen=rules.prefix_padding_ms // FRAME_MS + ONSET_FRAMES)
        self._started_ms: int | None = None
        self._voiced_frames = 0
        self._silent_ms = 0

    def push(self, pcm: bytes) -> Iterator[SpeechStarted | bytes | SpeechStopped]:
        """Each utterance comes out as SpeechStarted, its audio, and SpeechStopped. The silence between is dropped."""
        data, size = self._unread + pcm, FRAME_MS * BYTES_PER_MS
        whole = len(data) - len(data) % size
        self._unread = data[whole:]
        for offset in range(0, whole, size):
            yield from self._step(data[offset : offset + size])

    def end_utterance(self) -> SpeechStopped:
        self._started_ms, self._voiced_frames = None, 0
        return SpeechStopped(self.position_ms)

    def _step(self, frame: bytes) -> Iterator[SpeechStarted | bytes | SpeechStopped]:
        voiced = self._vad.is_speech(frame, RATE)
        self.position_ms += FRAME_MS
        self._voiced_frames = self._voiced_frames + 1 if voiced else 0
        self._silent_ms = 0 if voiced else self._silent_ms + FRAME_MS
        if self._started_ms is None:
            self._lead_in.append(frame)
            if self._voiced_frames >= ONSET_FRAMES:
                self._started_ms = self.position_ms - len(self._lead_in) * FRAME_MS
                yield SpeechStarted(self._started_ms)
                yield b"".join(self._lead_in)
                self._lead_in.clear()
            return
        yield frame
        length_ms = self.position_ms - self._started_ms
        paused = self._silent_ms >= self.rules.silence_duration_ms or length_ms >= self.rules.soft_limit_ms
        if (paused and not voiced) or length_ms >= self.rules.hard_limit_ms:
            yield self.end_utterance()


class SpokenAudio:
    """An utterance's samples so far. They wait on disk, since one may last half an hour."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._file = NamedTemporaryFile(dir=recognizer.runner.scratch, prefix="audio-", suffix=".wav")  # noqa: SIM115
        self._wav = sound.wav_writer(self._file, RATE)
        self.size_bytes = 0

    def add(self, pcm: bytes) -> None:
        self._wav.writeframes(pcm)
        self.size_bytes += len(pcm)

    def transcribe(self, ask: Ask, rank: int) -> AsyncGenerator[Transcript, None]:
        self._file.flush()
        recording = Recording(Path(self._file.name), RATE, self.size_bytes // 2)
        return self._recognizer.runner.tasks.stream(lambda: self._recognizer.transcribe(recording, ask), rank)

    def close(self) -> None:
        with self._file:
            self._wav.close()


class ClientSocket:
    """A client's WebSocket, which also tells the router when it holds the model."""

    def __init__(self, request: WorkerRequest) -> None:
        self._request = request
        self.rank, self.report_usage = request.rank, request.report_usage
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

    async def parse(self, message: str | bytes) -> dict[str, Any]:
        """The message as a JSON object. Any failure is a WorkerError, after which the session may go on."""
        try:
            return await self._request.parse(message.encode() if isinstance(message, str) else message)
        except (HandedBack, NeverFits) as error:
            raise explain(error) from None

    async def send(self, message: Any) -> None:
        await self.response.send_frame(payloads.to_json(message), WSMsgType.TEXT)

    async def set_busy(self, busy: bool) -> None:
        if busy != self.busy:
            self.busy = busy
            await self.response.send_str(SOCKET_BUSY if busy else SOCKET_IDLE)


@asynccontextmanager
async def accept(request: WorkerRequest) -> AsyncIterator[ClientSocket]:
    socket = ClientSocket(request)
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
