"""JSON, as every worker reads and writes it.

Parsed, JSON can take forty times its own size. So a body waits on disk while its values are counted, and is parsed
only once the worker's charge covers that.
"""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import orjson
from aiohttp import web

from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError

MAX_VALUES = 2_000_000
# A body that takes less than this is parsed at once, within the margin of the work that follows.
SMALL_BYTES = 2 * 2**20

# What the parser and Python take for the value that each mark stands for, leaving out the text of strings.
_BYTES_FOR_MARK = {b"{": 220, b"[": 120, b",": 110, b":": 160}
_SLICE_BYTES = 2**16
# An escaped backslash and a whole pair are matched only so that no match starts in the middle of one.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
# A body holds a thread while it waits for memory, and asyncio's own pool has only a few.
_threads = ThreadPoolExecutor(256, thread_name_prefix="body")


class Body:
    """A JSON object that is being received. Close it when it has been parsed."""

    def __init__(self, folder: Path) -> None:
        self._file = SpooledTemporaryFile(SMALL_BYTES // 4, dir=str(folder))  # noqa: SIM115
        self._size_bytes = self._objects_bytes = self._values = 0
        self._character_bytes = 1
        self._is_in_string, self._open_escape = False, b""

    @property
    def parsing_bytes(self) -> int:
        """The text and the parser's copy of it, which are then free for a handler's copies, and the objects."""
        return (2 + self._character_bytes) * self._size_bytes + self._objects_bytes

    def add(self, data: bytes) -> None:
        self._file.write(data)
        self._size_bytes += len(data)
        for start in range(0, len(data), _SLICE_BYTES):
            self._count(data[start : start + _SLICE_BYTES])

    async def parse(self, memory: Allowance) -> dict[str, Any]:
        """Raises WorkerError, or what `Allowance.hold` does."""
        if self._values > MAX_VALUES:
            message = f"The JSON holds {self._values:,} values. Send at most {MAX_VALUES:,} in one request."
            raise WorkerError(message, "too_many_values", 413)
        if self.parsing_bytes <= SMALL_BYTES:
            return self._parse()
        left = threading.Event()

        def parse_when_covered() -> dict[str, Any]:
            with memory.hold(self.parsing_bytes, left.is_set):
                return self._parse()

        try:
            return await asyncio.wrap_future(_threads.submit(parse_when_covered))
        finally:
            left.set()

    def close(self) -> None:
        self._file.close()

    def _count(self, data: bytes) -> None:
        data = (self._open_escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if data.endswith(b"\\") else b""
        if not data.isascii() or b"\\u" in data:
            self._character_bytes = 4  # Python stores each character of a string as wide as the widest
        parts = data.split(b'"')
        outside_strings = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        counts = {mark: outside_strings.count(mark) for mark in _BYTES_FOR_MARK}
        self._objects_bytes += sum(count * _BYTES_FOR_MARK[mark] for mark, count in counts.items())
        self._values += counts[b","] + counts[b"{"] + counts[b"["]

    def _parse(self) -> dict[str, Any]:
        data = bytearray(self._size_bytes)
        self._file.seek(0)
        self._file.readinto(data)
        return parse_object(data)


def parse_object(data: bytearray) -> dict[str, Any]:
    """It may change `data`."""
    for is_mended in (False, True):
        try:
            value = orjson.loads(data)
            break
        except orjson.JSONDecodeError as error:
            if is_mended:
                raise WorkerError(f"Send a JSON object. This is not valid JSON: {error}.", "invalid_json") from None
        # JavaScript clients send half an emoji when they cut a string short, and no tokenizer takes that.
        for match in _SURROGATE.finditer(data):
            if not match[1]:
                data[match.start() : match.end()] = rb"\ufffd"
    if not isinstance(value, dict):
        raise WorkerError("Send a JSON object.", "invalid_json")
    return value


def to_json(value: Any) -> bytes:
    """NaN becomes null, and arrays become lists."""
    return orjson.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")


def event(value: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + to_json(value) + b"\n\n"


def line(value: Any) -> bytes:
    return to_json(value) + b"\n"
