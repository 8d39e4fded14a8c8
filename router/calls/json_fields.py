"""The fields of a JSON body."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import orjson

from router.calls import json_outline
from router.calls.body import Body, Splice
from router.calls.fields import LONGEST_VALUE_BYTES, READ_FIELDS, Fields, Span
from router.errors import ApiError

# Parsing this much holds up other requests for a few milliseconds at worst.
PIECE_BYTES = 64 * 1024


class JsonBodyFields(Fields):
    """`members` is all of a small object. Of a large one it is only READ_FIELDS, and `spans` has the outline."""

    def __init__(self, body: Body, members: Mapping[str, Any], spans: list[Span] | None = None) -> None:
        self.values = {name: members[name] for name in READ_FIELDS if members.get(name) not in (None, "")}
        self._body, self._spans = body, spans
        # Only the names are kept, since a parsed body may be many times its size, and may wait long.
        self._given = set(members) if spans is None and None not in members.values() else None

    def has(self, name: str) -> bool:
        return super().has(name) if self._given is None else name in self._given

    def spans(self) -> list[Span]:
        if self._spans is None:  # only an edit needs them
            try:
                self._spans = json_outline.outline(self._body.read(0, self._body.size))
            except ValueError as error:
                raise _invalid(error) from error
        return self._spans

    def encode(self, value: Any) -> bytes:
        return json.dumps(value).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        members = self.encode(added)[1:-1]
        if spans:
            return Splice(spans[-1].end, spans[-1].end, b", " + members)
        return Splice(0, self._body.size, b"{" + members + b"}")


def encode_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # half a surrogate pair, or an integer of more than 64 bits
        return json.dumps(value).encode()


async def read_json(body: Body) -> JsonBodyFields:
    try:
        if body.size <= PIECE_BYTES:
            document = json_outline.parse(raw := await body.fetch(0, body.size))
            json_outline.check_shape(raw, document)
            return JsonBodyFields(body, document)
        outliner = json_outline.Outliner()
        async for block in body.blocks(0, body.size):
            for start in range(0, len(block), PIECE_BYTES):
                outliner.feed(block[start : start + PIECE_BYTES])
                await asyncio.sleep(0)
        outliner.finish()
    except ValueError as error:
        raise _invalid(error) from error
    wanted = {span.name: span for span in outliner.spans if span.name in READ_FIELDS}
    return JsonBodyFields(body, {name: await _value(body, span) for name, span in wanted.items()}, outliner.spans)


async def _value(body: Body, span: Span) -> Any:
    """No usable value is longer than the limit, so the start of one that is will do for the error."""
    raw = await body.fetch(span.start, min(span.end, span.start + LONGEST_VALUE_BYTES))
    return json.loads(raw) if len(raw) == span.end - span.start else raw.decode(errors="replace")


def not_an_object() -> ApiError:
    return _invalid("it must be an object in UTF-8, starting with `{`")


def _invalid(cause: ValueError | str) -> ApiError:
    return ApiError(400, "invalid_json", f"The body is not usable JSON: {cause}.")
