"""The fields of a multipart or URL-encoded form."""

import re
from collections.abc import Mapping
from email.message import Message
from typing import Any
from urllib.parse import quote_plus, unquote_plus, urlencode

from router.calls.body import BLOCK_BYTES, Body, Splice
from router.calls.fields import LONGEST_VALUE_BYTES, READ_FIELDS, Fields, Span, form_pairs, form_text
from router.errors import ApiError

MOST_PARTS = 1000
LONGEST_HEAD_BYTES = 16 * 1024
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]*(?:\r\n[ \t][^\r]*)*)", re.IGNORECASE)
_PARAMETER = re.compile(rb';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))')


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The form can't be read: {cause}.")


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
        if name in READ_FIELDS and end > start:
            self.values[name] = self._body.read(start, min(end, start + LONGEST_VALUE_BYTES)).decode(errors="replace")
        return following

    def spans(self) -> list[Span]:
        return self._spans

    def splices(self, overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Splice]:
        splices = super().splices(overrides, defaults)
        return [Splice(start, end, data + b"\r\n" if start in self._bodiless else data) for start, end, data in splices]

    def encode(self, value: Any) -> bytes:
        return form_text(value).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        template = b'%s\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        parts = (template % (self._dashed, name.encode(), text.encode()) for name, text in form_pairs(added))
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
            if name in READ_FIELDS and match[2]:
                self.values[name] = unquote_plus(match[2].decode(errors="replace"))

    def spans(self) -> list[Span]:
        return self._spans

    def encode(self, value: Any) -> bytes:
        return quote_plus(form_text(value)).encode()

    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice:
        return Splice(
            self._size, self._size, (b"&" if self._size else b"") + urlencode(list(form_pairs(added))).encode()
        )
