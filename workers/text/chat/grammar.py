"""Holding an answer to a schema, a forced call or a reasoning budget, with llguidance.

Each section of an answer has a grammar of its own, or none. A `SectionGuide` reads the answer as it is made, and takes
up the next grammar at each marker, so reasoning and free text cost nothing and no token of theirs is ruled out.
"""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat.markup import Markup, recipient
from workers.text.chat.reader import Layout, Reader
from workers.text.chat.request import Function
from workers.text.chat.schemas import Schemas, checked_size_bytes
from workers.text.chat.token_index import INDEX_BYTES_PER_TOKEN, build_index
from workers.text.chat.vocabulary import Cancelled, Vocabulary

# What llguidance takes at worst to compile a schema. A small one isn't worth asking for.
WORK_BYTES_PER_BYTE = 400
SMALL_SCHEMA_BYTES = 16 * 2**10
LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)

_SPACE = r"/[ \n]{1,4}/?"


@dataclass(frozen=True)
class Demands:
    schema: dict[str, Any] | None = None  # of the text
    functions: Sequence[Function] = ()  # those that may be called, if calls are held to a grammar
    must_call: bool = False
    thoughts: Sequence[str] = ()  # the markers with which the model may still begin to reason
    thinking_budget: int | None = None

    @property
    def binds_answer(self) -> bool:
        return self.must_call or self.schema is not None


@dataclass(frozen=True)
class Rules:
    """One request's grammars, by the place in the answer at which each applies."""

    matchers: Mapping[str, LLMatcher]
    unended: Any  # the mask where no grammar applies: every token but those that end the answer, or None for all
    thinking_budget: int | None


