"""Inkling's messages. The last marker of a header says what the message holds.

<|content_thinking|>Reasoning.<|end_message|>
<|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"a":1}}<|end_message|>
"""

from workers.text.chat.formats.base import CallFormat, Headers, Section, Tools
from workers.text.chat.formats.lark import Lark, quoted
from workers.text.chat.formats.schema import Schema

_MARKERS = {"reasoning": "<|content_thinking|>", "text": "<|content_text|>", "call": "<|content_invoke_tool_json|>"}


class Kinds(Headers):
    opener, ends, closer = "<|message_model|>", tuple(_MARKERS.values()), "<|end_message|>"

    def section(self, header: str, tools: Tools) -> Section:
        if header.endswith(_MARKERS["reasoning"]):
            return "reasoning"
        return "call" if tools and header.endswith(_MARKERS["call"]) else "opening"

    def rule(self, lark: Lark, section: Section, name: str = "") -> str:
        return lark.text(name + _MARKERS[section])


class Inkling(CallFormat):
    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f'{{"name":{quoted(name)},"args":'
        return f'{quoted(head)} {lark.json(schema)} "}}"'


INKLING = Inkling("inkling", "", "", ((_MARKERS["call"],),), Kinds())
