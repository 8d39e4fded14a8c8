"""Kimi K2's calls. Each has an id made of its name and a count, by which the model knows its result.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>
<|tool_calls_section_end|>
"""

import re

from workers.text.chat.formats.base import Call, CallFormat, Tools, json_arguments, several
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Lark, quoted
from workers.text.chat.formats.schema import Schema

_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID = re.compile(r"(?:functions\.)?(.+):[0-9]+", re.DOTALL)


class KimiK2(CallFormat):
    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        calls: list[Call] = []
        while (yield from cursor.accept(_BEGIN)) or (yield from cursor.peek(cursor.expect("functions."))):
            identifier = (yield from cursor.until(_ARGUMENTS)).strip()
            if not (match := _ID.fullmatch(identifier)):
                raise Mismatch
            calls.append(Call(match[1], (yield from json_arguments(cursor)), identifier))
            yield from cursor.accept(_END)
        if not calls:
            raise Mismatch
        yield from cursor.close(self.end)
        return calls

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        identifier = quoted(f"functions.{name}:") + " /[0-9]{1,4}/"
        return f"{lark.text(_BEGIN)} {lark.closed(identifier, _ARGUMENTS)} {lark.json(schema)} {lark.text(_END)}"

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        return f"{several(call, '', one_call)} {lark.text(self.end)}"


KIMI_K2 = KimiK2(
    "kimi_k2", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", (("<|tool_calls_section_begin|>",),)
)
