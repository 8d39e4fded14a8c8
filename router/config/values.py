"""The types of value that keys take, each read from text."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from router import memory
from router.errors import did_you_mean
from router.units import parse_duration, parse_size

_ON = ("on", "yes", "true", "1")
_OFF = ("off", "never", "none", "no", "false")
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number", "boolean"]})


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("expected one value here, not a list or a mapping")
    return str(value).strip()


def _size(value: Any) -> int:
    return parse_size(_text(value), memory.meter().system().total_bytes)


def _duration(value: Any) -> float:
    return parse_duration(_text(value))


def _timeout(value: Any) -> float:
    return _duration(value) or math.inf


def _reader(read: Callable[[Any], float], *, off: bool = False, auto: bool = False) -> PlainValidator:
    """`off` is infinity, so that a comparison with it needs no special case. `auto` is None."""

    def validate(value: Any) -> float | None:
        word = _text(value).lower()
        if off and word in _OFF:
            return math.inf
        return None if auto and word == "auto" else read(value)

    return PlainValidator(validate)


def one_of(*choices: str) -> Any:
    def validate(value: Any) -> str:
        word = _text(value).lower()
        if word not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(word, choices)}")
        return word

    return PlainValidator(validate, json_schema_input_type=Annotated[str, WithJsonSchema({"enum": list(choices)})])


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _port(value: Any) -> int | None:
    word = _text(value).lower()
    if word in _OFF:
        return None
    if not (word.isascii() and word.isdigit() and len(word) <= 5 and int(word) <= 65535):
        raise ValueError("expected a port up to 65535, or off")
    return int(word)


def _switch_or_words(value: Any) -> bool | tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else [str(value) if isinstance(value, bool) else value]
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError("expected true, false or a list of folders")
    if len(words) == 1 and (word := words[0].strip().lower()) in (*_ON, *_OFF, "0"):
        return word in _ON
    return tuple(words)


Size = Annotated[int, _reader(_size), _TEXT_OR_NUMBER]
SizeOrOff = Annotated[float, _reader(_size, off=True), _TEXT_OR_NUMBER]
SizeOrAuto = Annotated[int | None, _reader(_size, auto=True), _TEXT_OR_NUMBER]
PortOrOff = Annotated[int | None, PlainValidator(_port), _TEXT_OR_NUMBER]
SwitchOrWords = Annotated[
    bool | tuple[str, ...] | None,
    PlainValidator(_switch_or_words),
    WithJsonSchema({"type": ["boolean", "array", "string"], "items": {"type": "string"}}),
]
Budget = Annotated[float | None, _reader(_size, off=True, auto=True), _TEXT_OR_NUMBER]
Duration = Annotated[float, _reader(_duration), _TEXT_OR_NUMBER]
DurationOrAuto = Annotated[float | None, _reader(_duration, auto=True), _TEXT_OR_NUMBER]
Timeout = Annotated[float, _reader(_timeout, off=True), _TEXT_OR_NUMBER]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number", "boolean"]}}),
]
