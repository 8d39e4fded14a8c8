"""What the formats share that put each argument between tags, with nothing escaped.

A value ends at a closing tag only if the call goes on from there: with another argument, or with its own end. A value
may even hold a whole call, as when a model writes about its own format, since the tags inside then pair up.
"""

import re
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from workers.text.chat.formats.base import Call, CallFormat, Tools, several
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Key, Lark, either, holding, quoted
from workers.text.chat.formats.schema import ANY_VALUE, Schema
from workers.text.chat.formats.values import Bare, Pairs, Value, literal, whole_literal

TAG_NAME = re.compile(r"""[^<>"\n]*""")

_CONTAINERS = frozenset({"object", "array"})
_ATTRIBUTES = re.compile(r"[^<>\n]*")
_IN_QUOTES = {'"': TAG_NAME, "'": re.compile(r"[^<>'\n]*"), "": re.compile(r"[^<>\s]*")}


@dataclass(frozen=True)
class Tag:
    """An element is `opener`, a name, any attributes, `head_end`, its content and `closer`."""

    opener: str
    closer: str
    head_end: str = ">"
    quote: str = '"'  # around the name


@dataclass(frozen=True, eq=False, kw_only=True)
class Tagged(CallFormat):
    call: Tag
    argument: Tag
    gap: str = r'"\n"'  # the grammar of what stands between tags
    pad: str = ""  # stands on either side of a value
    python: bool = False  # True, False and None are written as in Python

    def parse(self, cursor: Cursor, tools: Tools, header: str) -> Parser[list[Call]]:
        calls = []
        yield from cursor.expect(self.call.opener)
        while True:
            name, _ = yield from self.head(cursor, self.call, tools.odd_names)
            calls.append(Call(name, (yield from self.arguments(cursor, tools.schema(name)))))
            yield from cursor.expect(self.call.closer)
            if not self.end or not (yield from cursor.accept(self.call.opener)):
                break
        if self.end:
            yield from cursor.close(self.end)
        return calls

    def head(self, cursor: Cursor, tag: Tag, odd: list[str]) -> Parser[tuple[str, str]]:
        """The name and the attributes that follow a tag's opener."""
        quote = (yield from cursor.accept('"', "'")) or ""
        name = yield from cursor.name(odd, _IN_QUOTES[quote], quote or tag.head_end)
        yield from cursor.expect(quote)
        attributes = yield from cursor.run(_ATTRIBUTES)
        yield from cursor.expect(tag.head_end)
        return name, attributes

    def arguments(self, cursor: Cursor, schema: Schema) -> Parser[Pairs]:
        pairs = []
        while (yield from cursor.accept(self.argument.opener)):
            key, attributes = yield from self.head(cursor, self.argument, schema.odd_keys)
            pairs.append((key, (yield from self.value(cursor, attributes, schema.member(key).types))))
        return tuple(pairs)

    def value(self, cursor: Cursor, attributes: str, types: Set[str]) -> Parser[Value]:
        return Bare((yield from self.content(cursor, types)), self.python)

    def content(self, cursor: Cursor, types: Set[str]) -> Parser[str]:
        """An argument's text, up to and with its closer."""
        start = yield from container_text(cursor, types)
        parts, inner_calls = [], 0
        while True:
            parts.append((yield from cursor.until(self.argument.closer, lambda: self.goes_on(cursor))))
            inner_calls += len(self._inner_call.findall(parts[-1]))
            if not inner_calls:
                return (start + self.argument.closer.join(parts)).removeprefix(self.pad).removesuffix(self.pad)
            inner_calls -= yield from cursor.peek(self.ends(cursor))

    def goes_on(self, cursor: Cursor) -> Parser[None]:
        if (yield from cursor.accept(self.argument.opener)):
            return
        if not self.end or not (yield from cursor.peek(cursor.expect_all(self.call.closer, self.call.opener))):
            yield from self.ends(cursor)

    def ends(self, cursor: Cursor) -> Parser[None]:
        yield from cursor.expect(self.call.closer)
        if self.end:
            yield from cursor.close(self.end)

    @cached_property
    def _inner_call(self) -> re.Pattern[str]:
        start, opener, head_end, argument = map(re.escape, self._call_marks)
        return re.compile(rf"{start}\s{{0,8}}{opener}[^<>]{{1,300}}{head_end}\s{{0,8}}{argument}")

    @property
    def _call_marks(self) -> tuple[str, str, str, str]:
        return self.start, self.call.opener, self.call.head_end, self.argument.opener

    @property
    def banned(self) -> list[str]:
        """What a grammar keeps out of a string, since the string would be read as ending somewhere else."""
        start, opener, head_end, argument = map(quoted, self._call_marks)
        blanks = r"/\s*/"
        return [
            holding(quoted(self.argument.closer), blanks, '"<"'),
            holding(start, blanks, opener, "/[^<>]+/", head_end, blanks, argument),
        ]

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.text(f"{self.call.opener}{self.call.quote}{name}{self.call.quote}{self.call.head_end}")
        return f"{head} {self.arguments_rule(lark, schema)}"

    def arguments_rule(self, lark: Lark, schema: Schema) -> str:
        """With the call's closer."""

        def member(key: Key, inner: Schema) -> str:
            opener = lark.text(self.argument.opener + self.argument.quote)
            return f"{self.gap} {opener} {self.argument_rule(lark, key, inner)}"

        closer = f"{self.gap} {lark.text(self.call.closer)}"
        branches = schema.of_type("object")
        return either(f"{lark.members(schema, branch, member, spell=self.spell)} {closer}" for branch in branches)

    def argument_rule(self, lark: Lark, key: Key, schema: Schema) -> str:
        """From the key on."""
        head = key.followed_by(self.argument.quote + self.argument.head_end + self.pad)
        return f"{head} {self.value_rule(lark, schema)}"

    def value_rule(self, lark: Lark, schema: Schema) -> str:
        closer = self.pad + self.argument.closer
        return lark.bare(schema, closer, self.banned, lambda branch: lark.json(schema, branch), self.python)

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        return f"{self.gap} {several(call, self.gap, one_call)} {self.gap} {lark.text(self.end)}"

    def spell(self, name: str) -> str:
        return name


