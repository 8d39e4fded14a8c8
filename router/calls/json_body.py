"""A JSON body of any size, in memory that doesn't grow with it, and without holding up other requests.

A parser holds the GIL to its end, and builds values of up to 25 times the text's size. So a large object is scanned in
pieces, cut at a comma or inside a long string. Each piece is made a whole object again, by opening the brackets that
were open at its start and closing those open at its end, and is then parsed like any small one:

    {"a": [1, 2, 3], "b": 4}   is read as   {"a": [1, 2]}   and   {"":[0, 3], "b": 4}

That one scan checks the body, and finds where its fields and its long runs of base64 stand. All else is splicing. An
edit is spliced in on the way to the worker. For a translation, which needs the whole document but looks into no image,
a short marker is spliced in for each run, and the runs are put back into the result.
"""

import asyncio
import json
import re
import secrets
import string
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

import orjson

from router.calls.body import BLOCK_BYTES, Body, Splice
from router.calls.fields import LONGEST_VALUE_BYTES, READ_FIELDS, Fields, Span
from router.dialects import documents
from router.errors import ApiError
from router.units import format_size

Result = TypeVar("Result")

# Parsing or translating this much holds up other requests for a few milliseconds at worst.
PIECE_BYTES = 64 * 1024
DEEPEST = 128
MOST_FIELDS = 1000
LONGEST_UNBROKEN_BYTES = 2**20  # of a number, or a run of blanks
# These two bound what a whole parse takes outside the budget. Each is more than a million tokens of prose or code have.
LARGEST_TEXT_BYTES = 8 * 10**6
MOST_SEPARATORS = 250_000

_MESSAGE_LISTS = ("messages", "input")
_SYSTEM_ROLES = ("system", "developer")
_BASE64 = f"{string.ascii_letters}{string.digits}+/=".encode()
_SHORTEST_RUN_BYTES = 4096
_KEPT_BYTES = 192  # before a run, since a string's start may be a data URL's head, and tells an image's format
_INDEX_DIGITS = 8
_BLANK = (None, "")
_LONG_STRING_BYTES = 32 * 1024  # a string of this length may be cut, which no key may be
_BETWEEN = re.compile(r"[ \t\r\n]*[{,:]?[ \t\r\n]*")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_CLOSERS = bytes.maketrans(b"[{", b"]}")
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_TOO_MANY = f"it has more than {MOST_FIELDS} top-level fields"
_DECODER = json.JSONDecoder()
# Whole parses run one at a time, in two lines, so that an ordinary conversation never waits behind one full of images.
_ordinary_line, _large_line = asyncio.Lock(), asyncio.Lock()


class JsonBody(Fields):
    """`members` is all of a small object, which is scanned only if need be. Of a large one it is READ_FIELDS."""

    def __init__(self, body: Body, members: Mapping[str, Any], scan: "Scan | None" = None) -> None:
        self.values = {name: members[name] for name in READ_FIELDS if name in members and members[name] not in _BLANK}
        self.body, self._scan = body, scan
        # Only the names are kept, since a parsed body may be many times its size, and may wait long.
        self._given = set(members) if scan is None and None not in members.values() else None

    @property
    def scan(self) -> "Scan":
        if self._scan is None:
            try:
                self._scan = Scan().finish(self.body.read(0, self.body.size))
            except ValueError as error:
                raise _invalid(error) from error
        return self._scan

    def has(self, name: str) -> bool:
        return super().has(name) if self._given is None else name in self._given

    def spans(self) -> list[Span]:
        return self.scan.spans

    def span(self, name: str) -> Span | None:
        """Of a field that isn't null. If it is repeated, the last counts."""
        last = next((span for span in reversed(self.spans()) if span.name == name), None)
        return None if last is None or last.blank else last

    async def text(self, name: str, most_bytes: int) -> bytes | None:
        """The start of a field's value, as it was sent."""
        span = self.span(name)
        return await self.body.fetch(span.start, min(span.end, span.start + most_bytes)) if span else None

    def encode(self, value: Any) -> bytes:
        return json.dumps(value).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        members = self.encode(added)[1:-1]
        if spans:
            return Splice(spans[-1].end, spans[-1].end, b", " + members)
        return Splice(0, self.body.size, b"{" + members + b"}")


