"""The `context` that /api/generate gives with an answer, and takes back to carry the conversation on.

Ollama's is the conversation's tokens, and clients treat it as opaque. Here it is the conversation's text, compressed,
three bytes to a number. So the router keeps nothing, and it outlasts a restart and suits any model.
"""

import contextlib
import zlib

from router.dialects.conversation import join_text, left_out, parts_of
from router.dialects.documents import Json, JsonObject, dump, load

MOST_NUMBERS = 200_000  # a request may have only so many commas
LARGEST_TEXT_BYTES = 4 * 10**6
_MOST_MESSAGES = 50_000
_BYTES_PER_NUMBER = 3


def history_of(messages: list[Json]) -> bytes:
    """What `pack` keeps of a request. Images are lost, as in Ollama."""
    return b"\n".join(dump(message | {"content": join_text(parts_of(message))}) for message in messages)


def pack(history: bytes, reply: Json) -> list[int] | None:
    """None for a conversation that is too long, which is far beyond any model's context."""
    text = history + b"\n" + dump(reply)
    if len(text) > LARGEST_TEXT_BYTES or len(data := zlib.compress(text)) > MOST_NUMBERS * _BYTES_PER_NUMBER:
        return None
    data += bytes(-len(data) % _BYTES_PER_NUMBER)
    return [int.from_bytes(data[start : start + _BYTES_PER_NUMBER]) for start in range(0, len(data), _BYTES_PER_NUMBER)]


def unpack(request: JsonObject) -> list[Json]:
    if not (numbers := request.get("context", list)):
        return []
    if not all(type(number) is int for number in numbers):
        raise request.invalid("context", "must be a list of whole numbers")
    with contextlib.suppress(OverflowError, zlib.error, ValueError):
        inflater = zlib.decompressobj()
        text = inflater.decompress(b"".join(each.to_bytes(_BYTES_PER_NUMBER) for each in numbers), LARGEST_TEXT_BYTES)
        if inflater.eof and text.count(b"\n") < _MOST_MESSAGES:
            return [_message(line) for line in text.split(b"\n")]
    return [{"role": "user", "content": left_out("the conversation so far, in another server's tokens")}]


def _message(line: bytes) -> Json:
    message = load(line)
    is_flat = isinstance(message, dict) and all(isinstance(value, str) for value in message.values())
    if not (is_flat and message.keys() - {"reasoning_content"} == {"role", "content"}):
        raise ValueError("it is no message")
    return dict(message)
