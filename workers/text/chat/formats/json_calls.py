"""Calls that are JSON throughout.

Qwen2.5, Qwen3, Granite:  <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
Cohere:  <|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", "parameters": {"a": 1}}]<|END_ACTION|>
"""

from workers.text.chat.formats.base import CallFormat, several
from workers.text.chat.formats.lark import SPACE, Lark, quoted
from workers.text.chat.formats.schema import Schema


class Cohere(CallFormat):
    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        before, after = '{"tool_call_id": "', f'", "tool_name": {quoted(name)}, "parameters": '
        return f'{quoted(before)} /[0-9]{{1,4}}/ {quoted(after)} {lark.json(schema)} "}}"'

    def block_rule(self, lark: Lark, call: str, one_call: bool) -> str:
        indent = r"/[ \n]{1,8}/?"
        calls = several(call, f'"," {indent}', one_call)
        return f'{SPACE} "[" {indent} {calls} {indent} "]" {SPACE} {lark.text(self.end)}'


JSON_TOOLS = CallFormat("json_tools", "<tool_call>", "</tool_call>", (("<tool_call>", "tool_call.name"),))
ERGO = CallFormat("ergo", "<ctrl3>", "<ctrl4>", (("<ctrl3>", "<ctrl4>"),))
COHERE = Cohere("cohere2_moe", "<|START_ACTION|>", "<|END_ACTION|>", (("<|START_ACTION|>",),))
# For a model with no format of its own. The prompt explains it, and a grammar holds the model to it.
TAUGHT = CallFormat("taught", "<tool_call>", "</tool_call>")
