"""The calls of the Muse models, whose messages each have a header that names the recipient.

 to=self<|message|>Reasoning.<|eom|><|start|>assistant to=f<|message|><atem:function_calls>
<atem:invoke name="f">
<atem:parameter name="a">text</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

from dataclasses import replace

from workers.text.chat.formats.base import Headers, Section, Tools
from workers.text.chat.formats.lark import Lark
from workers.text.chat.formats.tags import Tag, Tagged

_START = "<atem:function_calls>"


class Recipients(Headers):
    opener, ends, closer = "<|start|>assistant", ("<|message|>", _START), "<|eom|>"

    def section(self, header: str, tools: Tools) -> Section:
        if tools and header.endswith(_START):
            return "call"
        return "reasoning" if header.endswith("to=self<|message|>") else "opening"

    def rule(self, lark: Lark, section: Section, name: str = "") -> str:
        recipient = {"reasoning": "self", "text": "user"}.get(section, name)
        return lark.text(f" to={recipient}<|message|>")


ATEM = Tagged(
    "atem",
    _START,
    "</atem:function_calls>",
    ((_START,),),
    call=Tag("<atem:invoke name=", "</atem:invoke>"),
    argument=Tag("<atem:parameter name=", "</atem:parameter>"),
)
MUSE = replace(ATEM, name="muse_spark", signs=((_START, "<|eom|>"),), headers=Recipients())
