"""From a request to its prompt. All of this blocks, and runs on the request's own thread."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from workers.contract.options import TextOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Allowance, NeverFits
from workers.runtime.errors import WorkerError, unsupported
from workers.text.chat import checkpoints
from workers.text.chat.attachments import Attachments, give_some_up
from workers.text.chat.conversation import Attachment, Conversation, Turn, as_parts, joined, media_in, with_texts
from workers.text.chat.fitting import Fitter, Tool, described
from workers.text.chat.formats.base import Section
from workers.text.chat.markup import Markup
from workers.text.chat.request import ChatRequest, TextRequest
from workers.text.chat.template import Template, Unusable
from workers.text.chat.thinking import Thinking
from workers.text.chat.vocabulary import CHARACTERS_PER_TOKEN, Cancelled, Vocabulary, tokenizing_bytes
from workers.text.engine.interface import Engine, Prompt

SCHEMA_NOTE = "Give your final answer as JSON that follows this schema:"
# A template makes a few copies of its text, in which one emoji takes every character to four bytes.
RENDERING_BYTES_PER_CHARACTER = 16
SMALL_CHARACTERS = 2**18  # not worth asking for

_IMAGE_SIZES = {"min_pixels", "max_pixels", "resize_shape"}
# The markers with which each family of code models fills in the middle, and the prompt that they make.
_GAP_FORMS = {
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"): "{0}{before}{1}{after}{2}",  # Qwen, Granite, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"): "{0}{before}{1}{after}{2}",  # StarCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"): "{0}{before}{1}{after}{2}",  # noqa: RUF001 (DeepSeek)
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"): "{0}{before}{1}{after}{2}",  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"): "{0} {before}{1}{after}{2}",  # Code Llama
    ("[PREFIX]", "[SUFFIX]"): "{1}{after}{0}{before}",  # Codestral
}
# A chat model's own end token closes a turn. It ends a gap with one of these.
_GAP_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "▁<EOT>"),
)


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    markup: Markup
    section: Section  # of the answer, at which the prompt leaves off


class Prompts:
    def __init__(self, engine: Engine, options: TextOptions, spec: LoadSpec, memory: Allowance) -> None:
        self._engine, self._options, self._memory = engine, options, memory
        self.vocabulary = Vocabulary(engine.tokenizer, memory)
        self.template = Template(engine, self.vocabulary, options)
        self.thinking = Thinking(self.template)
        self._fitter = Fitter(self.template)
        self._checkpoints = checkpoints.Checkpoints(self.template, self._fitter)
        self._attachments = Attachments(spec, engine, memory)

    def text(self, prompt: str | list[int], request: TextRequest, cancelled: Cancelled) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        if request.suffix:
            markers, form = _gap_form(self.vocabulary.added)
            prompt = form.format(*markers, before=prompt, after=request.suffix)
        return self.vocabulary.encode(prompt, self._engine.context_tokens, cancelled, request.add_special_tokens)

    def gap_ends(self) -> frozenset[int]:
        """The further tokens that end an answer which fills in the middle."""
        added = self.vocabulary.added
        return frozenset(added[marker] for marker in (*_gap_form(added)[0], *_GAP_ENDS) if marker in added)

    def chat(self, request: ChatRequest, key: str, cancelled: Cancelled) -> ChatPrompt:
        conversation = Conversation(request)
        media = self._attachments.sort_out(conversation.attachments, key, cancelled)
        draft = _Draft(request, conversation, self.template, self._fitter, self.thinking.variables(request))
        concessions = draft.concessions(media)
        while True:
            try:
                text, with_media = self._rendered(draft, media, cancelled)
                break
            except (Unusable, NeverFits):
                if not next(concessions, False):
                    raise
        prompt = self._with_checkpoints(draft, text, with_media, cancelled)
        return ChatPrompt(prompt, draft.markup, _open_section(request, draft.markup, draft.turns[-1], text))

    def _rendered(self, draft: "_Draft", media: list[Attachment], cancelled: Cancelled) -> tuple[str, Prompt | None]:
        """The prompt's text, and with media what the model's processor makes of it."""
        context, had_media = self._engine.context_tokens, bool(media)
        draft.renew()
        texts = [part.get("text", "") for turn in draft.turns for part in as_parts(turn["content"])]
        if context is not None and sum(map(len, texts)) > context * CHARACTERS_PER_TOKEN:
            self.vocabulary.check_fits("".join(texts), context, cancelled)  # a huge one isn't even rendered
        characters = len(repr((draft.turns, draft.variables)))
        work_bytes = characters * RENDERING_BYTES_PER_CHARACTER
        room: AbstractContextManager[object] = nullcontext()
        if media:
            room = self._attachments.decoded(media, work_bytes + tokenizing_bytes(characters, context), cancelled)
        elif characters > SMALL_CHARACTERS:
            room = self._memory.hold(work_bytes, cancelled)
        with room:
            if had_media:
                draft.renew()
            fitted = draft.fitted(draft.turns)
            text = draft.render_fitted(fitted)
            if not media:
                return text, None
            self.vocabulary.check_fits(text, context, cancelled)  # a processor would tokenize any length
            sizes = self._options.model_dump(include=_IMAGE_SIZES, exclude_none=True)
            sizes |= draft.request.model_dump(include=_IMAGE_SIZES, exclude_none=True)
            try:
                with self.vocabulary.lock:
                    items = (media_in(fitted, medium) for medium in ("image", "audio", "video"))
                    return text, self._engine.prepare(text, *items, **sizes)
            except WorkerError as error:
                raise Unusable(str(error), error.code, error.status) from None

    def _with_checkpoints(self, draft: "_Draft", text: str, with_media: Prompt | None, cancelled: Cancelled) -> Prompt:
        vocabulary, context = self.vocabulary, self._engine.context_tokens
        adds_start = self.template.lacks_start(text)
        tokens, ends = vocabulary.encode_with_ends(text, context, cancelled, adds_start)
        prompt = with_media or Prompt(tokens)
        if context is not None and len(prompt.tokens) >= context:
            return prompt
        places = self._checkpoints.in_text(text, draft.turns, draft.render, draft.variables, draft.ending)
        if ends is None:
            tokens, ends = vocabulary.encode_in_pieces(text, places, cancelled)
        counts = checkpoints.in_tokens(places, tokens, ends, vocabulary.markers)
        if tokens is not prompt.tokens:
            counts = checkpoints.moved(counts, tokens, prompt.tokens)
        # The last token is always read again, for its logits.
        counts = sorted({min(count, len(prompt.tokens) - 1) for count in counts})
        return Prompt(prompt.tokens, prompt.media, [count for count in counts if count > 0])


class _Draft:
    """One request's conversation on its way to the template. It gets plainer for as long as the model fails on it."""

    def __init__(
        self,
        request: ChatRequest,
        conversation: Conversation,
        template: Template,
        fitter: Fitter,
        variables: dict[str, Any],
    ) -> None:
        self.request, self.conversation, self.variables = request, conversation, variables
        self._template, self._fitter = template, fitter
        self.markup = template.markup.overridden(
            request.tool_parser, request.thinking_start_token, request.thinking_end_token
        )
        self._tools: list[Tool] = [described(function) for function in request.offered]
        self._is_defused = False
        self._note = _schema_note(request)
        self.turns: list[Turn] = []

    @property
    def ending(self) -> str | None:
        """What `Checkpoints` needs to know of the prompt's end."""
        opens_answer = self.request.add_generation_prompt and not self.request.continue_final_message
        return "message" if self._note else "opening" if opens_answer else None

    def renew(self) -> None:
        """Take in what stands for the attachments now."""
        turns = self.conversation.turns()
        if self._is_defused:
            turns = [with_texts(turn, self._fitter.defused) for turn in turns]
        self.turns, tools = self._fitter.with_tools(turns, self._tools, self.markup)
        if tools:
            self.variables["tools"] = tools

    def concessions(self, media: list[Attachment]) -> Iterator[bool]:
        """Each step makes one change that could help, the most harmless first."""
        if "tools" in self.variables and (plainer := list(map(self._fitter.renderable, self._tools))) != self._tools:
            self._tools = plainer
            yield True
        if any(with_texts(turn, self._fitter.defused) != turn for turn in self.turns):
            self._is_defused = True
            yield True
        while give_some_up(media):
            yield True

    def fitted(self, turns: list[Turn]) -> list[Turn]:
        is_continued = self.request.continue_final_message and turns[-1]["role"] == "assistant"
        if self._note:
            # At the very end, the schema changes nothing of what earlier requests left in the cache.
            last = turns[-1]
            if last["role"] == "assistant":
                turns = [*turns, {"role": "user", "content": self._note}]
            else:
                turns = [*turns[:-1], last | {"content": joined([last["content"], self._note])}]
        return self._fitter.fit(turns, self.markup, is_continued)

    def render_fitted(self, turns: list[Turn]) -> str:
        if self.request.continue_final_message and turns[-1]["role"] == "assistant":
            return self._template.render_unfinished(turns, self.variables)
        return self._template.render(turns, self.variables, self.request.add_generation_prompt)

    def render(self, turns: list[Turn]) -> str:
        return self.render_fitted(self.fitted(turns))


def _schema_note(request: ChatRequest) -> str:
    schema, wanted = request.answer_schema, request.response_format
    if wanted is None or schema is None or request.must_call:
        return ""
    purpose = wanted.json_schema.description if wanted.json_schema else ""
    if schema == {"type": "object"} and not purpose:
        return ""
    return "\n".join(filter(None, [SCHEMA_NOTE, purpose, json.dumps(schema, ensure_ascii=False)]))


def _open_section(request: ChatRequest, markup: Markup, last: Turn, text: str) -> Section:
    for start, end in markup.thoughts.items():
        begun = request.continue_final_message and last["content"].lstrip().startswith(start)
        if (begun and end not in last["content"]) or text.rstrip().endswith(start):
            return "reasoning"
    return "text" if request.continue_final_message else markup.first_section


def _gap_form(added: Mapping[str, int]) -> tuple[tuple[str, ...], str]:
    for markers, form in _GAP_FORMS.items():
        if all(marker in added for marker in markers):
            return markers, form
    raise unsupported("`suffix`", "Its tokenizer has no fill-in-the-middle tokens: use a code model.")
