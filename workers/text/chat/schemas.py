"""A request's JSON schemas, as rules for llguidance. Each is tried alone, so that a refusal can name it."""

import json
from collections.abc import Callable
from typing import Any

from workers.runtime.errors import WorkerError
from workers.text.chat.request import Function

MAX_SCHEMA_BYTES = 2**20  # for all of a request's schemas together
# llguidance recurses through a schema, and one that overflowed its stack would end the process.
MAX_VALUES = 10_000
MAX_REACH = 1500

# With free whitespace, a model that would rather say something else writes blank lines until its limit.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_OPEN_ENDED = frozenset({"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"})


def checked_size_bytes(schemas: list[Any]) -> int:
    if (size_bytes := len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
        raise WorkerError(f"Send schemas of {MAX_SCHEMA_BYTES // 2**20} MiB or less in all.", "invalid_schema")
    return size_bytes


class Schemas:
    def __init__(self, why_not: Callable[[str], str]) -> None:
        self._why_not = why_not

    def of_answer(self, schema: dict[str, Any]) -> str:
        return self._checked(self._rule(schema), "`response_format`")

    def of_arguments(self, function: Function, is_forced: bool) -> str:
        """For a function that isn't strict, the keywords that llguidance lacks are ignored."""
        schema = {"type": "object", **(function.parameters or {"properties": {}})}
        required, properties = schema.get("required", []), schema.get("properties")
        if isinstance(properties, dict) and isinstance(required, list) and not schema.keys() & _OPEN_ENDED:
            # A function takes no arguments but its own.
            schema["additionalProperties"] = any(str(name) not in properties for name in required)
        rule = self._rule(schema, lenient=not function.strict)
        if function.strict or is_forced:
            return self._checked(rule, f"the function {function.name!r}")
        return self._rule({"type": "object"}) if self._why_not(rule) else rule

    def _rule(self, schema: dict[str, Any], lenient: bool = False) -> str:
        _check_shape(schema)
        text = json.dumps(schema | {"x-guidance": _COMPACT | (_LENIENT if lenient else {})})
        return f"%json {text}"

    def _checked(self, rule: str, owner: str) -> str:
        if reason := self._why_not(rule):
            raise WorkerError(f"The schema of {owner} can't be enforced: {reason}. Correct it.", "invalid_schema")
        return rule


def _check_shape(schema: dict[str, Any]) -> None:
    """A path through a schema follows each reference once at most, so their depths add up to a bound on its length."""
    reaches: dict[str, int] = {}
    values: list[tuple[object, int]] = [(schema, 1)]
    for value, depth in values:
        if isinstance(value, dict):
            for key in ("$ref", "$id"):
                if isinstance(name := value.get(key), str):
                    reaches[name] = max(depth, reaches.get(name, 0))
            values += [(each, depth + 1) for each in value.values()]
        elif isinstance(value, list):
            values += [(each, depth + 1) for each in value]
    if len(values) > MAX_VALUES or sum(reaches.values()) > MAX_REACH:
        limits = (
            f"It may hold {MAX_VALUES:,} values, and the depths of its distinct references may add up to {MAX_REACH:,}"
        )
        raise WorkerError(f"A schema is too large to enforce. {limits}.", "invalid_schema")