class Grammars:
    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: frozenset[int], memory: Allowance) -> None:
        self._vocabulary, self._size, self._end_tokens, self._memory = vocabulary, size, end_tokens, memory
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(self, demands: Demands, markup: Markup | None, cancelled: Cancelled) -> Rules:
        """It blocks. Raises `WorkerError` for a schema that can't be compiled, or that nothing can satisfy."""
        size_bytes = checked_size_bytes([demands.schema, *(function.parameters for function in demands.functions)])
        self._build_index(cancelled)
        is_large = size_bytes > SMALL_SCHEMA_BYTES
        with self._memory.hold(size_bytes * WORK_BYTES_PER_BYTE, cancelled) if is_large else nullcontext():
            return self._compile(demands, markup)

    def _compile(self, demands: Demands, markup: Markup | None) -> Rules:
        schemas = Schemas(self._why_not)
        text = schemas.of_answer(demands.schema) if demands.schema is not None and not demands.must_call else None
        arguments = {each.name: schemas.of_arguments(each, demands.must_call) for each in demands.functions}
        if markup is None:
            rules = {"text": f"{_SPACE} {text}"}
        elif markup.is_harmony:
            rules = self._harmony_rules(demands, text, arguments)
        else:
            rules = self._marker_rules(demands, text, arguments, markup)
        if demands.thinking_budget is not None and markup is not None:
            rules["budget"] = self._marker(markup.thought_end)
        matchers = {place: self._matcher(rule) for place, rule in rules.items()}
        for matcher in matchers.values():
            _check(matcher)
        return Rules(matchers, self._unended() if demands.binds_answer else None, demands.thinking_budget)

    def _marker_rules(
        self, demands: Demands, text: str | None, arguments: dict[str, str], markup: Markup
    ) -> dict[str, str]:
        rules = {}
        call = [self._marker(markup.calls.start)] if arguments else []
        if arguments:
            calls = [
                f'{_literal(f"""{{"name": {_literal(name)}, "arguments": """)} {schema} "}}"'
                for name, schema in arguments.items()
            ]
            end = f"{_SPACE} {self._marker(markup.calls.end)}" if markup.calls.end else f"({call[0]})?"
            rules["call"] = f"{_SPACE} {_any(calls)} {end}"
        if demands.binds_answer:
            answers = call + ([text] if text else [])
            rules["opening"] = f"{_SPACE} {_any(answers + [self._marker(start) for start in demands.thoughts])}"
            rules["opening after reasoning"] = f"{_SPACE} {_any(answers)}"
            if call:
                rules["opening after call"] = f"({_SPACE} {call[0]})?"
        return rules

    def _harmony_rules(self, demands: Demands, text: str | None, arguments: dict[str, str]) -> dict[str, str]:
        if odd := [name for name in arguments if recipient(f"to=functions.{name}") != name]:
            raise WorkerError(f"Rename the function {odd[0]!r}: this model can't call a name with a space or a `<`.")
        rules = {f"call {name}": schema for name, schema in arguments.items()}
        if demands.binds_answer:
            channel, message = self._marker("<|channel|>"), self._marker("<|message|>")
            constrain = self._marker("<|constrain|>")
            as_json = f'(" json" | " "? {constrain} "json")?'
            headers = [f'{channel} "final" {as_json}'] if text else []
            for name in arguments:
                to = _literal(f" to=functions.{name}")
                headers += [f'{channel} "commentary" {to} {as_json}', f'{to} {channel} "commentary" {as_json}']
            rules["header"] = f"""{_any([*headers, f'{channel} "analysis"'])} {message}"""
            rules["header after reasoning"] = f"{self._marker('<|start|>assistant')} {_any(headers)} {message}"
            if text:
                rules["opening"] = rules["opening after reasoning"] = f"{_SPACE} {text}"
        return rules

    def _build_index(self, cancelled: Cancelled) -> None:
        """On first use, since it takes a second and most workers never need it."""
        if self._index is not None:
            return
        with self._memory.hold(self._size * INDEX_BYTES_PER_TOKEN, cancelled), self._lock:
            if self._index is None:
                self._index = build_index(self._vocabulary, self._size, self._end_tokens)

    def _matcher(self, rule: str) -> LLMatcher:
        assert self._index is not None
        return LLMatcher(self._index, f"start: {rule}", log_level=0, limits=LIMITS)

    def _why_not(self, rule: str) -> str:
        matcher = self._matcher(rule)
        if not matcher.is_error():
            matcher.compute_bitmask()
            return "no value satisfies it" if matcher.is_error() else ""
        return _reason(matcher)

    def _marker(self, marker: str) -> str:
        """In a grammar, a special token is named by its number. Its text would match only other tokens."""
        assert self._index is not None
        added = self._vocabulary.added
        special = [name for name in added if name in marker and self._index.is_special_token(added[name])]
        pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", marker) if special else [marker]
        return " ".join(f"<[{added[piece]}]>" if piece in special else _literal(piece) for piece in pieces if piece)

    def _unended(self) -> Any:
        allowed = np.ones(-(-self._size // 32) * 32, bool)
        allowed[[token for token in self._end_tokens if token < self._size]] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)


class SectionGuide:
    """The engine's `Guide` for one answer."""

    def __init__(self, rules: Rules, layout: Layout, vocabulary: Vocabulary) -> None:
        self._rules, self._vocabulary = rules, vocabulary
        self._reader = Reader(layout)
        self._after = ""
        self._reasoning_tokens = 0
        self._matcher = self._for_section()

    def allowed(self) -> Any:
        budget = self._rules.thinking_budget
        is_reasoning = self._reader.section == "reasoning"
        if is_reasoning and self._matcher is None and budget is not None and self._reasoning_tokens >= budget:
            self._matcher = self._fresh("budget")
        if self._matcher is None:
            return self._rules.unended
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        _check(self._matcher)
        return mask

    def advance(self, token: int) -> None:
        if self._matcher is not None:
            self._matcher.consume_token(token)
            _check(self._matcher)
        reader = self._reader
        section, markers_seen = reader.section, reader.markers_seen
        self._reasoning_tokens += section == "reasoning"
        reader.feed(self._vocabulary.bytes_of(token))
        if reader.markers_seen != markers_seen:
            if section in ("reasoning", "call"):
                self._after = f" after {section}"
            self._matcher = self._for_section()

    def _for_section(self) -> LLMatcher | None:
        section = self._reader.section
        return self._fresh(f"{section} {recipient(self._reader.header)}", section + self._after, section)

    def _fresh(self, *places: str) -> LLMatcher | None:
        matchers = self._rules.matchers
        return next((matchers[place].deep_copy() for place in places if place in matchers), None)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any(rules: Sequence[str]) -> str:
    return f"({' | '.join(rules)})"


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its place in a grammar that the client never saw."""
    message = re.split(r"\n\s+\d+ \| |\n<non-verbose", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", message).split())[:300]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise WorkerError(f"The request's schema can't be followed: {_reason(matcher)}. Simplify it.", "invalid_schema")
