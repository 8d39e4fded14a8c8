"""The named fields of a body or a query. Changes are spliced in, so every other byte reaches the worker as it was sent.

The forms are here, and JSON is in `json_body`.
"""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from email.message import Message
from typing import Any, NamedTuple
from urllib.parse import quote_plus, unquote_plus, urlencode

from router.calls.body import BLOCK_BYTES, Body, Splice
from router.errors import ApiError

# The only fields whose values the router looks at.
READ_FIELDS = ("model", "name", "keep_alive", "service_tier", "stream", "stream_format")
_READ_IN_FORMS = (*READ_FIELDS, "response_format")
LONGEST_VALUE_BYTES = 4096
MOST_PARTS = 1000
LONGEST_HEAD_BYTES = 16 * 1024
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]*(?:\r\n[ \t][^\r]*)*)", re.IGNORECASE)
_PARAMETER = re.compile(rb';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))')


class Span(NamedTuple):
    """Where a field's value stands."""

    name: str
    start: int
    end: int
    blank: bool  # null, or empty in a form, which both mean absent


class Fields(ABC):
    values: dict[str, Any]  # of those READ_FIELDS that are neither null nor empty

    @abstractmethod
    def spans(self) -> list[Span]: ...

    @abstractmethod
    def encode(self, value: Any) -> bytes: ...

    @abstractmethod
    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice: ...

    def has(self, name: str) -> bool:
        return any(span.name == name and not span.blank for span in self.spans())

    def splices(self, overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Splice]:
        spans = self.spans()
        given = {span.name.removesuffix("[]") for span in spans if not span.blank}
        # Null is how an alias takes away one of its model's defaults.
        changes = {
            name: value
            for name, value in defaults.items()
            if value is not None and name.removesuffix("[]") not in given
        }
        changes |= overrides
        splices = [
            Splice(span.start, span.end, self.encode(changes[span.name])) for span in spans if span.name in changes
        ]
        present = {span.name for span in spans}
        if added := {name: value for name, value in changes.items() if name not in present}:
            splices.append(self.insertion(added, spans))
        return splices


class MultipartFields(Fields):
    """Reading blocks if the body is on disk. Only the parts' boundaries are looked for, so it takes no memory."""

    def __init__(self, body: Body, content_type: str) -> None:
        header = Message()
        header["Content-Type"] = content_type
        if not (boundary := header.get_boundary()) or not boundary.isascii():
            raise _invalid("its Content-Type has no boundary")
        self._body = body
        self._dashed = b"--" + boundary.encode()
        self._spans: list[Span] = []
        self._bodiless: set[int] = set()  # where a part's headers and the next boundary share one line break
        self.values = {}
        opens_at_once = body.read(0, len(self._dashed)) == self._dashed and self._is_delimiter(0)
        self._first = position = 0 if opens_at_once else self._next_delimiter(0)
        while body.read(after := position + len(self._dashed), after + 2) != b"--":
            position = self._read_part(after)

    def _is_delimiter(self, position: int) -> bool:
        after = position + len(self._dashed)
        return re.match(rb"--|[ \t]*\r\n", self._body.read(after, after + 64)) is not None

    def _next_delimiter(self, position: int) -> int:
        for _ in range(MOST_PARTS):  # a part may hold the boundary with more text after it
            if (position := self._body.find(b"\r\n" + self._dashed, position)) < 0:
                break
            position += 2
            if self._is_delimiter(position):
                return position
        raise _invalid("it ends before its closing boundary")

    def _read_part(self, position: int) -> int:
        if len(self._spans) == MOST_PARTS:
            raise _invalid(f"it has more than {MOST_PARTS} parts")
        head, found, _ = self._body.read(position, position + LONGEST_HEAD_BYTES).partition(b"\r\n\r\n")
        if not found:
            raise _invalid(f"a part's headers don't end within {LONGEST_HEAD_BYTES} bytes")
        start = position + len(head) + len(found)
        following = self._next_delimiter(start - 2)
        end = max(start, following - 2)
        disposition = _DISPOSITION.search(head)
        parameters = {key.lower(): a or b for key, a, b in _PARAMETER.findall(disposition[1] if disposition else b"")}
        name = parameters.get(b"name", b"").decode(errors="replace")
        self._spans.append(Span(name, start, end, start == end))
        if following == start:
            self._bodiless.add(start)
        if name in _READ_IN_FORMS and end > start:
            self.values[name] = self._body.read(start, min(end, start + LONGEST_VALUE_BYTES)).decode(errors="replace")
        return following

    def spans(self) -> list[Span]:
        return self._spans

    def splices(self, overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Splice]:
        splices = super().splices(overrides, defaults)
        return [Splice(start, end, data + b"\r\n" if start in self._bodiless else data) for start, end, data in splices]

    def encode(self, value: Any) -> bytes:
        return _form_text(value).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        template = b'%s\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        parts = (template % (self._dashed, name.encode(), text.encode()) for name, text in _form_pairs(added))
        return Splice(self._first, self._first, b"".join(parts))


class UrlEncodedFields(Fields):
    """Also serves for a query string."""

    def __init__(self, raw: bytes) -> None:
        if len(raw) > BLOCK_BYTES or raw.count(b"&") >= MOST_PARTS:
            raise _invalid(f"a URL-encoded one may have 1 MiB and {MOST_PARTS} fields at most")
        self._size = len(raw)
        self._spans: list[Span] = []
        self.values = {}
        for match in re.finditer(rb"(?<![^&])([^&=]*)=([^&]*)", raw):
            name = unquote_plus(match[1].decode(errors="replace"))
            self._spans.append(Span(name, *match.span(2), not match[2]))
            if name in _READ_IN_FORMS and match[2]:
                self.values[name] = unquote_plus(match[2].decode(errors="replace"))

    def spans(self) -> list[Span]:
        return self._spans

    def encode(self, value: Any) -> bytes:
        return quote_plus(_form_text(value)).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        return Splice(
            self._size, self._size, (b"&" if self._size else b"") + urlencode(list(_form_pairs(added))).encode()
        )


async def read_form(body: Body, content_type: str) -> Fields | None:
    """None if the body is no form."""
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type.startswith("multipart/"):
        if body.file:
            return await asyncio.to_thread(MultipartFields, body, content_type)
        return MultipartFields(body, content_type)
    # curl gives that type to any upload, so a large one isn't taken for a form.
    if media_type == "application/x-www-form-urlencoded" and body.size <= BLOCK_BYTES:
        form = UrlEncodedFields(body.read(0, body.size))
        return form if form.spans() else None
    return None


def _form_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _form_pairs(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A list becomes repeated fields, named as OpenAI's clients name them."""
    for name, value in fields.items():
        if isinstance(value, list):
            yield from ((name.removesuffix("[]") + "[]", _form_text(item)) for item in value)
        else:
            yield name, _form_text(value)


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The form can't be read: {cause}.")
