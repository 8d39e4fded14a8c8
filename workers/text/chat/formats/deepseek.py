"""DeepSeek's calls. In each tag's name stands the token DSML, between full-width bars, which is left out here.

<tool_calls>
<invoke name="f">
<parameter name="a" string="true">text</parameter>
<parameter name="b" string="false">[1]</parameter>
</invoke>
</tool_calls>
"""

from workers.text.chat.formats.tags import Tag, Typed

_TOKEN = "\uff5cDSML\uff5c"


class DeepSeek(Typed):
    def attribute(self, kind: str) -> str:
        return 'string="true"' if kind == "string" else 'string="false"'


def _deepseek(name: str, prefix: str, block: str) -> DeepSeek:
    return DeepSeek(
        name,
        f"<{prefix}{block}>",
        f"</{prefix}{block}>",
        ((f"<{prefix}{block}>",),),
        call=Tag(f"<{prefix}invoke name=", f"</{prefix}invoke>"),
        argument=Tag(f"<{prefix}parameter name=", f"</{prefix}parameter>"),
    )


DEEPSEEK_V4 = _deepseek("deepseek_v4", _TOKEN, "tool_calls")
DEEPSEEK_V4_1 = _deepseek("deepseek_v4_1", f"{_TOKEN} ", "calls")
