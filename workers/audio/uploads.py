"""Reading a multipart form without holding its file in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from workers.audio.fields import Fields
from workers.errors import ApiError

MAX_PARTS = 1000
MAX_FIELDS_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**18


@asynccontextmanager
async def read_form(request: web.Request, folder: Path) -> AsyncIterator[tuple[Fields, IO[bytes]]]:
    """The form's text fields, and its `file` part in a nameless file under `folder`."""
    if request.content_type != "multipart/form-data":
        raise ApiError("Send multipart/form-data, with the audio in a part named `file`.", "invalid_form")
    with TemporaryFile(dir=folder) as file:
        try:
            values = await _read_parts(request, file)
        except (ValueError, RuntimeError, AssertionError, HttpProcessingError) as error:
            raise ApiError(f"The multipart body is malformed: {str(error)[:200]}", "invalid_form") from None
        if not file.tell():
            raise ApiError("`file` is missing or empty. Send the audio in a part of that name.", "missing_file")
        file.seek(0)
        yield Fields(values), file


async def _read_parts(request: web.Request, file: IO[bytes]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    parts = fields_bytes = 0
    async for part in await request.multipart():
        if (parts := parts + 1) > MAX_PARTS:
            raise ApiError(f"A form may have at most {MAX_PARTS} parts.", "too_many_parts")
        if not isinstance(part, BodyPartReader) or not part.name:
            raise ValueError("each part must have a name, and no parts of its own")
        if part.name == "file" and file.tell():
            raise ApiError("Send one `file` in each request.", "invalid_form")
        value = bytearray()
        while not part.at_eof():
            chunk = await part.read_chunk(_CHUNK_BYTES)
            if part.name == "file":
                file.write(chunk)
            elif (fields_bytes := fields_bytes + len(chunk)) > MAX_FIELDS_BYTES:
                message = f"The parts other than `file` may hold at most {MAX_FIELDS_BYTES // 2**20} MiB in all."
                raise ApiError(message, "fields_too_large", 413)
            else:
                value += chunk
        text = value.decode(errors="replace")
        if part.name.endswith("[]") or part.name == "timestamp_granularities":
            values.setdefault(part.name, []).extend(text.split(","))
        elif text not in ("", "null"):
            values.setdefault(part.name, text)
    return values
