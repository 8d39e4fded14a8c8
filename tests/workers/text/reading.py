"""Helpers for the tests of reading answers."""

import importlib.metadata
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from workers.text.chat.formats import NAMES
from workers.text.chat.markup import Markup
from workers.text.chat.reader import Layout, Reader, Stretch

TEMPLATES = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
FAMILIES = {
    "deepseekv4": "deepseek_v4_1",
    "diffusion_gemma|gemma4": "gemma4",
    "glm|laguna": "glm47",
    "gptoss": "harmony",
    "inkling": "inkling",
    "lfm2$|lfm2_v2|lfm2_2_5": "pythonic",
    "mistral_large|mistral_medium": "mistral",
    "muse": "muse_spark",
    "nemotron|qwen3_[568]|qwen3_coder": "qwen3_coder",
    "qwen2_5(?!_vl)|qwen3": "json_tools",
    "": "taught",
}
FAMILY_OF = {
    file.stem: next(name for pattern, name in FAMILIES.items() if re.match(pattern, file.stem))
    for file in sorted(TEMPLATES.glob("*.jinja"))
    if not file.stem.endswith("_training")
}
# lfm2's lists the tools, but leaves it to the client to write a past call.
CALLING = [template for template, name in FAMILY_OF.items() if name != "taught" and template != "lfm2"]


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list  # each call's name, and its arguments as text

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def markup_of(calls):
    return Markup(calls, {} if calls.headers else {"<think>": "</think>"})


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "It does.", "parameters": parameters}}


def layout_of(calls, tools):
    markup = markup_of(calls)
    return Layout(markup, markup.first_section, tools)


def read(layout, pieces):
    reader = Reader(layout)
    stretches = [each for each in map(reader.feed, pieces) if each != Stretch()] + [reader.feed(b"", last=True)]
    calls = [call["function"] for stretch in stretches for call in stretch.calls]
    return Answer(
        "".join(stretch.reasoning for stretch in stretches),
        "".join(stretch.text for stretch in stretches),
        [(call["name"], call["arguments"]) for call in calls],
    )


def cut_up(text, chance):
    data, longest, at = text.encode(), chance.choice([2, 6, 40]), 0
    while at < len(data):
        yield data[at : (at := at + chance.randint(1, longest))]


def _element(name, content):
    return f"]<]minimax[>[<{name}>{content}]<]minimax[>[</{name.split(' name=')[0]}>"


def _xtml(kind, attributes, content):
    return f"<|open|>{kind}{attributes}<|sep|>{content}<|close|>{kind}<|sep|>"


def written(name, text, function="f"):
    """A call in the format of that name, whose one argument, `v`, is the string `text`."""
    arguments = json.dumps({"v": text})
    call = f'{{"name": {json.dumps(function)}, "arguments": {arguments}}}'
    atem = (
        f'<atem:function_calls>\n<atem:invoke name="{function}">\n<atem:parameter name="v">{text}</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls>"
    )
    glm = "<{0}tool_call>{1}<{0}arg_key>v</{0}arg_key><{0}arg_value>{2}</{0}arg_value></{0}tool_call>".format
    dsml = (
        '<{0}{1}>\n<{0}invoke name="{2}">\n<{0}parameter name="v" string="true">{3}</{0}parameter>\n'
        "</{0}invoke>\n</{0}{1}>"
    ).format
    escaped = function.replace("&", "&amp;").replace('"', "&quot;")
    return {
        "json_tools": f"<tool_call>\n{call}\n</tool_call>",
        "taught": f"<tool_call>\n{call}\n</tool_call>",
        "ergo": f"<ctrl3>{call}<ctrl4>",
        "cohere2_moe": f'<|START_ACTION|>[\n    {{"tool_call_id": "0", "tool_name": {json.dumps(function)}, '
        f'"parameters": {arguments}}}\n]<|END_ACTION|>',
        "mistral": f"[TOOL_CALLS]{function}[ARGS]{arguments}",
        "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{function}:0"
        f"<|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_calls_section_end|>",
        "harmony": f"<|channel|>commentary to=functions.{function} <|constrain|>json<|message|>{arguments}",
        "inkling": f'{function}<|content_invoke_tool_json|>{{"name":{json.dumps(function)},"args":{arguments}}}',
        "pythonic": f"<|tool_call_start|>[{function}(v={text!r})]<|tool_call_end|>",
        "gemma4": f'<|tool_call>call:{function}{{v:<|"|>{text}<|"|>}}<tool_call|>',
        "function_gemma": f"<start_function_call>call:{function}{{v:<escape>{text}<escape>}}<end_function_call>",
        "qwen3_coder": f"<tool_call>\n<function={function}>\n<parameter=v>\n{text}\n</parameter>\n</function>\n"
        "</tool_call>",
        "glm47": glm("", function, text),
        "laguna": glm("", function, text),
        "longcat": glm("longcat_", function, text),
        "minimax_m2": f'<minimax:tool_call>\n<invoke name="{function}">\n<parameter name="v">{text}</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
        "minimax_m3": _element("tool_call", _element(f'invoke name="{function}"', _element("v", text))),
        "atem": atem,
        "muse_spark": f" to={function}<|message|>{atem}",
        "deepseek_v4": dsml("\uff5cDSML\uff5c", "tool_calls", function, text),
        "deepseek_v4_1": dsml("\uff5cDSML\uff5c ", "calls", function, text),
        "kimi_k3": _xtml(
            "tools",
            "",
            _xtml("call", f' tool="{escaped}" index="1"', _xtml("argument", ' key="v" type="string"', text)),
        ),
        "minicpm5": f'<function name="{function}"><param name="v"><![CDATA[{text}]]></param></function>',
    }[name]


@cache
def source(template):
    return (TEMPLATES / f"{template}.jinja").read_text()


def rendered(template, calls):
    """What a model with this real template writes for the calls."""
    past = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": function, "arguments": arguments}}
        for at, (function, arguments) in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": past}]
    prompts, _ = render_jinja_template([messages], chat_template=source(template), bos_token="", eos_token="<EOS>")
    text, calling = prompts[0].partition("QUESTION")[2], NAMES[FAMILY_OF[template]]
    if calling.headers:
        text = text.partition(calling.headers.opener)[2]
        text = re.sub(r"(<\|call\|>|<\|eot\|>|<\|content_model_end_sampling\|>)\s*$", "", text)
    else:
        text = text[text.index(calling.start) : text.rindex(calling.end or "<EOS>") + len(calling.end)]
    return text