class Typed(Tagged):
    """A format whose attributes say whether a value is a string. Any other is JSON."""

    def attribute(self, kind: str) -> str:
        raise NotImplementedError

    def value(self, cursor: Cursor, attributes: str, types: Set[str]) -> Parser[Value]:
        if not attributes.strip():
            return (yield from super().value(cursor, attributes, types))
        if self.attribute("string") in attributes:
            return (yield from self.content(cursor, {"string"}))
        text = yield from self.content(cursor, _CONTAINERS)
        try:
            return whole_literal(text)
        except Mismatch:
            return text

    def argument_rule(self, lark: Lark, key: Key, schema: Schema) -> str:
        rules, tag = [], self.argument
        for branch in ANY_VALUE.branches if schema.branches == [{}] else schema.branches:
            kind = branch.get("type", "string")
            head = key.followed_by(f"{tag.quote} {self.attribute(kind)}{tag.head_end}")
            if kind == "string":
                rules.append(f"{head} {lark.string(branch, tag.closer, self.banned)}")
            else:
                rules.append(f"{head} {lark.json(schema, branch)} {lark.text(tag.closer)}")
        return either(rules)


def container_text(cursor: Cursor, types: Set[str]) -> Parser[str]:
    """The JSON of an object or array, if the value is one. Its quotes show that any tag inside them is text."""
    if not types & _CONTAINERS or not (yield from cursor.peek(cursor.expect("{", "["))):
        return ""
    if "string" in types and not (yield from cursor.peek(literal(cursor))):
        return ""
    return (yield from cursor.skim(literal(cursor, python=True)))
