"""MiniCPM5's calls, which nothing wraps. A value with a `<`, an `&` or a line break stands in a CDATA section.

<function name="f"><param name="a">text</param><param name="b"><![CDATA[x < y]]></param></function>
"""

from collections.abc import Set

from workers.text.chat.formats.cursor import Cursor, Parser
from workers.text.chat.formats.lark import ANYTHING, Lark, either, holding, quoted
from workers.text.chat.formats.schema import Schema
from workers.text.chat.formats.tags import Tag, Tagged, container_text
from workers.text.chat.formats.values import Bare, Value

_OPEN, _CLOSE = "<![CDATA[", "]]>"


class MiniCpm(Tagged):
    def value(self, cursor: Cursor, attributes: str, types: Set[str]) -> Parser[Value]:
        if not (yield from cursor.peek(cursor.expect(_OPEN))):
            return (yield from super().value(cursor, attributes, types))
        yield from cursor.expect(_OPEN)
        text = yield from container_text(cursor, types)
        text += yield from cursor.until(_CLOSE, lambda: cursor.expect(self.argument.closer))
        yield from cursor.expect(self.argument.closer)
        return Bare(text, self.python)

    def value_rule(self, lark: Lark, schema: Schema) -> str:
        def written(closer: str, banned: list[str]) -> str:
            return lark.bare(schema, closer, banned, lambda branch: lark.json(schema, branch), self.python)

        closer = self.argument.closer
        plain = written(closer, [*self.banned, rf'/\s*/ "<" {ANYTHING}'])
        section = written(_CLOSE + closer, [holding(quoted(_CLOSE), r"/\s*/", quoted(closer))])
        return either([plain, f"{lark.text(_OPEN)} {section}"])

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        return f'" " {call}'


MINICPM = MiniCpm(
    "minicpm5",
    "<function",
    "",
    (("<function name=", "<param name="),),
    call=Tag("name=", "</function>"),
    argument=Tag("<param name=", "</param>"),
    gap=r'"\n"?',
    python=True,
)
