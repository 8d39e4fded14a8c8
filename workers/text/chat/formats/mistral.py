"""Mistral's calls, whose end nothing marks.

Now:  [TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}
In older models:  [TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]
"""

from workers.text.chat.formats.base import NAME, Call, CallFormat, Tools, json_arguments, several
from workers.text.chat.formats.cursor import Cursor, Parser
from workers.text.chat.formats.lark import Lark
from workers.text.chat.formats.schema import Schema


class Mistral(CallFormat):
    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        if (yield from cursor.peek(cursor.expect_all("[", "{"))):
            return (yield from super().parse(cursor, tools, header))
        name, identifier = (yield from cursor.name(tools.odd_names, NAME, "[ARGS]", "[CALL_ID]")), None
        if (yield from cursor.accept("[CALL_ID]")):
            identifier = yield from cursor.run(NAME)
        yield from cursor.expect("[ARGS]")
        return [Call(name, (yield from json_arguments(cursor)), identifier)]

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(f'{name}[ARGS]')} {lark.json(schema)}"


class ListingMistral(Mistral):
    call_rule = CallFormat.call_rule

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        calls = several(call, '", "', one_call)
        return f'" "? "[" {calls} "]"'


MISTRAL = Mistral("mistral", "[TOOL_CALLS]", "", (("[TOOL_CALLS]", "[ARGS]"),))
LISTING_MISTRAL = ListingMistral("mistral", "[TOOL_CALLS]", "", (("[TOOL_CALLS]",),))
