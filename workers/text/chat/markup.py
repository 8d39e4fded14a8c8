"""The markers with which a model sets its reasoning and its tool calls apart from its text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from workers.runtime.errors import WorkerError
from workers.text.chat import formats
from workers.text.chat.formats import TAUGHT, CallFormat
from workers.text.chat.formats.base import Headers, Section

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


@dataclass(frozen=True)
class Markup:
    calls: CallFormat
    thoughts: Mapping[str, str]  # each marker that opens reasoning, and the one that closes it
    wrappers: tuple[str, ...] = ()
    own_thoughts: tuple[str, ...] = ()  # many vocabularies have markers that their model was never taught to use

    @classmethod
    def of_model(
        cls,
        template: str,
        tokens: Collection[str],
        tool_parser: str | None = None,
        thinking_markers: tuple[str | None, str | None] = (None, None),
        in_code: bool = False,
    ) -> "Markup":
        """From a template's source, the added tokens, and what the model's files declare.

        A template that is written `in_code` has no source to tell which markers it uses.
        """

        def is_known(marker: str) -> bool:
            return (marker[: marker.find(">") + 1] or marker) in tokens or marker in template

        calls = formats.detect(template, tokens, tool_parser)
        if calls.headers:
            return cls(calls, {})
        start, end = thinking_markers
        thoughts = {start: end for start, end in THOUGHTS.items() if is_known(start)}
        thoughts = thoughts | ({start: end} if start and end else {}) or {"<think>": "</think>"}
        own = tuple(start for start, end in thoughts.items() if end in template or in_code)
        wrappers = tuple(filter(is_known, WRAPPERS))
        return cls(calls, thoughts, wrappers, own)

    def overridden(self, tool_parser: str | None, thinking_start: str | None, thinking_end: str | None) -> "Markup":
        """A request may name the markers of a model whose own aren't recognised. Headers always are."""
        if tool_parser and tool_parser not in formats.NAMES:
            raise WorkerError(f"Set `tool_parser` to one of {', '.join(sorted(formats.NAMES))}.")
        if self.headers:
            return self
        markup = self
        if tool_parser and tool_parser != self.calls.name:
            # The prompt hasn't begun a header, so Muse's calls are read without one.
            markup = replace(markup, calls=formats.NAMES["atem" if tool_parser == "muse_spark" else tool_parser])
        if thinking_start or thinking_end:
            start = thinking_start or next(iter(self.thoughts))
            thoughts = {start: thinking_end or self.thoughts.get(start, self.thought_end)}
            markup = replace(markup, thoughts=thoughts, own_thoughts=(start,))
        return markup

    @property
    def headers(self) -> Headers | None:
        return self.calls.headers

    @property
    def first_section(self) -> Section:
        return "header" if self.headers else "opening"

    @property
    def thought_end(self) -> str:
        return self.headers.closer if self.headers else self.thoughts[next(iter(self.own_thoughts or self.thoughts))]

    def edges(self, *, calls: bool, json_text: bool = False) -> Edges:
        """For each section, the markers that end it and the section that each one starts. A call ends by itself."""
        call: dict[str, Section] = {self.calls.start: "call"} if calls and self.calls.start else {}
        edges: Edges
        if self.headers:
            closer: dict[str, Section] = {self.headers.closer: "header"}
            # What a header starts is for `Headers.section` to say.
            edges = {"header": dict.fromkeys(self.headers.ends, "opening"), "reasoning": closer, "text": closer | call}
            edges["opening"] = edges["text"]
        else:
            edges = {"reasoning": dict.fromkeys(self.thoughts.values(), "opening")}
            edges["text"] = {**dict.fromkeys(self.wrappers, "text"), **call}
            edges["opening"] = {**dict.fromkeys(self.wrappers, "opening"), **call}
            edges["opening"].update(dict.fromkeys(self.thoughts, "reasoning"))
            if self.calls is not TAUGHT:  # some models go straight from their reasoning to a call
                edges["reasoning"] |= call
        if json_text:  # a marker inside a JSON string is part of the string
            edges["text"] = {}
        return edges
