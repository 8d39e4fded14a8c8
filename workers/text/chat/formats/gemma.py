"""Gemma's calls: like JSON, but with bare keys in alphabetical order, and a token for a quote that escapes nothing.

<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,{c:true}]}<tool_call|>
"""

import re
from dataclasses import dataclass
from itertools import count

from workers.text.chat.formats.base import NAME, Call, CallFormat, Tools
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Key, Lark, either, holding, quoted
from workers.text.chat.formats.schema import ANY_VALUE, Branch, Schema
from workers.text.chat.formats.values import MAX_DEPTH, Bare, Pairs, Value, listed, scalar, string

_KEY = re.compile(r"[^\x00-\x1f:,<{}\[\]]*")
_UNQUOTED = re.compile(r"[^,<{}\[\]]*")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemma(CallFormat):
    quote: str

    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        calls: list[Call] = []
        while (yield from cursor.accept("call:", ":")) or not calls:  # some models leave out the word, or both
            name = yield from cursor.name(tools.odd_names, NAME, "{")
            yield from cursor.expect("{")
            calls.append(Call(name, (yield from self._pairs(cursor, tools.schema(name), 0))))
        yield from cursor.close(self.end)
        return calls

    def _pairs(self, cursor: Cursor, schema: Schema, depth: int) -> Parser[Pairs]:
        def pair() -> Parser[tuple[str, Value]]:
            key = yield from self._key(cursor, schema)
            return key, (yield from self._value(cursor, schema.member(key), depth + 1))

        return tuple((yield from listed(cursor, pair, "}")))

    def _key(self, cursor: Cursor, schema: Schema) -> Parser[str]:
        if (yield from cursor.accept(self.quote)):
            key = yield from cursor.until(self.quote)
        else:
            key = yield from cursor.name(schema.odd_keys, _KEY, ":")
            key = key[1:-1] if key not in schema.odd_keys and len(key) > 1 and key[0] == key[-1] == '"' else key
        yield from cursor.expect(":")
        return key

    def _value(self, cursor: Cursor, schema: Schema, depth: int) -> Parser[Value]:
        if depth > MAX_DEPTH:
            raise Mismatch
        opener = yield from cursor.accept(self.quote, "{", "[")
        if opener == "{":
            return (yield from self._pairs(cursor, schema, depth))
        if opener == "[":
            places = count()
            return (yield from listed(cursor, lambda: self._value(cursor, schema.item(next(places)), depth + 1), "]"))
        if opener:
            return (yield from cursor.until(self.quote, lambda: cursor.expect(",", "}", "]")))
        if (text := (yield from string(cursor, python=False))) is not None:
            return text
        if not (word := (yield from cursor.run(_UNQUOTED)).strip()):
            raise Mismatch
        try:
            return scalar(word)
        except Mismatch:
            return Bare(word)

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        arguments = either(self._rule(lark, schema, branch) for branch in schema.of_type("object"))
        return f'"call:" {lark.text(name)} {arguments}'

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        return f"{call} {lark.text(self.end)}"

    def _rule(self, lark: Lark, schema: Schema, branch: Branch) -> str:
        def value(inner: Schema) -> str:
            inner = ANY_VALUE if inner.branches == [{}] else inner
            return either(self._rule(lark, inner, each) for each in inner.branches)

        def member(key: Key, inner: Schema) -> str:
            return f"{key.followed_by(':')} {value(inner)}"

        kind, comma = branch.get("type", "string"), '","'
        if kind == "object":
            return lark.container(branch, lambda: f'"{{" {lark.members(schema, branch, member, comma, sort=True)} "}}"')
        if kind == "array":
            return lark.container(branch, lambda: f'"[" {lark.items(schema, branch, value, comma)} "]"')
        if kind == "string":
            return f"{lark.text(self.quote)} {lark.string(branch, self.quote, [holding(quoted(self.quote))])}"
        return lark.json(schema, branch)


GEMMA4 = Gemma("gemma4", "<|tool_call>", "<tool_call|>", (("<|tool_call>",),), quote='<|"|>')
FUNCTION_GEMMA = Gemma(
    "function_gemma", "<start_function_call>", "<end_function_call>", (("<start_function_call>",),), quote="<escape>"
)
