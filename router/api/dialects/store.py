"""What Responses must remember: conversations for `previous_response_id`, and answers' items for `item_reference`.

They are kept in the router, so they outlast any worker, and in files that have no name, so they take none of its memory
and go when it does. Items have a file of their own: they are small, and a client refers to them for many turns.
"""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO

from router.calls.body import BLOCK_BYTES, Body
from router.dialects.documents import Json, dump, load
from router.dialects.responses.answer import STORED_ITEM_ID
from router.errors import ApiError
from router.units import format_size

log = logging.getLogger(__name__)

RING_BYTES = 256 * 10**6
LARGEST_RECORD_BYTES = 64 * 10**6
MOST_CONVERSATIONS = 1024
MOST_ANSWERS = 20_000
MOST_REFERENCED_BYTES = 8 * 10**6  # by one request


@dataclass(frozen=True, slots=True)
class _Record:
    key_id: str
    start: int  # counted over all laps of the ring
    size_bytes: int


class Ring:
    """Records in a file, where each new one overwrites the oldest."""

    def __init__(self, size_bytes: int, most_records: int) -> None:
        self._size_bytes, self._most_records = size_bytes, most_records
        self._file: IO[bytes] | None = None
        self._records: dict[str, _Record] = {}  # oldest first
        self._end = 0
        self._writing = asyncio.Lock()

    async def put(self, name: str, key_id: str, size_bytes: int, blocks: AsyncIterator[bytes]) -> None:
        """A failure costs only a later request its record."""
        if size_bytes > min(self._size_bytes, LARGEST_RECORD_BYTES):
            return
        async with self._writing:
            record = _Record(key_id, self._make_room(size_bytes), size_bytes)
            position = record.start % self._size_bytes
            try:
                self._file = self._file or tempfile.TemporaryFile(prefix="mlx-swap-")  # noqa: SIM115
                async for block in blocks:
                    position += await asyncio.to_thread(_write, self._file, block, position)
            except OSError as error:
                log.warning("a response was not stored: %s", error)
            else:
                self._records[name] = record

    def find(self, name: str) -> _Record | None:
        return self._records.get(name)

    def read(self, name: str, offset: int, most_bytes: int) -> bytes | None:
        """None once the record is gone. Any thread may call it: a record is forgotten before it is overwritten."""
        if (record := self.find(name)) is None or self._file is None:
            return None
        length = min(most_bytes, record.size_bytes - offset)
        data = os.pread(self._file.fileno(), length, record.start % self._size_bytes + offset)
        return data if self.find(name) else None

    def _make_room(self, size_bytes: int) -> int:
        left_bytes = self._size_bytes - self._end % self._size_bytes
        start = self._end if size_bytes <= left_bytes else self._end + left_bytes
        self._end = start + size_bytes
        while self._records:
            oldest = next(iter(self._records))
            if len(self._records) < self._most_records and self._records[oldest].start >= self._end - self._size_bytes:
                break
            del self._records[oldest]
        return start


class ResponseStore:
    """Only the key that made a response can use it."""

    def __init__(self) -> None:
        self._conversations = Ring(RING_BYTES, MOST_CONVERSATIONS)
        self._answers = Ring(RING_BYTES, MOST_ANSWERS)

    async def put(
        self, answer_id: str, key_id: str, request: Body, stretch: range, reply: bytes, items: list[Json]
    ) -> None:
        """The conversation is a stretch of the chat request, and the reply after it."""

        async def conversation() -> AsyncIterator[bytes]:
            async for block in request.blocks(stretch.start, stretch.stop):
                yield block
            yield reply

        async def answer() -> AsyncIterator[bytes]:
            yield lines

        lines = b"\n".join(map(dump, items))
        await self._conversations.put(f"resp_{answer_id}", key_id, len(stretch) + len(reply), conversation())
        await self._answers.put(answer_id, key_id, len(lines), answer())

    async def copy_conversation(self, response_id: str, key_id: str, into: Body) -> None:
        record = self._conversations.find(response_id)
        if record is None or record.key_id != key_id:
            raise _no_conversation(response_id)
        for offset in range(0, record.size_bytes, BLOCK_BYTES):
            if (block := await asyncio.to_thread(self._conversations.read, response_id, offset, BLOCK_BYTES)) is None:
                raise _no_conversation(response_id)
            await into.fill(block)

    def references(self, key_id: str) -> "References":
        return References(self._answers, key_id)


class References:
    """The items that one request refers to."""

    def __init__(self, answers: Ring, key_id: str) -> None:
        self._answers, self._key_id = answers, key_id
        self._lines: dict[str, list[bytes]] = {}
        self._read_bytes = self._given_bytes = 0
        self.lost = 0

    def find(self, wanted_id: str) -> Json | None:
        """None for an item that was stored and is gone, since a refusal would end its conversation for good."""
        if not (parts := STORED_ITEM_ID.fullmatch(wanted_id)):
            raise _no_item(wanted_id)
        answer_id, index = parts[1], int(parts[2])
        if (record := self._answers.find(answer_id)) and record.key_id != self._key_id:
            raise _no_item(wanted_id)
        if record and answer_id not in self._lines:
            self._read_bytes += record.size_bytes
            self._check_size()
            if (data := self._answers.read(answer_id, 0, record.size_bytes)) is not None:
                self._lines[answer_id] = data.splitlines()
        if (lines := self._lines.get(answer_id)) is None:
            self.lost += 1
            return None
        if index >= len(lines):
            raise _no_item(wanted_id)
        self._given_bytes += len(lines[index])
        self._check_size()
        item: Json = load(lines[index])
        return item

    def _check_size(self) -> None:
        if max(self._read_bytes, self._given_bytes) > MOST_REFERENCED_BYTES:
            limit = format_size(MOST_REFERENCED_BYTES)
            raise ApiError(413, "too_large", f"The answers that one request refers to may have {limit} at most.")


def _no_conversation(response_id: str) -> ApiError:
    bounds = f"the latest {MOST_CONVERSATIONS:,}, within {format_size(RING_BYTES)}, until it stops"
    message = f"There is no stored response {response_id[:100]!r}. The router keeps {bounds}."
    return ApiError(404, "previous_response_not_found", f"{message} Send the whole conversation in `input`.")


def _no_item(wanted_id: str) -> ApiError:
    message = f"There is no stored item {wanted_id[:100]!r} for this key. Send the item itself in `input`."
    return ApiError(404, "item_not_found", message)


def _write(file: IO[bytes], data: bytes, position: int) -> int:
    if os.pwrite(file.fileno(), data, position) < len(data):
        raise OSError("the disk is full")
    return len(data)
