"""The audio routes' types of field, and reading a multipart form without holding its file in memory."""

from typing import IO, Annotated, Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from pydantic import Field

from workers.media.sound import MAX_RATE
from workers.runtime.errors import WorkerError

Text = Annotated[str, Field(max_length=100_000)]
Name = Annotated[str, Field(max_length=100)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Rate = Annotated[int, Field(ge=8000, le=MAX_RATE)]

MAX_PARTS = 1000
MAX_LIST_ITEMS = 10_000
MAX_FIELDS_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**18
# These come as repeated parts, with or without `[]` after the name, or as one part with commas.
_LISTS = ("timestamp_granularities", "keywords")


async def read(request: web.BaseRequest, file: IO[bytes]) -> dict[str, Any]:
    """The form's text fields. Its `file` part is written to `file`."""
    if request.content_type != "multipart/form-data":
        raise WorkerError("Send multipart/form-data, with the audio in a part named `file`.", "invalid_form")
    try:
        values = await _read_parts(request, file)
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError) as error:
        raise WorkerError(f"The multipart body is malformed: {str(error)[:200]}", "invalid_form") from None
    if not file.tell():
        raise WorkerError("`file` is missing or empty. Send the audio in a part of that name.", "missing_file")
    return values


async def _read_parts(request: web.BaseRequest, file: IO[bytes]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    parts = fields_bytes = 0
    async for part in await request.multipart():
        if (parts := parts + 1) > MAX_PARTS:
            raise WorkerError(f"A form may have at most {MAX_PARTS} parts.", "too_many_parts")
        if not isinstance(part, BodyPartReader) or not part.name:
            raise ValueError("each part must have a name, and no parts of its own")
        if part.name == "file" and file.tell():
            raise WorkerError("Send one `file` in each request.", "invalid_form")
        value = bytearray()
        while not part.at_eof():
            chunk = await part.read_chunk(_CHUNK_BYTES)
            if part.name == "file":
                file.write(chunk)
            elif (fields_bytes := fields_bytes + len(chunk)) > MAX_FIELDS_BYTES:
                message = f"The parts other than `file` may hold at most {MAX_FIELDS_BYTES // 2**20} MiB in all."
                raise WorkerError(message, "fields_too_large", 413)
            else:
                value += chunk
        text = value.decode(errors="replace")
        if text in ("", "null"):
            continue
        if (name := part.name.removesuffix("[]")) in _LISTS:
            items = values.setdefault(name, [])
            if len(items) + text.count(",") >= MAX_LIST_ITEMS:
                raise WorkerError(f"Send at most {MAX_LIST_ITEMS:,} items of `{name}`.")
            items.extend(filter(None, map(str.strip, text.split(","))))
        else:
            values.setdefault(part.name, text)
    return values