async def read_json(body: Body) -> JsonBody:
    try:
        if body.size <= PIECE_BYTES:
            return JsonBody(body, _parse(await body.fetch(0, body.size)))
        scan = Scan()
        async for block in body.blocks(0, body.size):
            for start in range(0, len(block), PIECE_BYTES):
                scan.feed(block[start : start + PIECE_BYTES])
                await asyncio.sleep(0)
        scan.finish()
    except ValueError as error:
        raise _invalid(error) from error
    wanted = {span.name: span for span in scan.spans if span.name in READ_FIELDS}
    return JsonBody(body, {name: await _value(body, span) for name, span in wanted.items()}, scan)


async def _value(body: Body, span: Span) -> Any:
    """No usable value is longer than the limit, so the start of one that is will do for the error."""
    raw = await body.fetch(span.start, min(span.end, span.start + LONGEST_VALUE_BYTES))
    return json.loads(raw) if len(raw) == span.end - span.start else raw.decode(errors="replace")


class SlimJson:
    """A body to be parsed whole. If it is large, its runs of base64 stay on disk, and markers stand for them."""

    def __init__(self, source: JsonBody) -> None:
        self._source = source.body
        self._marker = secrets.token_hex(16).encode()
        self._runs = source.scan.base64_runs if source.body.size > BLOCK_BYTES else []

    async def apply(self, translate: Callable[[dict[str, Any]], Result]) -> Result:
        marks = [Splice(*run, b"%s%0*d" % (self._marker, _INDEX_DIGITS, index)) for index, run in enumerate(self._runs)]
        if self._source.spliced_size(marks) > LARGEST_TEXT_BYTES:
            raise _too_large(f"{format_size(LARGEST_TEXT_BYTES)} besides its images")

        def run() -> Result:
            try:
                document = documents.load(self._source.spliced(marks))
            except ValueError as error:
                raise _invalid(error) from error
            return translate(document)

        return run() if self._source.size <= PIECE_BYTES else await asyncio.to_thread(run)

    def is_marked(self, text: bytes) -> bool:
        return self._marker in text

    async def write(self, text: bytes, into: Body) -> None:
        """Add translated text to a body, with the runs back in place."""
        first, *marked = text.split(self._marker)
        await into.fill(first)
        for stretch in marked:
            await into.fill(await self._source.fetch(*self._runs[int(stretch[:_INDEX_DIGITS])]))
            await into.fill(stretch[_INDEX_DIGITS:])
        await into.finish()


@asynccontextmanager
async def slimmed(source: JsonBody) -> AsyncIterator[SlimJson]:
    """Hold what the block makes only within it: a request may then wait for long, among many others."""
    size = source.body.size
    if size > PIECE_BYTES and source.scan.separators > MOST_SEPARATORS:
        raise _too_large(f"{MOST_SEPARATORS:,} commas and opening brackets outside its strings")
    async with nullcontext() if size <= PIECE_BYTES else _large_line if size > BLOCK_BYTES else _ordinary_line:
        yield SlimJson(source)


