"""Turning a client's audio, in any container and with any channels, into mono 16-bit samples."""

import itertools
import wave
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from workers.media import containers
from workers.runtime.errors import WorkerError

Samples = NDArray[np.float32]

MIN_RATE, MAX_RATE = 1_000, 768_000

_HINT = "Send wav, mp3, flac, ogg, m4a, mp4 or webm."
# Two channels that are less alike than this hold different sounds, and say nothing of each other's polarity.
_ALIKE = 0.3
# A channel with less than this share of the loudest one's energy is taken to be unused.
_USED = 0.01


def convert(
    source: IO[bytes], target: IO[bytes], rate: int, max_seconds: float, step: Callable[[], None] = lambda: None
) -> int:
    """Write `source` to `target` as a WAV file, and return its number of samples. `step` may raise to stop the work."""
    try:
        with wav_writer(target, rate) as output:
            frames = _within_limits(containers.audio_frames(source, step), max_seconds)
            # Joined recordings can change rate or channels midway, which one resampler doesn't accept.
            for _, alike in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
                for samples in _mixed(_blocks(alike, rate)):
                    output.writeframesraw(to_pcm(samples))
            if not output.getnframes():
                raise WorkerError(f"The file holds no audio. {_HINT}", "invalid_audio")
            return output.getnframes()
    except av.FFmpegError:
        raise WorkerError(f"The file could not be decoded as audio. {_HINT}", "invalid_audio") from None


def wav_writer(target: IO[bytes], rate: int) -> wave.Wave_write:
    output = wave.Wave_write(target)
    output.setparams((1, 2, rate, 0, "NONE", ""))
    return output


def from_pcm(pcm: bytes) -> Samples:
    return np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768)


def to_pcm(samples: Samples) -> bytes:
    return np.rint(np.clip(np.nan_to_num(samples), -1, 32767 / 32768) * 32768).astype("<i2").tobytes()


def _within_limits(frames: Iterable[av.AudioFrame], max_seconds: float) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    for frame in frames:
        if not MIN_RATE <= frame.sample_rate <= MAX_RATE:
            raise WorkerError(f"The sample rate must be from {MIN_RATE} to {MAX_RATE} Hz.", "invalid_audio")
        if frame.layout.nb_channels > 64:
            raise WorkerError("The audio may have at most 64 channels.", "invalid_audio")
        # It is counted as it is decoded, since a header can be wrong and hours of silence compress to almost nothing.
        if (seconds := seconds + frame.samples / frame.sample_rate) > max_seconds:
            message = f"The audio is over {max_seconds:g} seconds long. Send it in shorter parts."
            raise WorkerError(message, "audio_too_long", 413)
        yield frame


def _blocks(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    """Blocks of a second at `rate`, with a column for each channel."""
    resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
    for frame in itertools.chain(frames, [None]):
        if frame is not None:
            frame.pts = None
        for block in resampler.resample(frame):
            samples: Any = block.to_ndarray().reshape(block.samples, -1)
            yield np.clip(np.nan_to_num(samples), -4, 4)


def _mixed(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Every channel counts, and one that is wired the wrong way round is turned over.

    FFmpeg's own mix would cancel such a channel against its neighbour. It also drops the fourth of six, which it takes
    for a subwoofer's, though a recorder may have a microphone there.
    """
    signs: Any = 1.0
    energies: Any = 0.0
    for block in blocks:
        channels = block.shape[1]
        centred = block - block.mean(axis=0)
        products = centred.T @ centred
        loudest = products.diagonal().argmax()
        likeness = products[loudest] / (np.sqrt(products.diagonal() * products[loudest, loudest]) + 1e-12)
        signs = np.broadcast_to(signs, channels)
        signs = np.where(abs(likeness) > _ALIKE, np.sign(likeness) * signs[loudest], signs)
        energies = energies + products.diagonal()
        used = max(np.count_nonzero(energies >= _USED * energies.max()), min(channels, 2))
        yield (block @ (signs / used)).astype(np.float32)
