"""Checks a JSON object and finds its top-level fields, a block at a time, in memory that doesn't grow with its size.

A parser holds the GIL to its end, and builds values of up to 25 times the text's size. So a large object is cut into
pieces, at a comma or inside a long string. Each piece is made a whole object again, by opening the brackets that were
open at its start and closing those open at its end, and is then parsed like any small one:

    {"a": [1, 2, 3], "b": 4}   is read as   {"a": [1, 2]}   and   {"":[0, 3], "b": 4}
"""

import json
import re
from typing import Any

import orjson

from router.calls.fields import Span

DEEPEST = 128
MOST_FIELDS = 1000
LONGEST_UNBROKEN_BYTES = 2**20  # of a number, or a run of blanks
_LONG_STRING_BYTES = 32 * 1024  # a string of this length may be cut, which no key may be
_BETWEEN = re.compile(r"[ \t\r\n]*[{,:]?[ \t\r\n]*")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_CLOSERS = bytes.maketrans(b"[{", b"]}")
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_TOO_MANY = f"it has more than {MOST_FIELDS} top-level fields"
_DECODER = json.JSONDecoder()


def parse(raw: bytes) -> dict[str, Any]:
    """Raises ValueError, with a message for the client."""
    try:
        document: dict[str, Any] = orjson.loads(raw)
    except orjson.JSONDecodeError:
        # It also refuses half a surrogate pair, which JavaScript clients send when they cut a string short.
        try:
            document = json.loads(raw.decode())
        except RecursionError as error:
            raise ValueError(_TOO_DEEP) from error
        except UnicodeDecodeError as error:
            raise json.JSONDecodeError("It is not UTF-8", "", error.start) from error
    return document


def check_shape(raw: bytes, document: dict[str, Any]) -> None:
    if len(document) > MOST_FIELDS:
        raise ValueError(_TOO_MANY)
    if len(raw) <= 2 * DEEPEST or raw.count(b"[") + raw.count(b"{") <= DEEPEST:
        return
    # Each round strips one level, at C speed.
    brackets = b"".join(_mask(raw).split(b'"')[::2]).translate(_AS_SQUARE, _NOT_BRACKETS)
    for _ in range(DEEPEST):
        brackets = brackets.replace(b"[]", b"")
    if brackets:
        raise ValueError(_TOO_DEEP)


def outline(raw: bytes) -> list[Span]:
    """The fields of a valid object."""
    text = raw.decode("latin-1")  # one character a byte, so that positions are offsets
    spans: list[Span] = []
    position = _skip(text, 0)
    while text[position] != "}":
        if len(spans) > MOST_FIELDS:
            raise ValueError(_TOO_MANY)
        _, name_end = _DECODER.raw_decode(text, position)
        start = _skip(text, name_end)
        value, end = _DECODER.raw_decode(text, start)
        spans.append(Span(json.loads(raw[position:name_end].decode()), start, end, value is None))
        position = _skip(text, end)
    return spans


class Outliner:
    """Feed it an object's blocks in order, then `finish`. Both raise ValueError, with a message for the client."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._unread = b""
        self._offset = 0  # of the unread bytes in the whole
        self._brackets = b""  # those open at the last cut
        self._in_string = False

    def feed(self, block: bytes) -> None:
        self._unread += block
        masked = b'"' * self._in_string + _mask(self._unread)
        stretches = masked.split(b'"')  # outside and inside strings, alternately
        if len(stretches) % 2 == 0 and len(stretches[-1]) >= _LONG_STRING_BYTES:
            self._cut(_end_of_characters(masked), b"".join(stretches[::2]), in_string=True)
            return
        for index in reversed(range(0, len(stretches), 2)):
            before, comma, after = stretches[index].rpartition(b",")
            if comma:
                head = masked[: -len(b'"'.join([comma + after, *stretches[index + 1 :]]))].rstrip()
                if head.endswith((b"[", b"{")):
                    raise ValueError(f"a comma comes before any value, near byte {self._offset + len(head)}")
                self._cut(len(head), b"".join([*stretches[:index:2], before]), in_string=False)
                break
        if len(self._unread) > LONGEST_UNBROKEN_BYTES:
            is_deep = len(masked.translate(None, _NOT_BRACKETS)) > 2 * DEEPEST
            raise ValueError(_TOO_DEEP if is_deep else "it has a number or a run of blanks of more than 1 MiB")

    def finish(self) -> None:
        self._read(len(self._unread), b"")

    def _cut(self, masked_position: int, outside_strings: bytes, in_string: bool) -> None:
        position = masked_position - self._in_string
        if position == 0:
            return
        brackets = self._brackets + outside_strings.translate(None, _NOT_BRACKETS)
        for _ in range(DEEPEST):
            brackets = brackets.replace(b"[]", b"").replace(b"{}", b"")
        if not brackets:
            raise ValueError(f"more follows the object's end, before byte {self._offset + position}")
        self._read(position, b'"' * in_string + brackets[::-1].translate(_CLOSERS))
        self._brackets, self._in_string = brackets, in_string

    def _read(self, length: int, closing: bytes) -> None:
        opening = self._brackets.replace(b"{", b'{"":') + (b'"' if self._in_string else b"0") if self._offset else b""
        piece, shift = opening + self._unread[:length] + closing, self._offset - len(opening)
        try:
            check_shape(piece, parse(piece))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg} near byte {error.pos + shift}") from error
        spans = [span._replace(start=span.start + shift, end=span.end + shift) for span in outline(piece)]
        if opening:  # its first field is the rest of the one that the last piece ended in
            self.spans[-1] = self.spans[-1]._replace(end=spans.pop(0).end)
        self.spans += spans
        if len(self.spans) > MOST_FIELDS:
            raise ValueError(_TOO_MANY)
        self._unread, self._offset = self._unread[length:], self._offset + length


def _mask(raw: bytes) -> bytes:
    """The same length, in which every quote opens or closes a string and every backslash begins an escape."""
    return raw.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")


def _end_of_characters(masked: bytes) -> int:
    """A place near the end that is inside neither an escape nor a character of several bytes."""
    if (escape := masked.rfind(b"\\", -len(rb"\u0000"))) >= 0:
        return escape
    last_few = range(len(masked) - 1, len(masked) - 5, -1)
    return next((index for index in last_few if masked[index] & 0xC0 != 0x80), len(masked))


def _skip(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    assert match
    return match.end()
