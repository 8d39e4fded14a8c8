"""Holding an answer to a schema, a forced call or a reasoning budget, with llguidance.

Each section of an answer has a grammar of its own, or none. A `SectionGuide` reads the answer as it is made, and takes
up the next grammar at each marker, so reasoning and free text cost nothing and no token of theirs is ruled out.
"""

import re
import string
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from workers.runtime.allowance import Abandoned, Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat.formats import CallFormat
from workers.text.chat.formats.base import Headers, Tools
from workers.text.chat.formats.cursor import Cursor, Mismatch
from workers.text.chat.formats.lark import ANYTHING, SPACE, Lark, either, quoted
from workers.text.chat.markup import Markup
from workers.text.chat.reader import Layout, Reader
from workers.text.chat.request import Function
from workers.text.chat.schemas import Schemas, checked_size_bytes
from workers.text.chat.token_index import INDEX_BYTES_PER_TOKEN, build_index
from workers.text.chat.vocabulary import Cancelled, Vocabulary

# What compiling takes at worst, as for thousands of optional properties. A small schema isn't worth asking for.
WORK_BYTES_PER_BYTE = 1000
SMALL_SCHEMA_BYTES = 16 * 2**10
# Each key that may come next is a few of the parser's items, and an object may have thousands.
LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, max_lexer_states=50_000, verbose_errors=False)

# What stands before and after a marker that a sentence only mentions.
_BEFORE_MENTION = frozenset(" `'\"(*")
_AFTER_MENTION = (*"`'\"),.*", *(f" {letter}" for letter in string.ascii_lowercase))


class _TooLargeTogether(WorkerError):
    """One of llguidance's grammars holds about 65,000 symbols, and all of a request's functions share one."""


@dataclass(frozen=True)
class Demands:
    schema: dict[str, Any] | None = None  # of the text
    functions: Sequence[Function] = ()  # those that may be called, if calls are held to a grammar
    must_call: bool = False
    thoughts: Sequence[str] = ()  # the markers with which the model may still begin to reason
    thinking_budget: int | None = None
    one_call: bool = False

    @property
    def binds_answer(self) -> bool:
        return self.must_call or self.schema is not None


@dataclass(frozen=True)
class Rules:
    """One request's grammars, by the place in the answer at which each applies."""

    matchers: Mapping[str, LLMatcher]
    unended: Any  # the mask where no grammar applies: every token but those that end the answer, or None for all
    thinking_budget: int | None
    index: LLTokenizer


