"""An event on the wire: a line of JSON, then more JSON and a payload, of the lengths that the line gives.

The `wyoming` package's own reader trusts those lengths, and takes a broken event for the end of the connection.
"""

from dataclasses import dataclass
from typing import Any

import orjson
from wyoming.event import Event

LONGEST_HEADER_BYTES = 256 * 1024  # older clients put an event's data in it
LARGEST_DATA_BYTES = 256 * 1024
LARGEST_PAYLOAD_BYTES = 2**20


class BadEvent(Exception):
    """Its text goes to the client in an `error` event, and the connection is then closed."""


@dataclass(frozen=True)
class EventHeader:
    type: str
    data: dict[str, Any]
    data_bytes: int
    payload_bytes: int

    def event(self, rest: bytes) -> Event:
        data = self.data | _object(rest[: self.data_bytes]) if self.data_bytes else self.data
        return Event(self.type, data, rest[self.data_bytes :] or None)


def read_header(line: bytes) -> EventHeader:
    fields = _object(line)
    data = fields.get("data") or {}
    if not isinstance(fields.get("type"), str) or not isinstance(data, dict):
        raise BadEvent("An event needs a `type` that is a string, and its `data` must be an object.")
    lengths = (
        _length(fields, "data_length", LARGEST_DATA_BYTES),
        _length(fields, "payload_length", LARGEST_PAYLOAD_BYTES),
    )
    return EventHeader(fields["type"], data, *lengths)


def _object(text: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise BadEvent(f"This port speaks Wyoming, whose events are JSON. This is not: {error}.") from error
    if not isinstance(value, dict):
        raise BadEvent("An event's header and its data must be JSON objects.")
    return value


def _length(fields: dict[str, Any], name: str, most: int) -> int:
    value = fields.get(name) or 0
    if not isinstance(value, int) or not 0 <= value <= most:
        raise BadEvent(f"`{name}` must be a whole number from 0 to {most:,}.")
    return value
