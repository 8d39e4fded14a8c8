"""Turning a client's audio, in any container, into mono 16-bit samples."""

import threading
import wave
from collections.abc import Callable, Iterator
from typing import IO

import av

from workers.containers import open_media
from workers.errors import WorkerError

MIN_RATE, MAX_RATE = 1_000, 768_000

_HINT = "Send wav, mp3, flac, ogg, m4a, mp4 or webm."


def convert(
    source: IO[bytes], target: IO[bytes], rate: int, max_seconds: float, step: Callable[[], None] = lambda: None
) -> int:
    """Write `source` to `target` as a WAV file, and return its number of samples. `step` may raise to stop the work."""
    try:
        with wav_writer(target, rate) as output:
            for pcm in _resampled(_frames(_Source(source, threading.Event()), max_seconds), rate):
                output.writeframesraw(pcm)
                step()
            if not output.getnframes():
                raise WorkerError(f"The file holds no audio. {_HINT}", "invalid_audio")
            return output.getnframes()
    except av.FFmpegError:
        raise WorkerError(f"The file could not be decoded as audio. {_HINT}", "invalid_audio") from None


def wav_writer(target: IO[bytes], rate: int) -> wave.Wave_write:
    output = wave.Wave_write(target)
    output.setparams((1, 2, rate, 0, "NONE", ""))
    return output


def _frames(source: "_Source", max_seconds: float) -> Iterator[av.AudioFrame]:
    with open_media(source) as container:
        if not container.streams.audio:
            return
        seconds = 0.0
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                continue  # players skip a damaged packet too, and a recording that was cut off ends with one
            for frame in frames:
                if not MIN_RATE <= frame.sample_rate <= MAX_RATE:
                    raise WorkerError(f"The sample rate must be from {MIN_RATE} to {MAX_RATE} Hz.", "invalid_audio")
                # Counted as it is decoded: a header can lie, and hours of silence compress to almost nothing.
                if (seconds := seconds + frame.samples / frame.sample_rate) > max_seconds:
                    message = f"The audio is over {max_seconds:g} seconds long. Send it in shorter parts."
                    raise WorkerError(message, "audio_too_long", 413)
                yield frame


class _Source:
    """A file without its name, so that FFmpeg judges it by content alone. It ends early once cancelled."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event) -> None:
        self._file = file
        self._cancelled = cancelled
        self._is_wav = file.read(4) == b"RIFF"
        file.seek(0)

    def read(self, size: int) -> bytes:
        return b"" if self._cancelled.is_set() else self._file.read(size)

    def seekable(self) -> bool:
        # In a WAV that it can seek in, FFmpeg searches any padding after the audio for tags, at about 1 MB a second.
        return not self._is_wav

    def tell(self) -> int:
        return -1 if self._file.closed else self._file.tell()

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, OverflowError, ValueError):
            return -1  # a damaged header can point anywhere


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[bytes]:
    resampler, shape = Resampler(rate), None
    for frame in frames:
        # Joined recordings can change rate or channels midway, which one resampler doesn't accept.
        if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield resampler.convert(None)
            resampler = Resampler(rate)
        yield resampler.convert(frame)
    yield resampler.convert(None)


class Resampler:
    """Converts one continuous stream to mono 16-bit samples at `rate`."""

    def __init__(self, rate: int) -> None:
        self._resampler = av.AudioResampler("s16", "mono", rate)

    def convert(self, frame: av.AudioFrame | None) -> bytes:
        """None ends the stream, and gives the samples that the filter still holds."""
        if frame is not None:
            frame.pts = None
        return b"".join(converted.to_ndarray().tobytes() for converted in self._resampler.resample(frame))
