"""The markers with which a model sets its reasoning and its tool calls apart from its text."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# `opening` is where text could begin and none has yet. `header` is what some models write before each message.
Section = Literal["opening", "text", "reasoning", "call", "header"]
Edges = dict[Section, dict[str, Section]]

THOUGHTS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<longcat_think>": "</longcat_think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|think:start|>": "<|think:end|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",
}
# Some models put these around their text. They are left out of the answer.
WRAPPERS = (
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
# gpt-oss writes messages, each with a header that names its channel and its recipient.
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True)
class CallFormat:
    """`parse(text, tools)` reads what stands between the markers. `end` is empty if the calls end the answer."""

    name: str
    start: str
    end: str
    parse: Callable[[str, Any], Any]


def parse_json(text: str, tools: object = None) -> Any:
    return json.loads(text)


# For a model with no format of its own. The prompt explains it, and a grammar holds the model to it.
TAUGHT = CallFormat("taught", "<tool_call>", "</tool_call>", parse_json)
HARMONY = CallFormat("harmony", "", "", parse_json)


@dataclass(frozen=True)
class Markup:
    calls: CallFormat
    thoughts: Mapping[str, str]  # each marker that opens reasoning, and the one that closes it
    wrappers: tuple[str, ...] = ()
    header_edges: Edges = field(default_factory=dict)  # for a model other than gpt-oss that writes headers
    own_thoughts: tuple[str, ...] = ()  # many vocabularies have markers that their model was never taught to use

    @property
    def is_harmony(self) -> bool:
        return self.calls is HARMONY

    @property
    def first_section(self) -> Section:
        return "header" if self.is_harmony or self.header_edges else "opening"

    @property
    def thought_end(self) -> str:
        return "<|end|>" if self.is_harmony else self.thoughts[next(iter(self.own_thoughts or self.thoughts))]

    def edges(self, *, calls: bool, json_text: bool = False) -> Edges:
        """For each section, the markers that end it and the section that each one starts."""
        edges: Edges = {"opening": {}, "text": {}, "reasoning": {}, "call": {}, "header": {}}
        if self.is_harmony:
            edges["header"]["<|message|>"] = "opening"  # or as `section_after` says
            for section in ("text", "reasoning", "call"):
                edges[section]["<|end|>"] = "header"
        else:
            edges["reasoning"] = dict.fromkeys(self.thoughts.values(), "opening")
            edges["text"] = dict.fromkeys(self.wrappers, "text")
            edges["opening"] = dict.fromkeys(self.wrappers, "opening")
            edges["opening"].update(dict.fromkeys(self.thoughts, "reasoning"))
            if calls:
                edges["text"][self.calls.start] = "call"
                if self.calls is not TAUGHT:  # some models go straight from their reasoning to a call
                    edges["reasoning"][self.calls.start] = "call"
            edges["call"] = {self.calls.end: "opening"} if self.calls.end else {self.calls.start: "call"}
        for source, more in self.header_edges.items():
            edges[source].update(more)
        edges["opening"] = edges["text"] | edges["opening"]
        if json_text:  # a marker inside a JSON string is part of the string
            edges["text"] = {}
        return edges


def recipient(header: str) -> str | None:
    match = _RECIPIENT.search(header)
    return match[1] if match else None


def section_after(header: str, functions: Collection[str]) -> Section:
    """What a gpt-oss message holds. Commentary that is addressed to nobody is for the user to read."""
    if (name := recipient(header)) and (name in functions or (functions and "to=functions." in header)):
        return "call"
    return "reasoning" if "<|channel|>analysis" in header else "opening"


def overlap(text: str, markers: Collection[str]) -> int:
    """How many characters at the end of `text` may be the start of a marker."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        tail = text[at:]
        if any(marker.startswith(tail) for marker in markers):
            return len(tail)
    return 0
