"""The conversations that `previous_response_id` carries on.

They are kept in the router, so they outlast any worker, and in a file that has no name, so they take none of its
memory and go when it does. The file is a ring: each new conversation overwrites the oldest.
"""

import asyncio
import logging
import os
import tempfile
from dataclasses import dataclass
from typing import IO

from router.calls.body import BLOCK_BYTES, Body
from router.errors import ApiError
from router.units import format_size

log = logging.getLogger(__name__)

MOST_RESPONSES = 1024
RING_BYTES = 256 * 10**6
LARGEST_CONVERSATION_BYTES = 64 * 10**6


@dataclass(frozen=True, slots=True)
class _Stored:
    key_id: str
    start: int  # counted over all laps of the ring
    size_bytes: int


class ResponseStore:
    def __init__(self, ring_bytes: int = RING_BYTES) -> None:
        self._ring_bytes = ring_bytes
        self._file: IO[bytes] | None = None
        self._stored: dict[str, _Stored] = {}  # oldest first
        self._end = 0
        self._lock = asyncio.Lock()

    async def put(self, response_id: str, key_id: str, request: Body, start: int, end: int, reply: bytes) -> None:
        """Keep a stretch of the request, and the reply after it. A failure costs only the next request its 404."""
        size_bytes = end - start + len(reply)
        if size_bytes > min(self._ring_bytes, LARGEST_CONVERSATION_BYTES):
            return
        async with self._lock:
            stored = _Stored(key_id, self._make_room(size_bytes), size_bytes)
            position = stored.start % self._ring_bytes
            try:
                self._file = self._file or tempfile.TemporaryFile(prefix="mlx-swap-")  # noqa: SIM115
                async for block in request.blocks(start, end):
                    position += await asyncio.to_thread(_write, self._file, block, position)
                await asyncio.to_thread(_write, self._file, reply, position)
            except OSError as error:
                log.warning("a response was not stored for previous_response_id: %s", error)
            else:
                self._stored[response_id] = stored

    async def copy(self, response_id: str, key_id: str, into: Body) -> None:
        """Another key's response gets the same answer as one that never was."""
        async with self._lock:
            stored = self._stored.get(response_id)
            if stored is None or stored.key_id != key_id or self._file is None:
                bounds = f"the latest {MOST_RESPONSES:,}, within {format_size(self._ring_bytes)}, until it stops"
                message = f"There is no stored response {response_id[:100]!r}. The router keeps {bounds}."
                raise ApiError(404, "previous_response_not_found", f"{message} Send the whole conversation in `input`.")
            start = stored.start % self._ring_bytes
            for position in range(start, start + stored.size_bytes, BLOCK_BYTES):
                length = min(BLOCK_BYTES, start + stored.size_bytes - position)
                await into.fill(await asyncio.to_thread(os.pread, self._file.fileno(), length, position))

    def _make_room(self, size_bytes: int) -> int:
        left_bytes = self._ring_bytes - self._end % self._ring_bytes
        start = self._end if size_bytes <= left_bytes else self._end + left_bytes
        self._end = start + size_bytes
        while self._stored:
            oldest = next(iter(self._stored))
            if len(self._stored) < MOST_RESPONSES and self._stored[oldest].start >= self._end - self._ring_bytes:
                break
            del self._stored[oldest]
        return start


def _write(file: IO[bytes], data: bytes, position: int) -> int:
    if os.pwrite(file.fileno(), data, position) < len(data):
        raise OSError("the disk is full")
    return len(data)
