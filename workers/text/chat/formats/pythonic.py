"""LFM2's calls, which are a list in Python. Its templates write objects and arrays as JSON.

<|tool_call_start|>[f(a='text', b=True, c={"d": null}), g()]<|tool_call_end|>
"""

import re
from contextlib import suppress

from workers.text.chat.formats.base import NAME, Call, CallFormat, Tools, several
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Inexpressible, Key, Lark, either, holding
from workers.text.chat.formats.schema import Branch, Schema
from workers.text.chat.formats.values import Bare, Value, listed, literal, scalar, string

_KEY = re.compile(r"""[^\x00-\x1f"'=,(){}\[\]]*""")
_UNQUOTED = re.compile(r"[^,()]*")
_ESCAPED = re.compile(r"['\\\n\r]")
_SINGLE_QUOTED = r"/'([^'\\\n\r]|\\[\\'nrt])*'/"


class Pythonic(CallFormat):
    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        yield from cursor.expect("[")
        if not (calls := (yield from listed(cursor, lambda: self._call(cursor, tools), "]"))):
            raise Mismatch
        yield from cursor.close(self.end)
        return calls

    def _call(self, cursor: Cursor, tools: Tools) -> Parser[Call]:
        name = yield from _name(cursor, tools)
        return Call(name, tuple((yield from listed(cursor, lambda: self._argument(cursor, tools, name), ")"))))

    def _argument(self, cursor: Cursor, tools: Tools, name: str) -> Parser[tuple[str, Value]]:
        key = yield from _key(cursor, tools.schema(name))
        # Some templates escape nothing, and their models write 'it's'.
        if (text := (yield from string(cursor, True, lambda: self._after_argument(cursor, tools, name)))) is not None:
            return key, text
        if (yield from cursor.peek(cursor.expect("{", "[", "("))):
            return key, (yield from literal(cursor, python=True))
        if not (word := (yield from cursor.run(_UNQUOTED)).strip()):
            raise Mismatch
        try:
            return key, scalar(word)
        except Mismatch:
            return key, Bare(word, python=True)

    def _after_argument(self, cursor: Cursor, tools: Tools, name: str) -> Parser[object]:
        has_comma = yield from cursor.accept(",")
        if not (yield from cursor.accept(")")):
            if not has_comma:
                raise Mismatch
            return (yield from _key(cursor, tools.schema(name)))
        has_comma = yield from cursor.accept(",")
        if (yield from cursor.accept("]")):
            yield from cursor.close(self.end)
            return None
        if not has_comma:
            raise Mismatch
        return (yield from _name(cursor, tools))

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        def member(key: Key, inner: Schema) -> str:
            return f"{key.followed_by('=')} {either(_value_rule(lark, inner, branch) for branch in inner.branches)}"

        arguments = (lark.members(schema, branch, member, '", "') + ' ")"' for branch in schema.of_type("object"))
        return f"{lark.text(f'{name}(')} {either(arguments)}"

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        calls = several(call, '", "', one_call)
        return f'"[" {calls} "]" {lark.text(self.end)}'


def _value_rule(lark: Lark, schema: Schema, branch: Branch) -> str:
    if branch.get("type") in ("boolean", "null"):
        return either(lark.words(branch, python=True))
    rules = [lark.json(schema, branch)]
    if branch in ({}, {"type": "string"}):
        rules.append(_SINGLE_QUOTED)
    elif branch.get("type") == "string" and not any(_ESCAPED.search(text) for text in branch.get("enum", ())):
        with suppress(Inexpressible):  # a string that needs an escape has double quotes
            rules.append('"\'" ' + lark.string(branch, "'", [holding(f"/{_ESCAPED.pattern}/")]))
    return either(rules)


def _name(cursor: Cursor, tools: Tools) -> Parser[str]:
    name = yield from cursor.name(tools.odd_names, NAME, "(")
    yield from cursor.expect("(")
    return name


def _key(cursor: Cursor, schema: Schema) -> Parser[str]:
    key = yield from cursor.name(schema.odd_keys, _KEY, "=")
    yield from cursor.expect("=")
    return key


PYTHONIC = Pythonic(
    "pythonic", "<|tool_call_start|>", "<|tool_call_end|>", (("<|tool_list_start|>",), ("<|tool_call_start|>",))
)
