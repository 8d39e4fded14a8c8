"""gpt-oss's channels. The header of each message names its channel and its recipient.

<|channel|>analysis<|message|>Reasoning.<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
"""

import re

from workers.text.chat.formats.base import Call, CallFormat, Headers, Section, Tools, json_arguments
from workers.text.chat.formats.cursor import Cursor, Parser
from workers.text.chat.formats.lark import Lark
from workers.text.chat.formats.schema import Schema

TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>")

_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")


class Channels(Headers):
    opener, ends, closer = "<|start|>assistant", ("<|message|>",), "<|end|>"
    names_function = True

    def section(self, header: str, tools: Tools) -> Section:
        """Commentary that is addressed to nobody is for the user to read."""
        if self.recipient(header, tools):
            return "call"
        return "reasoning" if "<|channel|>analysis" in header else "opening"

    def recipient(self, header: str, tools: Tools) -> str | None:
        for name in tools.odd_names:
            if any(f"to=functions.{name}{after}" in header for after in (" ", "<|")):
                return name
        match = _RECIPIENT.search(header)
        return match[2] if match and (match[2] in tools or (tools and match[1])) else None

    def rule(self, lark: Lark, section: Section, name: str = "") -> str:
        channel, message = lark.text("<|channel|>"), lark.text("<|message|>")
        as_json = f'(" json" | " "? {lark.text("<|constrain|>")} "json")?'
        if section == "reasoning":
            return f'{channel} "analysis" {message}'
        if section == "text":
            return f'{channel} "final" {as_json} {message}'
        to = lark.text(f" to=functions.{name}")
        return f'({channel} "commentary" {to} | {to} {channel} "commentary") {as_json} {message}'


class Harmony(CallFormat):
    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        return [Call(Channels().recipient(header, tools) or "", (yield from json_arguments(cursor)))]

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return lark.json(schema)


HARMONY = Harmony("harmony", "", "", (("<|channel|>commentary", "<|call|>"),), Channels())
