"""A request's fields, read the same way from JSON, a form or a query."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from workers.errors import ApiError
from workers.payloads import parse_object

MAX_TEXT_CHARACTERS = 100_000

_FLAGS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


class Fields:
    """A field that is null or empty counts as absent, and every getter then gives None."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    @classmethod
    def from_json(cls, data: bytes | str) -> "Fields":
        return cls(parse_object(data))

    def __contains__(self, name: str) -> bool:
        """Whether the field was sent at all, even as null."""
        return name in self._values

    def get(self, name: str) -> Any:
        value = self._values.get(name)
        return None if value == "" else value

    def text(self, name: str, max_characters: int = MAX_TEXT_CHARACTERS) -> str | None:
        value = self.get(name)
        if value is None or (isinstance(value, str) and len(value) <= max_characters):
            return value
        raise ApiError(f"`{name}` must be a string of at most {max_characters:,} characters.")

    def texts(self, name: str) -> list[str]:
        """A list, which a form sends as repeated `name[]` parts. One string with commas is a list too."""
        value = self.get(f"{name}[]") or self.get(name) or []
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise ApiError(f"`{name}` must be a list of strings.")
        return [item.strip() for item in items if item.strip()]

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        value = self.text(name)
        if value is None or value in choices:
            return value
        raise ApiError(f"`{name}` can't be {value[:100]!r}. Use one of: {', '.join(choices)}.")

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not least <= number <= most:
            raise ApiError(f"`{name}` must be a number from {least} to {most}.")
        return number

    def integer(self, name: str, least: int, most: int) -> int | None:
        number = self.number(name, least, most)
        if number is not None and not number.is_integer():
            raise ApiError(f"`{name}` must be a whole number from {least} to {most}.")
        return None if number is None else int(number)

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value is None:
            return None
        if str(value).lower() not in _FLAGS:
            raise ApiError(f"`{name}` must be true or false.")
        return _FLAGS[str(value).lower()]

    def nested(self, name: str) -> "Fields":
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise ApiError(f"`{name}` must be an object.")
        return Fields(value or {})


def present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
