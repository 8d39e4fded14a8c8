"""JSON, as every worker reads and writes it."""

import re
from typing import Any

import orjson
from aiohttp import web

from workers.runtime.errors import WorkerError

# An escaped backslash and a whole pair are matched only so that no match starts in the middle of one.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


def parse_object(data: bytes | str) -> dict[str, Any]:
    try:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            # JavaScript clients send half an emoji when they cut a string short, and no tokenizer takes that.
            raw = data.encode() if isinstance(data, str) else data
            value = orjson.loads(_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", raw))
    except orjson.JSONDecodeError as error:
        raise WorkerError(f"Send a JSON object. This is not valid JSON: {error}.", "invalid_json") from None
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