class Grammars:
    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: frozenset[int], memory: Allowance) -> None:
        self._vocabulary, self._size, self._end_tokens, self._memory = vocabulary, size, end_tokens, memory
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(self, demands: Demands, markup: Markup | None, cancelled: Cancelled) -> Rules:
        """It blocks. Raises `WorkerError` for a schema that can't be compiled, or that nothing can satisfy.

        llguidance can't be interrupted, so it is given one schema at a time, and `cancelled` is asked in between.
        """
        size_bytes = checked_size_bytes([demands.schema, *(function.parameters for function in demands.functions)])
        self._build_index(cancelled)
        is_large = size_bytes > SMALL_SCHEMA_BYTES
        with self._memory.hold(size_bytes * WORK_BYTES_PER_BYTE, cancelled) if is_large else nullcontext():
            with suppress(_TooLargeTogether):
                return self._compile(demands, markup, cancelled)
            any_object = {"parameters": {"type": "object"}}
            functions = [each if each.strict else each.model_copy(update=any_object) for each in demands.functions]
            return self._compile(replace(demands, functions=functions), markup, cancelled)

    def _compile(self, demands: Demands, markup: Markup | None, cancelled: Cancelled) -> Rules:
        assert self._index is not None
        schemas = Schemas(lambda grammar: _why_not(self._matcher(grammar, cancelled)), self._pieces)
        text = schemas.of_answer(demands.schema) if demands.schema is not None and not demands.must_call else None
        if markup is None:
            rules = {"text": f"{SPACE} {text}"}
        else:
            rules = _call_rules(demands, markup.calls, schemas)
            if demands.binds_answer:
                rules |= _opening_rules(demands, markup, text, schemas.lark)
            if demands.binds_answer and markup.headers:
                rules |= _header_rules(demands, markup.headers, schemas.lark)
            if demands.thinking_budget is not None:
                rules["budget"] = schemas.lark.text(markup.thought_end)
        compiled = {rule: self._matcher(schemas.grammar(rule), cancelled) for rule in set(rules.values())}
        if any(matcher.is_error() for matcher in compiled.values()):  # each schema has compiled by itself
            message = "The request's schemas are too large to enforce together. Send fewer or smaller ones."
            raise _TooLargeTogether(message, "invalid_schema")
        matchers = {place: compiled[rule] for place, rule in rules.items()}
        return Rules(matchers, self._unended() if demands.binds_answer else None, demands.thinking_budget, self._index)

    def _build_index(self, cancelled: Cancelled) -> None:
        """On first use, since it takes a second and most workers never need it."""
        if self._index is not None:
            return
        with self._memory.hold(self._size * INDEX_BYTES_PER_TOKEN, cancelled), self._lock:
            if self._index is None:
                self._index = build_index(self._vocabulary, self._size, self._end_tokens)

    def _matcher(self, grammar: str, cancelled: Cancelled) -> LLMatcher:
        assert self._index is not None
        if cancelled():
            raise Abandoned
        return LLMatcher(self._index, grammar, log_level=0, limits=LIMITS)

    def _pieces(self, text: str) -> list[str | int]:
        """A text's plain stretches, and the numbers of the special tokens between them."""
        added = self._vocabulary.added
        return [added[piece] if at % 2 else piece for at, piece in enumerate(self._special.split(text)) if piece]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        assert self._index is not None
        names = [name for name, token in self._vocabulary.added.items() if self._index.is_special_token(token)]
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    def _unended(self) -> Any:
        allowed = np.ones(-(-self._size // 32) * 32, bool)
        allowed[[token for token in self._end_tokens if token < self._size]] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)


def _call_rules(demands: Demands, calls: CallFormat, schemas: Schemas) -> dict[str, str]:
    rules = {function.name: schemas.of_call(function, calls) for function in demands.functions}
    if calls.headers and calls.headers.names_function:
        return {f"call {name}": rule for name, (rule, _) in rules.items()}
    blocks = []
    if own := [rule for rule, is_own in rules.values() if is_own]:
        blocks.append(calls.block_rule(schemas.lark, either(own), demands.one_call))
    if as_json := [rule for rule, is_own in rules.values() if not is_own]:
        blocks.append(f"{either(as_json)} {schemas.lark.text(calls.end)}")
    if not blocks:
        return {}
    # Only what the parser fails on at once, so that no call escapes the grammar this way.
    mentions = [quoted(text) for text in _AFTER_MENTION if _is_no_call(text, calls, demands.functions)]
    return {"call": either(blocks)} | ({"mention": f"{either(mentions)} {ANYTHING}"} if mentions else {})


def _is_no_call(text: str, calls: CallFormat, functions: Sequence[Function]) -> bool:
    cursor = Cursor()
    cursor.add(text)
    try:
        next(calls.read(cursor, Tools([{"function": {"name": function.name}} for function in functions])))
    except Mismatch:
        return True
    return False


def _opening_rules(demands: Demands, markup: Markup, text: str | None, lark: Lark) -> dict[str, str]:
    call = [lark.text(markup.calls.start)] if demands.functions and markup.calls.start else []
    rules = {}
    if answers := [*call, *filter(None, [text])]:
        rules["opening"] = f"{SPACE} {either([*answers, *map(lark.text, demands.thoughts)])}"
        rules["opening after reasoning"] = f"{SPACE} {either(answers)}"
    if markup.headers:
        rules["opening after call"] = f"({lark.text(markup.headers.closer)})?"
    elif call:
        rules["opening after call"] = f"({SPACE} {call[0]})?"
    return rules


def _header_rules(demands: Demands, headers: Headers, lark: Lark) -> dict[str, str]:
    calls = [headers.rule(lark, "call", function.name) for function in demands.functions]
    answers = calls + ([] if demands.must_call else [headers.rule(lark, "text")])
    opener = lark.text(headers.opener)
    return {
        "header": either([*answers, headers.rule(lark, "reasoning")]),
        "header after reasoning": f"{opener} {either(answers)}",
        "header after call": f"({opener} {either(answers[: len(calls) or 1])})?",
    }


class SectionGuide:
    """The engine's `Guide` for one answer."""

    def __init__(self, rules: Rules, layout: Layout, vocabulary: Vocabulary) -> None:
        self._rules, self._vocabulary = rules, vocabulary
        self._reader = Reader(layout)
        self._reasoning_tokens = 0
        self._may_be_mention = False
        self._matcher = self._for_section()

    def allowed(self) -> Any:
        budget = self._rules.thinking_budget
        is_reasoning = self._reader.section == "reasoning"
        if is_reasoning and self._matcher is None and budget is not None and self._reasoning_tokens >= budget:
            self._matcher = self._fresh("budget")
        if self._matcher is None:
            return self._rules.unended
        if self._may_be_mention and (mention := self._fresh("mention")):
            return _mask(self._matcher) | _mask(mention)
        return _mask(self._matcher)

    def advance(self, token: int) -> None:
        reader, was_free, self._may_be_mention = self._reader, self._may_be_mention, False
        sections_begun = reader.sections_begun
        self._reasoning_tokens += reader.section == "reasoning"
        reader.feed(self._vocabulary.bytes_of(token))
        if reader.sections_begun != sections_begun:
            self._matcher = self._for_section()
            if self._matcher is not None and reader.section == "call":
                self._begin_call(self._matcher)
        elif self._matcher is not None:
            if was_free and not self._matcher.validate_tokens([token]):
                return  # a lone space, which settles nothing
            self._matcher.consume_token(token)
            _check(self._matcher)

    def _begin_call(self, matcher: LLMatcher) -> None:
        """The token that ended the marker may have gone on into the call. If it can't, the grammar starts behind it."""
        begun = self._reader.call_so_far
        self._may_be_mention = not begun and self._reader.last_character in _BEFORE_MENTION
        tokens = self._rules.index.tokenize_str(begun) if begun else []
        if tokens and matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)

    def _for_section(self) -> LLMatcher | None:
        section, after = self._reader.section, self._reader.after
        return self._fresh(f"{section} {self._reader.recipient}", f"{section} after {after}", section)

    def _fresh(self, *places: str) -> LLMatcher | None:
        matchers = self._rules.matchers
        return next((matchers[place].deep_copy() for place in places if place in matchers), None)


def _mask(matcher: LLMatcher) -> Any:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
    _check(matcher)
    return mask


def _why_not(matcher: LLMatcher) -> str:
    if matcher.is_error():
        return _reason(matcher)
    matcher.compute_bitmask()
    return "no value satisfies it" if matcher.is_error() else ""


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its place in a grammar that the client never saw."""
    message = re.split(r"\n\s+\d+ \| |\n<non-verbose|<backtrace>", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", message).split())[:300]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise WorkerError(f"The request's schema can't be followed: {_reason(matcher)}. Simplify it.", "invalid_schema")
