"""Values as a model wrote them: read from JSON or Python, and written as JSON with nothing rounded or left out."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser, T

MAX_DEPTH = 100


@dataclass(frozen=True)
class Number:
    """It is kept as JSON text, since a float would turn 3.10 into 3.1 and cut a long number short."""

    text: str


@dataclass(frozen=True)
class Bare:
    """Text that stood between tags, whose type only a schema can tell."""

    text: str
    python: bool = False  # the format writes True, False and None


# An object is its pairs, so that a key which is written twice loses neither value.
Pairs: TypeAlias = tuple[tuple[str, "Value"], ...]
Value: TypeAlias = str | bool | Number | Bare | list["Value"] | Pairs | None

JSON_WORDS = {"true": True, "false": False, "null": None}
WORDS = JSON_WORDS | {"True": True, "False": False, "None": None}

_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?([eE][+-]?[0-9]+)?")
_UNQUOTED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_PYTHON_ESCAPES = _ESCAPES | {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_JSON_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_PYTHON_ESCAPE = re.compile(
    r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-7]{1,3}|.)", re.DOTALL
)


def scalar(word: str) -> Number | bool | None:
    """A number, a truth value or null. Only what JSON forbids in a number is changed, as in `+.5`."""
    if word in WORDS:
        return WORDS[word]
    if not (match := _NUMBER.fullmatch(word)):
        raise Mismatch
    sign, whole, fraction, exponent = match.groups("")
    return Number(f"{sign}{whole.lstrip('0') or '0'}{'.' * bool(fraction)}{fraction}{exponent}")


def literal(cursor: Cursor, python: bool = False, depth: int = 0) -> Parser[Value]:
    """A value in JSON or in Python. Between double quotes, `python` says whose escapes apply."""
    if depth > MAX_DEPTH:
        raise Mismatch
    if (yield from cursor.accept("{")):
        return tuple((yield from listed(cursor, lambda: _pair(cursor, python, depth), "}")))
    if bracket := (yield from cursor.take("[", "(")):
        closer = "]" if bracket == "[" else ")"
        return (yield from listed(cursor, lambda: literal(cursor, python, depth + 1), closer))
    if (text := (yield from string(cursor, python))) is not None:
        return text
    word = yield from cursor.run(_WORD)
    return scalar(word.replace("_", "") if python else word)


def listed(cursor: Cursor, item: Callable[[], Parser[T]], closer: str) -> Parser[list[T]]:
    """Items with commas between them, up to and with the closer."""
    items = []
    while not (yield from cursor.accept(closer)):
        items.append((yield from item()))
        if (yield from cursor.expect(",", closer)) == closer:
            break
    return items


def string(cursor: Cursor, python: bool, then: Callable[[], Parser[object]] | None = None) -> Parser[str | None]:
    """A quoted string, if one stands here. With `then`, a quote is text unless `then` can read on from it."""
    is_raw = python and (yield from cursor.accept('r"', "r'"))
    quotes = ('"""', "'''", '"', "'") if python else ('"', "'")
    if not (quote := is_raw[1] if is_raw else (yield from cursor.accept(*quotes))):
        return None
    parts = []
    while True:
        parts.append((yield from cursor.run(_UNQUOTED[quote[0]])))
        found = yield from cursor.take(quote, quote[0], "\\\\", "\\" + quote[0], "\\")
        if found is None:
            raise Mismatch
        if found == quote and (then is None or (yield from cursor.peek(then()))):
            return "".join(parts) if is_raw else _unescaped("".join(parts), python or quote == "'")
        parts.append(found)


def whole_literal(text: str) -> Value:
    cursor = Cursor()
    cursor.add(text, last=True)
    try:
        next(literal(cursor, python=True))
    except StopIteration as end:
        value: Value = end.value
        if not cursor.split()[1].strip():
            return value
    raise Mismatch


def as_json(value: Value) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, tuple):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(each)}" for key, each in value) + "}"
    # Half of a surrogate pair can be written only as an escape.
    text = json.dumps(value.text if isinstance(value, Bare) else value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _pair(cursor: Cursor, python: bool, depth: int) -> Parser[tuple[str, Value]]:
    if (key := (yield from string(cursor, python))) is None:
        raise Mismatch
    yield from cursor.expect(":")
    return key, (yield from literal(cursor, python, depth + 1))


def _unescaped(text: str, python: bool) -> str:
    """An escape that means nothing keeps its backslash, as the model meant when it wrote `\\d` in a pattern."""

    def meaning(match: re.Match[str]) -> str:
        code = match[1]
        if python and code[0] in "01234567":
            return chr(int(code, 8))
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return (_PYTHON_ESCAPES if python else _ESCAPES).get(code, match[0])

    text = (_PYTHON_ESCAPE if python else _JSON_ESCAPE).sub(meaning, text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins surrogate pairs
