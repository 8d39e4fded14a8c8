"""The calls of GLM, Laguna and LongCat. Some models put line breaks between the tags.

<tool_call>f<arg_key>a</arg_key><arg_value>text</arg_value></tool_call>
"""

import re
import shlex
from dataclasses import dataclass

from workers.text.chat.formats.base import NAME, Call, CallFormat, Tools, json_arguments
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Key, Lark
from workers.text.chat.formats.schema import Schema
from workers.text.chat.formats.tags import Tag, Tagged
from workers.text.chat.formats.values import Bare, Pairs

_KEY = re.compile(r"[^<\n]*")


@dataclass(frozen=True, eq=False, kw_only=True)
class Glm(Tagged):
    key_closer: str
    value_opener: str

    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        if (yield from cursor.peek(cursor.expect_all("[", "{"))):
            return (yield from CallFormat.parse(self, cursor, tools, header))
        name = yield from cursor.name(tools.odd_names, NAME, self.argument.opener, self.end)
        if (yield from cursor.peek(cursor.expect(self.argument.opener))):
            arguments = yield from self.arguments(cursor, tools.schema(name))
        elif name not in tools:  # a word behind the marker is more likely prose
            raise Mismatch
        elif (yield from cursor.peek(cursor.expect("{"))):
            arguments = yield from json_arguments(cursor)
        elif (yield from cursor.peek(_assignment(cursor))):
            return [Call(name, _assigned((yield from cursor.until(self.end))))]
        else:
            arguments = ()
        yield from self.ends(cursor)
        return [Call(name, arguments)]

    def head(self, cursor: Cursor, tag: Tag, odd: list[str]) -> Parser[tuple[str, str]]:
        key = yield from cursor.name(odd, _KEY, self.key_closer)
        yield from cursor.expect(self.key_closer)
        yield from cursor.accept("\\n")
        yield from cursor.expect(self.value_opener)
        return key, ""

    def goes_on(self, cursor: Cursor) -> Parser[None]:
        yield from cursor.expect(self.argument.opener, self.end)

    def ends(self, cursor: Cursor) -> Parser[None]:
        """Nothing but the marker shows that a call has all its arguments, so one without it may have been cut."""
        yield from cursor.expect(self.end)

    def argument_rule(self, lark: Lark, key: Key, schema: Schema) -> str:
        head = key.followed_by(self.key_closer)
        return f"{head} {self.gap} {lark.text(self.value_opener)} {self.value_rule(lark, schema)}"

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        return call


def _assignment(cursor: Cursor) -> Parser[None]:
    yield from cursor.name((), NAME)
    yield from cursor.expect("=")


def _assigned(text: str) -> Pairs:
    """The models sometimes write `f a=1 b="two words"`."""
    try:
        pairs = [word.split("=", 1) for word in shlex.split(text)]
        return tuple((key, Bare(value)) for key, value in pairs)
    except ValueError:
        raise Mismatch from None


def _glm(name: str, prefix: str, sign: str) -> Glm:
    start, end = f"<{prefix}tool_call>", f"</{prefix}tool_call>"
    return Glm(
        name,
        start,
        end,
        ((sign,),),
        call=Tag("", end, "", ""),
        argument=Tag(f"<{prefix}arg_key>", f"</{prefix}arg_value>", quote=""),
        key_closer=f"</{prefix}arg_key>",
        value_opener=f"<{prefix}arg_value>",
        gap=r'"\n"?',
    )


GLM = _glm("glm47", "", "<arg_key>")
LONGCAT = _glm("longcat", "longcat_", "<longcat_tool_call>")
