"""Kimi K3's calls. Its tags are made of the tokens <|open|>, <|close|> and <|sep|>, and would read in XML as:

<tools><call tool="f" index="1"><argument key="a" type="string">text</argument></call></tools>

One <json type="object"> element may stand for all of a call's arguments.
"""

from workers.text.chat.formats.base import json_arguments
from workers.text.chat.formats.cursor import Cursor, Parser
from workers.text.chat.formats.lark import Lark, quoted
from workers.text.chat.formats.schema import Schema
from workers.text.chat.formats.tags import Tag, Typed
from workers.text.chat.formats.values import Pairs

TOKENS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")


class KimiK3(Typed):
    def attribute(self, kind: str) -> str:
        return f'type="{"number" if kind == "integer" else kind}"'

    def spell(self, name: str) -> str:
        return name.replace("&", "&amp;").replace('"', "&quot;")

    def head(self, cursor: Cursor, tag: Tag, odd: list[str]) -> Parser[tuple[str, str]]:
        name, attributes = yield from super().head(cursor, tag, [self.spell(name) for name in odd])
        return name.replace("&quot;", '"').replace("&amp;", "&"), attributes

    def arguments(self, cursor: Cursor, schema: Schema) -> Parser[Pairs]:
        if not (yield from cursor.accept("<|open|>json")):
            return (yield from super().arguments(cursor, schema))
        yield from cursor.until("<|sep|>")
        arguments = yield from json_arguments(cursor)
        yield from cursor.expect("<|close|>json<|sep|>")
        return arguments

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = quoted(f'"{self.spell(name)}" index="') + " /[0-9]{1,4}/"
        closed = lark.closed(head, '"<|sep|>')
        return f"{lark.text(self.call.opener)} {closed} {self.arguments_rule(lark, schema)}"


KIMI_K3 = KimiK3(
    "kimi_k3",
    "<|open|>tools<|sep|>",
    "<|close|>tools<|sep|>",
    call=Tag("<|open|>call tool=", "<|close|>call<|sep|>", "<|sep|>"),
    argument=Tag("<|open|>argument key=", "<|close|>argument<|sep|>", "<|sep|>"),
    gap="",
)
