"""The XML of Qwen3-Coder, Qwen3.5 and Nemotron. The line breaks around a value are not part of it.

<tool_call>
<function=f>
<parameter=a>
text
</parameter>
</function>
</tool_call>
"""

from workers.text.chat.formats.cursor import Cursor, Parser
from workers.text.chat.formats.tags import TAG_NAME, Tag, Tagged


class Qwen(Tagged):
    def head(self, cursor: Cursor, tag: Tag, odd: list[str]) -> Parser[tuple[str, str]]:
        name = yield from cursor.name(odd, TAG_NAME, ">")
        yield from cursor.take(">")  # the models sometimes leave it out
        return name, ""


QWEN = Qwen(
    "qwen3_coder",
    "<tool_call>",
    "</tool_call>",
    (("<tool_call>\\n<function=",), ("<tool_call>\n<function=",)),
    call=Tag("<function=", "</function>", quote=""),
    argument=Tag("<parameter=", "</parameter>", quote=""),
    pad="\n",
    python=True,
)
