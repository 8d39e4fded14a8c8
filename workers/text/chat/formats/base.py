"""What every format has. `CallFormat` itself is the commonest one: a JSON object between two markers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser, odd_names
from workers.text.chat.formats.lark import SPACE, Lark, quoted
from workers.text.chat.formats.schema import Schema
from workers.text.chat.formats.values import Pairs, Value, literal, whole_literal

# `opening` is where text could begin and none has yet. `header` is what some models write before each message.
Section = Literal["opening", "text", "reasoning", "call", "header"]

NAME = re.compile(r"[\w.:/-]*")  # of a function that wasn't declared

_NAME_KEYS = ("name", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Pairs
    id: str | None = None


class Tools:
    """The functions that a request declares, from OpenAI's list of tools."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._schemas = {tool["function"]["name"]: Schema(tool["function"].get("parameters")) for tool in tools}

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def __bool__(self) -> bool:
        return bool(self._schemas)

    def schema(self, name: str) -> Schema:
        return self._schemas.get(name) or Schema()

    @cached_property
    def odd_names(self) -> list[str]:
        return odd_names(self._schemas)


class Headers:
    """How a model writes its answer as several messages, each behind a header that says what it holds."""

    opener: str  # begins each header but the first, which the prompt has begun
    ends: tuple[str, ...]  # each ends a header
    closer: str  # ends a message
    names_function = False  # a call doesn't name its function, since its header does

    def section(self, header: str, tools: Tools) -> Section:
        raise NotImplementedError

    def recipient(self, header: str, tools: Tools) -> str | None:
        """The function that a header names, if `names_function`."""
        return None

    def rule(self, lark: Lark, section: Section, name: str = "") -> str:
        """The header of reasoning, of text, or of a call to `name`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class CallFormat:
    name: str
    start: str  # empty if a header begins each call
    end: str  # empty if nothing marks a call's end
    signs: tuple[tuple[str, ...], ...] = ()  # a template uses the format if it has all of one group
    headers: Headers | None = None

    def read(self, cursor: Cursor, tools: Tools, header: str = "") -> Parser[list[Call]]:
        """The calls that follow `start`. In any format a model may write JSON instead, and a grammar may make it."""
        if self.start and (yield from cursor.peek(cursor.expect_all("{", '"'))):
            return (yield from CallFormat.parse(self, cursor, tools, header))
        return (yield from self.parse(cursor, tools, header))

    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        """Reads up to and with `end`, or raises `Mismatch` as soon as the text can't be calls."""
        calls: list[Call] = []
        while not calls or (self.end and (yield from cursor.peek(cursor.expect("{")))):
            if not (yield from cursor.peek(cursor.expect("{", "["))):
                raise Mismatch
            value = yield from literal(cursor)
            calls += map(call_from, value if isinstance(value, list) and value else [value])
        if self.end:
            yield from cursor.close(self.end)
        return calls

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """The grammar of one call. It may raise `Inexpressible`."""
        return json_call_rule(lark, name, schema)

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        """The grammar of all that follows `start`, given that of a call."""
        return f"{SPACE} {call} {SPACE} {lark.text(self.end)}" if self.end else call


def json_call_rule(lark: Lark, name: str, schema: Schema) -> str:
    head = f'{{"name": {quoted(name)}, "arguments": '
    return f'{quoted(head)} {lark.json(schema)} "}}"'


def several(call: str, separator: str, one_call: bool) -> str:
    return call if one_call else f"{call} ({separator} {call})*"


def call_from(value: Value) -> Call:
    """From a JSON object. One with keys that mean nothing here is no call, since they would be lost."""
    if not isinstance(value, tuple) or len(fields := dict(value)) < len(value):
        raise Mismatch
    identifier = fields.pop("id", None)
    for label in ("type", "index", "tool_call_id"):
        fields.pop(label, None)
    if len(fields) == 1 and isinstance(inner := fields.get("function", fields.get("tool")), tuple):
        fields = dict(inner)
    name = next((fields.pop(key) for key in _NAME_KEYS if key in fields), None)
    arguments = next((fields.pop(key) for key in _ARGUMENT_KEYS if key in fields), None)
    if fields or not isinstance(name, str) or not name or name.encode(errors="replace").decode() != name:
        raise Mismatch
    identifier = identifier if isinstance(identifier, str) and identifier.isascii() else None
    return Call(name, () if arguments is None else arguments_from(arguments), identifier)


def arguments_from(value: Value) -> Pairs:
    if isinstance(value, str):  # some models write their arguments as a string of JSON
        value = whole_literal(value or "{}")
    if not isinstance(value, tuple):
        raise Mismatch
    return value


def json_arguments(cursor: Cursor) -> Parser[Pairs]:
    if not (yield from cursor.peek(cursor.expect("{", '"'))):
        raise Mismatch
    return arguments_from((yield from literal(cursor)))
