"""A request's body, held while the request waits: in memory if small, and otherwise in a file that has no name."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from typing import IO, NamedTuple

from router.errors import ApiError
from router.units import format_size

BLOCK_BYTES = 2**20
BLOCK_PAUSE_SECONDS = 0.01
ALL_IN_MEMORY_BYTES = 32 * 2**20
# These stay in memory regardless, so that one model's long queue doesn't send every small request through the disk.
SMALL_BYTES = 16 * 1024
# All bodies on disk together may take this many times max_body_size, and at least the floor.
ON_DISK_BODIES = 8
ON_DISK_FLOOR_BYTES = 2 * 10**9


class Splice(NamedTuple):
    """Bytes to send in place of a stretch of the body."""

    start: int
    end: int
    data: bytes


def apply_splices(raw: bytes, splices: Sequence[Splice]) -> bytes:
    for start, end, data in sorted(splices, reverse=True):
        raw = raw[:start] + data + raw[end:]
    return raw


class Spool:
    """What all bodies together hold."""

    def __init__(self) -> None:
        self.memory_bytes = 0
        self.disk_bytes = 0
        self.bodies = 0

    async def give_way(self) -> None:
        """Moving a large body flat out uses up the router's share of a busy CPU, and other streams then stutter."""
        if self.bodies > 1:
            await asyncio.sleep(BLOCK_PAUSE_SECONDS)


class Body:
    def __init__(self, spool: Spool, max_body_bytes: int) -> None:
        self._spool = spool
        spool.bodies += 1
        self._disk_limit_bytes = max(ON_DISK_FLOOR_BYTES, max_body_bytes * ON_DISK_BODIES)
        self._buffer = bytearray()
        self._written_bytes = 0
        self.file: IO[bytes] | None = None
        self.size = 0

    def append(self, data: bytes) -> bool:
        """Returns whether it is time to `flush`."""
        self._buffer += data
        self.size += len(data)
        self._spool.memory_bytes += len(data)
        return len(self._buffer) > (SMALL_BYTES if self._spool.memory_bytes > ALL_IN_MEMORY_BYTES else BLOCK_BYTES)

    async def flush(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._spool.memory_bytes -= len(data)
        self._spool.disk_bytes += len(data)
        self._written_bytes += len(data)
        if self._spool.disk_bytes > self._disk_limit_bytes:
            message = f"Requests in progress already hold {format_size(self._disk_limit_bytes)}. Try again shortly."
            raise ApiError(503, "too_many_uploads", message, 5)
        try:
            self.file = self.file or tempfile.TemporaryFile(prefix="mlx-swap-")  # noqa: SIM115
            await asyncio.to_thread(_write, self.file, data)
        except OSError as error:
            problem = f"The request's body can't be stored in {tempfile.gettempdir()}: {error.strerror}"
            raise ApiError(507, "disk_full", f"{problem}. Free some disk space, or set TMPDIR.") from error
        await self._spool.give_way()

    async def fill(self, data: bytes) -> None:
        """Add to the body, which goes to disk once it is large."""
        if self.append(data):
            await self.flush()

    async def finish(self) -> None:
        """A body that has begun to go to disk can be read only once all of it is there."""
        if self.file:
            await self.flush()

    async def fetch(self, start: int, end: int) -> bytes:
        return await asyncio.to_thread(self.read, start, end) if self.file else self.read(start, end)

    async def blocks(self, start: int, end: int) -> AsyncIterator[bytes]:
        for offset in range(start, end, BLOCK_BYTES):
            yield await self.fetch(offset, min(end, offset + BLOCK_BYTES))

    def read(self, start: int, end: int) -> bytes:
        """Blocks if the body is on disk."""
        if self.file is None:
            return bytes(self._buffer[start:end])
        # Not `seek` and `read`, since a thread may still be reading for a worker that handed the request back.
        return os.pread(self.file.fileno(), end - start, start)

    def find(self, needle: bytes, start: int) -> int:
        """Blocks if the body is on disk."""
        if self.file is None:
            return self._buffer.find(needle, start)
        step = 4096  # the next find is often near, so the blocks start small
        while start < self.size:
            if (index := self.read(start, start + step + len(needle)).find(needle)) >= 0:
                return start + index
            start, step = start + step, min(step * 4, BLOCK_BYTES)
        return -1

    def spliced(self, splices: Sequence[Splice]) -> bytes:
        """Blocks if the body is on disk."""
        parts, position = [], 0
        for start, end, data in sorted(splices):
            parts += [self.read(position, start), data]
            position = end
        return b"".join([*parts, self.read(position, self.size)])

    def spliced_size(self, splices: Sequence[Splice]) -> int:
        return self.size + sum(len(data) - (end - start) for start, end, data in splices)

    def payload(self, splices: Sequence[Splice]) -> tuple[bytes | AsyncIterator[bytes], int]:
        """What to send, and its length."""
        if self.file is not None:
            return self._stream(splices), self.spliced_size(splices)
        edited = self.spliced(splices) if splices else bytes(self._buffer)
        return edited, len(edited)

    async def _stream(self, splices: Sequence[Splice]) -> AsyncIterator[bytes]:
        position = 0
        for start, end, data in [*sorted(splices), Splice(self.size, self.size, b"")]:
            async for block in self.blocks(position, start):
                yield block
                await self._spool.give_way()
            if data:
                yield data
            position = end

    def close(self) -> None:
        self._spool.bodies -= 1
        self._spool.memory_bytes -= len(self._buffer)
        self._spool.disk_bytes -= self._written_bytes
        if self.file:
            # Giving back a large file's pages takes tens of milliseconds.
            asyncio.get_running_loop().run_in_executor(None, _close, self.file)


def _write(file: IO[bytes], data: bytearray) -> None:
    file.write(data)
    file.flush()


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # it tries a failed write once more
        file.close()