class Scan:
    """Feed it an object's blocks in order, then `finish`. Both raise ValueError, with a message for the client."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.separators = 0  # commas and opening brackets outside strings, which is about the number of values
        self.base64_runs: list[tuple[int, int]] = []
        self.has_system_message: dict[str, bool] = {}  # by the name of each list of messages that isn't empty
        self._unread = b""
        self._offset = 0  # of the unread bytes in the whole
        self._brackets = b""  # those open at the last cut
        self._in_string = False

    def feed(self, block: bytes) -> None:
        self._unread += block
        masked = b'"' * self._in_string + _mask(self._unread)
        stretches = masked.split(b'"')  # outside and inside strings, alternately
        if len(stretches) % 2 == 0 and len(stretches[-1]) >= _LONG_STRING_BYTES:
            self._cut(_end_of_characters(masked), stretches, in_string=True)
            return
        for index in reversed(range(0, len(stretches), 2)):
            before, comma, after = stretches[index].rpartition(b",")
            if comma:
                head = masked[: -len(b'"'.join([comma + after, *stretches[index + 1 :]]))].rstrip()
                if head.endswith((b"[", b"{")):
                    raise ValueError(f"a comma comes before any value, near byte {self._offset + len(head)}")
                self._cut(len(head), [*stretches[:index], before], in_string=False)
                break
        if len(self._unread) > LONGEST_UNBROKEN_BYTES:
            is_deep = len(masked.translate(None, _NOT_BRACKETS)) > 2 * DEEPEST
            raise ValueError(_TOO_DEEP if is_deep else "it has a number or a run of blanks of more than 1 MiB")

    def finish(self, last_block: bytes = b"") -> "Scan":
        self._unread += last_block
        self._note_base64((b'"' * self._in_string + _mask(self._unread)).split(b'"'), len(self._unread))
        self._read(len(self._unread), b"")
        return self

    def _cut(self, masked_position: int, stretches: list[bytes], in_string: bool) -> None:
        position = masked_position - self._in_string
        if position == 0:
            return
        outside_strings = b"".join(stretches[::2])
        self.separators += len(outside_strings) - len(outside_strings.translate(None, b",[{"))
        self._note_base64(stretches, position)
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
            document = _parse(piece)
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg} near byte {error.pos + shift}") from error
        self._note_messages(document, self.spans[-1].name if opening else "")
        spans = [span._replace(start=span.start + shift, end=span.end + shift) for span in outline(piece)]
        if opening:  # its first field is the rest of the one that the last piece ended in
            self.spans[-1] = self.spans[-1]._replace(end=spans.pop(0).end)
        self.spans += spans
        if len(self.spans) > MOST_FIELDS:
            raise ValueError(_TOO_MANY)
        self._unread, self._offset = self._unread[length:], self._offset + length

    def _note_messages(self, piece: dict[str, Any], continued_field: str) -> None:
        for key, value in piece.items():
            if (name := key or continued_field) in _MESSAGE_LISTS and value and isinstance(value, list):
                found = any(isinstance(each, dict) and each.get("role") in _SYSTEM_ROLES for each in value)
                self.has_system_message[name] = found or self.has_system_message.get(name, False)

    def _note_base64(self, stretches: list[bytes], length: int) -> None:
        """Of the next `length` bytes, which come as stretches outside and inside strings."""
        if max(map(len, stretches[1::2]), default=0) < _SHORTEST_RUN_BYTES:
            return
        position = -int(self._in_string)
        for index, stretch in enumerate(stretches):
            if index % 2 and len(stretch) >= _SHORTEST_RUN_BYTES and _ends_in_base64(stretch):
                start = position + _KEPT_BYTES + stretch.startswith(b"\\", _KEPT_BYTES - 1)
                self.base64_runs.append((self._offset + start, self._offset + min(length, position + len(stretch))))
            position += len(stretch) + 1


def _parse(raw: bytes) -> dict[str, Any]:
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
    if len(document) > MOST_FIELDS:
        raise ValueError(_TOO_MANY)
    if len(raw) > 2 * DEEPEST and raw.count(b"[") + raw.count(b"{") > DEEPEST:
        # Each round strips one level, at C speed.
        brackets = b"".join(_mask(raw).split(b'"')[::2]).translate(_AS_SQUARE, _NOT_BRACKETS)
        for _ in range(DEEPEST):
            brackets = brackets.replace(b"[]", b"")
        if brackets:
            raise ValueError(_TOO_DEEP)
    return document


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


def _ends_in_base64(text: bytes) -> bool:
    """From far enough back that no escape reaches into the run. Some JSON writers escape every slash."""
    rest = text[_KEPT_BYTES - 64 :]
    return b" " not in rest and not rest.replace(b"\\/", b"").translate(None, _BASE64)


def encode_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # half a surrogate pair, or an integer of more than 64 bits
        return json.dumps(value).encode()


def not_an_object() -> ApiError:
    return _invalid("it must be an object in UTF-8, starting with `{`")


def _invalid(cause: ValueError | str) -> ApiError:
    return ApiError(400, "invalid_json", f"The body is not usable JSON: {cause}.")


def _too_large(limit: str) -> ApiError:
    return ApiError(413, "too_large", f"A body that is translated to chat completions may have {limit} at most.")
