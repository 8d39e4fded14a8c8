"""Checks a JSON object and finds its top-level fields. Standard library only, so that it starts quickly.

A parser holds the GIL to its end, so for a large body this runs as a process:
`python -m router.proxy.json_outline FIELD...` reads standard input, and prints the outline and those fields' values.
"""

import json
import os
import re
import sys
from typing import Any

DEEPEST = 128
MOST_FIELDS = 1000
_LONGEST_VALUE = 2000
_BETWEEN = re.compile(r"[ \t\r\n]*[{,:]?[ \t\r\n]*")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")


def parse(raw: bytes) -> dict[str, Any]:
    """Raises ValueError, with a message for the client."""
    try:
        document: dict[str, Any] = json.loads(raw.decode())
    except RecursionError as error:
        raise ValueError(f"it is nested more than {DEEPEST} levels deep") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8") from error
    check_shape(raw, document)
    return document


def check_shape(raw: bytes, document: dict[str, Any]) -> None:
    if len(document) > MOST_FIELDS:
        raise ValueError(f"it has more than {MOST_FIELDS} top-level fields")
    if len(raw) <= 2 * DEEPEST or raw.count(b"[") + raw.count(b"{") <= DEEPEST:
        return
    # Reduce it to the brackets outside strings. Each round then strips one level, at C speed.
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_SQUARE, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(DEEPEST):
        brackets = brackets.replace(b"[]", b"")
    if brackets:
        raise ValueError(f"it is nested more than {DEEPEST} levels deep")


def outline(raw: bytes) -> list[tuple[str, int, int, bool]]:
    """Each field of a valid object: its name, where its value starts and ends, and whether that is null."""
    text = raw.decode("latin-1")  # one character a byte, so that positions are offsets
    decoder = json.JSONDecoder()
    fields: list[tuple[str, int, int, bool]] = []
    position = _skip(text, 0)
    while text[position] != "}":
        if len(fields) == MOST_FIELDS:
            raise ValueError(f"it has more than {MOST_FIELDS} top-level fields")
        _, name_end = decoder.raw_decode(text, position)
        start = _skip(text, name_end)
        value, end = decoder.raw_decode(text, start)
        fields.append((json.loads(raw[position:name_end].decode()), start, end, value is None))
        position = _skip(text, end)
    return fields


def _skip(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    assert match
    return match.end()


def _main(*wanted: str) -> None:
    os.nice(10)
    raw = sys.stdin.buffer.read()
    try:
        document = parse(raw)
        values = {name: document[name] for name in wanted if name in document}
        del document
        if len(json.dumps(values)) > _LONGEST_VALUE:
            raise ValueError(f"its {' or '.join(wanted)} is too long")
        fields = [(name[:_LONGEST_VALUE], *rest) for name, *rest in outline(raw)]
        print(json.dumps({"values": values, "outline": fields}))
    except ValueError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
