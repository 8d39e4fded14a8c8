"""A request's audio, kept on disk as mono samples and read a piece at a time."""

import asyncio
import threading
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import numpy as np

from workers.media import sound
from workers.media.sound import Samples

# A cut falls in the quietest fifth of a second within this time of a piece's limit.
CUT_SEARCH_SECONDS = 5
# Models fail on a scrap of audio, or make up words for it.
MIN_LAST_PIECE_SECONDS = 1


@dataclass(frozen=True)
class Recording:
    """A WAV file that this worker wrote, so model code may safely be given its path."""

    path: Path
    rate: int
    length: int  # in samples

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def read(self, start: int, count: int) -> Samples:
        with wave.open(str(self.path)) as file:
            file.setpos(start)
            return sound.from_pcm(file.readframes(count))

    def piece(self, start: int, max_seconds: float) -> Samples:
        """The rest of the recording if that is short enough, and otherwise as far as a pause near the limit."""
        left, most = self.length - start, round(max_seconds * self.rate)
        if left <= most:
            return self.read(start, left)
        samples = self.read(start, max(min(most, left - MIN_LAST_PIECE_SECONDS * self.rate), most // 2))
        step = self.rate // 5
        searched = min(CUT_SEARCH_SECONDS * self.rate, len(samples) // 2) // step * step
        energies = np.square(samples[len(samples) - searched :]).reshape(-1, step).sum(axis=1)
        return samples[: len(samples) - searched + int(energies.argmin()) * step + step // 2] if searched else samples


@contextmanager
def scratch_wav(folder: Path) -> Iterator[Path]:
    with NamedTemporaryFile(dir=folder, prefix="audio-", suffix=".wav") as file:
        yield Path(file.name)


@contextmanager
def recorded(pcm: bytes, rate: int, folder: Path) -> Iterator[Recording]:
    with scratch_wav(folder) as path:
        with path.open("wb") as file, sound.wav_writer(file, rate) as output:
            output.writeframes(pcm)
        yield Recording(path, rate, len(pcm) // 2)


async def decode(
    source: IO[bytes], target: Path, rate: int, max_seconds: float, progress: Callable[[], None]
) -> Recording:
    """Decode `source` into the existing file `target`, off the event loop. Cancelling it stops the work."""
    cancelled = threading.Event()

    def step() -> None:
        if cancelled.is_set():
            raise InterruptedError
        progress()

    def work() -> Recording:
        # It is opened without being created: if the request has ended by now, the file must stay deleted.
        with target.open("r+b") as file:
            return Recording(target, rate, sound.convert(source, file, rate, max_seconds, step))

    try:
        return await asyncio.to_thread(work)
    finally:
        cancelled.set()
