"""Finding where speech starts and stops in live audio. Time here is the audio's own, not the clock's."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
import webrtcvad

RATE = 16_000
BYTES_PER_MS = RATE * 2 // 1000
FRAME_MS = 30
# A click or a breath is shorter than this.
ONSET_FRAMES = 3


class Microphone:
    """A client's 16-bit mono samples, in messages of any size, as one stream at RATE."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._resampler = av.AudioResampler("s16", "mono", RATE)
        self._odd_byte = b""

    def convert(self, data: bytes) -> bytes:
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
