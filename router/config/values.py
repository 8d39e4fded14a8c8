"""The types of value that keys take, each read from text."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from router import memory
from router.errors import did_you_mean
from router.units import parse_duration, parse_size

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


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Size = Annotated[int, _reader(_size), _TEXT_OR_NUMBER]
SizeOrOff = Annotated[float, _reader(_size, off=True), _TEXT_OR_NUMBER]
Budget = Annotated[float | None, _reader(_size, off=True, auto=True), _TEXT_OR_NUMBER]
Duration = Annotated[float, _reader(_duration), _TEXT_OR_NUMBER]
DurationOrAuto = Annotated[float | None, _reader(_duration, auto=True), _TEXT_OR_NUMBER]
Timeout = Annotated[float, _reader(_timeout, off=True), _TEXT_OR_NUMBER]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(_as_list),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number", "boolean"]}}),
]
