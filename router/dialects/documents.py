"""Reading a client's JSON with errors that name the place, and writing JSON."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import orjson

from router.errors import ApiError

Json = dict[str, Any]
T = TypeVar("T")

LARGEST_COUNT = 2**31 - 1
_TYPE_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Number(float):
    """A number that is written as it was read. A float would turn 3.10 into 3.1, and round one of 30 digits."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def load(text: bytes | str) -> Any:
    """Raises ValueError."""
    try:
        return json.loads(text, parse_float=Number, parse_int=_integer, parse_constant=_no_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dump(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_digits)
    except TypeError:
        return orjson.dumps(_writable(value), default=_digits)


def _integer(text: str) -> int | Number:
    return int(text) if len(text) <= 20 and text != "-0" else Number(text)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON number")


def _digits(number: Number) -> orjson.Fragment:
    return orjson.Fragment(number.text)


def _writable(value: Any) -> Any:
    """orjson refuses integers over 64 bits, and the half of an emoji that JavaScript leaves when it cuts a string."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case dict():
            return {_writable(str(name)): _writable(each) for name, each in value.items()}
        case list() | tuple():
            return [_writable(each) for each in value]
    return Number(str(value)) if type(value) is int else value


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dump(value).decode()


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class JsonObject:
    """An object in a request, in which null means absent. A value of the wrong type raises a 400."""

    def __init__(self, fields: Any, place: str = "") -> None:
        if not isinstance(fields, dict):
            raise ApiError(400, "invalid_request", f"`{place}` must be an object.")
        self.fields: Json = fields
        self._prefix = f"{place}." if place else ""

    def invalid(self, name: str, problem: str) -> ApiError:
        return ApiError(400, "invalid_request", f"`{self._prefix}{name}` {problem}.")

    def unsupported(self, name: str, advice: str) -> ApiError:
        value = self.fields.get(name)
        shown = f" = {value[:40]!r}" if isinstance(value, str) else ""
        return ApiError(400, "unsupported", f"`{self._prefix}{name}`{shown} is not supported. {advice}")

    def refuse(self, advice_by_name: Mapping[str, str]) -> None:
        """For fields that would change the answer, and that nothing here acts on."""
        for name, advice in advice_by_name.items():
            if self.fields.get(name):
                raise self.unsupported(name, advice)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.fields.get(name)
        if value is not None and not isinstance(value, kind):
            raise self.invalid(name, f"must be {_TYPE_NAMES[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.invalid(name, "is missing")
        return value

    def word(self, name: str, words: Collection[str], default: str | None = None) -> str:
        value = self.get(name, str) or default
        if value is None or value not in words:
            raise self.invalid(name, f"must be one of {', '.join(words)}")
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        value: float | None = self.fields.get(name)
        if value is not None and not (type(value) in (int, float, Number) and least <= value <= most):
            raise self.invalid(name, f"must be a number from {least} to {most}")
        return value

    def integer(self, name: str, least: int, most: int = LARGEST_COUNT) -> int | None:
        value = self.number(name, least, most)
        if value is not None and value != math.floor(value):
            raise self.invalid(name, "must be a whole number")
        return None if value is None else int(value)

    def strings(self, name: str) -> list[str] | None:
        """One string counts as a list of one."""
        value = self.fields.get(name)
        values = [value] if isinstance(value, str) else self.get(name, list)
        if values and not all(isinstance(each, str) for each in values):
            raise self.invalid(name, "must be a list of strings")
        return values

    def child(self, name: str) -> "JsonObject":
        """An absent one is empty."""
        return JsonObject(self.get(name, dict) or {}, self._prefix + name)

    def typed(self, name: str) -> "JsonObject":
        """An object, for which a string is short for one of that `type`."""
        value = self.fields.get(name)
        return JsonObject({"type": value}, self._prefix + name) if isinstance(value, str) else self.child(name)

    def children(self, name: str) -> list["JsonObject"]:
        items = enumerate(self.get(name, list) or ())
        return [JsonObject(item, f"{self._prefix}{name}[{index}]") for index, item in items]

    def parts(self, name: str) -> list["JsonObject"]:
        """Content, for which a string is short for one part of text."""
        value = self.fields.get(name)
        items = enumerate([value] if isinstance(value, str) else self.get(name, list) or ())
        return [
            _text(item) if isinstance(item, str) else JsonObject(item, f"{self._prefix}{name}[{index}]")
            for index, item in items
        ]

    def result(self, name: str) -> list["JsonObject"]:
        """A tool's result. One that is neither text nor a list of parts is the tool's own JSON."""
        value = self.fields.get(name)
        is_parts = isinstance(value, list) and all(isinstance(item, dict) and "type" in item for item in value)
        return self.parts(name) if is_parts or isinstance(value, str | None) else [_text(as_text(value))]


def _text(text: str) -> JsonObject:
    return JsonObject({"type": "text", "text": text})
