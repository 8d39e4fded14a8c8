"""MiniMax's calls. M3 puts its own token before each tag, and writes objects and arrays as nested elements.

M2:  <minimax:tool_call><invoke name="f"><parameter name="a">text</parameter></invoke></minimax:tool_call>
M3, without its token:  <tool_call><invoke name="f"><a>text</a><b><item>1</item></b></invoke></tool_call>
"""

from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.lark import Inexpressible, Key, Lark, either, holding, quoted
from workers.text.chat.formats.schema import Branch, Schema
from workers.text.chat.formats.tags import TAG_NAME, Tag, Tagged
from workers.text.chat.formats.values import MAX_DEPTH, Bare, Pairs, Value

_TOKEN = "]<]minimax[>["
_OPEN, _CLOSE = f"{_TOKEN}<", f"{_TOKEN}</"


class MiniMaxM3(Tagged):
    def arguments(self, cursor: Cursor, schema: Schema, depth: int = 0) -> Parser[Pairs]:
        if depth > MAX_DEPTH:
            raise Mismatch
        elements: list[tuple[str, Value]] = []
        while (yield from cursor.peek(_opens(cursor))):
            yield from cursor.expect(_OPEN)
            key = yield from cursor.name(schema.odd_keys, TAG_NAME, ">")
            yield from cursor.expect(">")
            inner = schema.item(len(elements)) if _is_array(schema, [key]) else schema.member(key)
            elements.append((key, (yield from self._content(cursor, f"{_CLOSE}{key}>", inner, depth))))
        return tuple(elements)

    def _content(self, cursor: Cursor, closer: str, schema: Schema, depth: int) -> Parser[Value]:
        if not (elements := (yield from self.arguments(cursor, schema, depth + 1))):
            return Bare((yield from cursor.until(closer, lambda: cursor.expect(_OPEN))))
        yield from cursor.expect(closer)
        return [value for _, value in elements] if _is_array(schema, [key for key, _ in elements]) else elements

    def arguments_rule(self, lark: Lark, schema: Schema) -> str:
        closer = lark.text(self.call.closer)
        return either(f"{_elements_rule(lark, schema, branch)} {closer}" for branch in schema.of_type("object"))


def _opens(cursor: Cursor) -> Parser[None]:
    if (yield from cursor.expect(_CLOSE, _OPEN)) == _CLOSE:
        raise Mismatch


def _is_array(schema: Schema, keys: list[str]) -> bool:
    types = schema.types & {"array", "object"}
    return types == {"array"} or (types != {"object"} and set(keys) == {"item"})


def _elements_rule(lark: Lark, schema: Schema, branch: Branch) -> str:
    def content(inner: Schema, name: str) -> str:
        closer, banned = f"{_CLOSE}{name}>", [holding(quoted(_TOKEN))]
        return lark.bare(inner, closer, banned, lambda each: _elements_rule(lark, inner, each))

    def member(key: Key, inner: Schema) -> str:
        if key.name is None:
            raise Inexpressible("a closing tag must repeat a key that isn't known")
        return f"{lark.text(_OPEN)} {key.followed_by('>')} {content(inner, key.name)}"

    def item(inner: Schema) -> str:
        return f'{lark.text(_OPEN)} "item>" {content(inner, "item")}'

    if branch["type"] == "array":
        return lark.container(branch, lambda: lark.items(schema, branch, item) or '""')
    return lark.container(
        branch, lambda: lark.members(schema, branch, member, free_keys="properties" not in branch) or '""'
    )


MINIMAX_M2 = Tagged(
    "minimax_m2",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    (("<minimax:tool_call>",),),
    call=Tag("<invoke name=", "</invoke>"),
    argument=Tag("<parameter name=", "</parameter>"),
)
MINIMAX_M3 = MiniMaxM3(
    "minimax_m3",
    f"{_OPEN}tool_call>",
    f"{_CLOSE}tool_call>",
    ((f"{_OPEN}tool_call>",), ("<mm:think>",)),
    call=Tag(f"{_OPEN}invoke name=", f"{_CLOSE}invoke>"),
    argument=Tag(_OPEN, _CLOSE),
    gap=r'"\n"?',
)
