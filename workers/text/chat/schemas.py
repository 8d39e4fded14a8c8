"""A request's JSON schemas, as rules for llguidance. Each is tried alone, so that a refusal can name it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from llguidance import regex_to_lark

from workers.runtime.errors import WorkerError
from workers.text.chat.formats import CallFormat
from workers.text.chat.formats.base import json_call_rule
from workers.text.chat.formats.lark import Inexpressible, Lark, rewritten
from workers.text.chat.formats.schema import Schema
from workers.text.chat.request import Function

MAX_SCHEMA_BYTES = 2**20  # for all of a request's schemas together
# llguidance recurses through a schema, and one that overflowed its stack would end the process.
MAX_VALUES = 10_000
MAX_REACH = 1500

_OPEN_ENDED = frozenset({"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"})
_OUTLINE = ("properties", "required", "items", "enum", "const", "anyOf", "oneOf", "$ref", "$defs", "definitions")

Write = Callable[[Lark, Schema], str]


def checked_size_bytes(schemas: list[Any]) -> int:
    if (size_bytes := len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
        raise WorkerError(f"Send schemas of {MAX_SCHEMA_BYTES // 2**20} MiB or less in all.", "invalid_schema")
    return size_bytes


class Schemas:
    """`why_not` compiles a grammar and says what is wrong with it, if anything. `pieces` is as for `Lark`."""

    def __init__(self, why_not: Callable[[str], str], pieces: Callable[[str], Sequence[str | int]]) -> None:
        self._why_not, self._pieces = why_not, pieces
        self._definitions: dict[str, str] = {}  # by the name of each schema's rule
        self.lark = self._new_lark("around", True)  # for what stands around them

    def grammar(self, rule: str) -> str:
        """The whole grammar for a rule, with only the schemas that it uses."""
        words = set(rule.replace("(", " ").replace(")", " ").split())
        used = [definitions for name, definitions in self._definitions.items() if name in words]
        return "\n".join([f"start: {rule}", *used])

    def of_answer(self, schema: dict[str, Any]) -> str:
        try:
            return self._rule(schema, Lark.json, strict=True)
        except Inexpressible as error:
            raise _refusal("`response_format`", error) from None

    def of_call(self, function: Function, calls: CallFormat) -> tuple[str, bool]:
        """The rule for a call, and whether it is in the model's own format. If not, it is JSON.

        Of a function that isn't strict, what can't be enforced is let go.
        """
        own: Write = lambda lark, schema: calls.call_rule(lark, function.name, schema)  # noqa: E731
        as_json: Write = lambda lark, schema: json_call_rule(lark, function.name, schema)  # noqa: E731
        failure = None
        for schema in self._ever_looser(_arguments_schema(function), function.strict):
            try:
                # llguidance is the judge of a strict schema. It finds faults that would go unseen in another syntax.
                fallback = self._rule(schema, as_json, True) if function.strict and calls.start else None
                try:
                    return self._rule(schema, own, function.strict), True
                except Inexpressible:
                    if not calls.start:
                        raise
                    return fallback or self._rule(schema, as_json, False), False
            except Inexpressible as error:
                failure = str(error)
        raise _refusal(f"the function {function.name!r}", failure)

    def _ever_looser(self, schema: dict[str, Any], is_strict: bool) -> Iterator[dict[str, Any]]:
        yield schema
        if is_strict:
            return
        if not _why_too_large(schema):
            with suppress(RecursionError):
                yield rewritten(schema, self._without_bad_pattern)
                yield rewritten(schema, _outline)
        yield {"type": "object"}

    def _without_bad_pattern(self, node: dict[str, Any]) -> dict[str, Any]:
        if "pattern" in node and self._why_not(
            f"start: %json {json.dumps({'type': 'string', 'pattern': node['pattern']})}"
        ):
            return {key: node[key] for key in node if key != "pattern"}
        return node

    def _rule(self, schema: dict[str, Any], write: Write, strict: bool) -> str:
        if reason := _why_too_large(schema):
            raise Inexpressible(reason)
        name = f"schema{len(self._definitions)}"
        lark = self._new_lark(name, strict)
        try:
            rule = write(lark, Schema(schema))
        except RecursionError:
            raise Inexpressible("it is nested too deeply") from None
        definitions = "\n".join([f"{name}: {rule}", *lark.definitions])
        if reason := self._why_not(f"start: {name}\n{definitions}"):
            raise Inexpressible(reason)
        self._definitions[name] = definitions
        return name

    def _new_lark(self, prefix: str, strict: bool) -> Lark:
        return Lark(self._pieces, partial(regex_to_lark, use_ascii="dw"), prefix, strict)


def _arguments_schema(function: Function) -> dict[str, Any]:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    required, properties = schema.get("required", []), schema.get("properties")
    if isinstance(properties, dict) and isinstance(required, list) and not schema.keys() & _OPEN_ENDED:
        # A function takes no arguments but its own.
        schema["additionalProperties"] = any(str(name) not in properties for name in required)
    return schema


def _outline(node: dict[str, Any]) -> dict[str, Any]:
    """Only the keys and types, with the types under their proper names."""
    outline = {key: node[key] for key in (*_OUTLINE, "additionalProperties") if key in node}
    if not isinstance(outline.get("required", []), list):  # an old draft's `required: true`
        del outline["required"]
    types = Schema({"type": node.get("type", "")}).types
    return outline | {"type": sorted(types)} if types else outline


def _refusal(owner: str, reason: object) -> WorkerError:
    return WorkerError(f"The schema of {owner} can't be enforced: {reason}. Correct it.", "invalid_schema")


def _why_too_large(schema: dict[str, Any]) -> str:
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
    if len(values) > MAX_VALUES:
        return f"it holds more than {MAX_VALUES:,} values"
    return f"the depths of its distinct references add up to over {MAX_REACH:,}" * (sum(reaches.values()) > MAX_REACH)
