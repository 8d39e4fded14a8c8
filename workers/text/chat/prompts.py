"""From a checked request to what the engine is asked for. All of this blocks, and runs on a request's own thread."""

import dataclasses
import json
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from workers.contract.options import TextOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError, unsupported
from workers.text.chat import attachments, conversation, infill, upstream
from workers.text.chat.conversation import TemplateInput, Turn
from workers.text.chat.grammar import Demands, Grammars, Rules, SectionGuide
from workers.text.chat.markup import TAUGHT, Markup, Section
from workers.text.chat.reader import Layout
from workers.text.chat.refusals import check_prompt_length
from workers.text.chat.request import ChatRequest, Denoising, Generation, TextRequest
from workers.text.chat.template import MARK, Template
from workers.text.chat.vocabulary import Cancelled, Vocabulary
from workers.text.engine.interface import Engine, Order, Prompt, Sampler

_SAMPLER_FIELDS = {field.name for field in dataclasses.fields(Sampler)}
_IMAGE_SIZES = {"min_pixels", "max_pixels", "resize_shape"}


@dataclass(frozen=True)
class PreparedPrompt:
    request: Generation
    orders: list[Order]  # one for each choice
    layout: Layout
    echo: str = ""


class Planner:
    def __init__(self, engine: Engine, options: TextOptions, spec: LoadSpec, memory: Allowance) -> None:
        self._engine, self._options, self._spec, self._memory = engine, options, spec, memory
        self.vocabulary = Vocabulary(engine.tokenizer, memory)
        self._template = Template(engine, self.vocabulary, options, spec)
        self._end_tokens = engine.end_tokens
        if self._template.markup.is_harmony:
            self._end_tokens |= {self.vocabulary.added["<|call|>"]}
        self._grammars = Grammars(self.vocabulary, engine.vocabulary_size, self._end_tokens, memory)
        chosen = {"temperature": options.temp, "top_p": options.top_p, "top_k": options.top_k, "min_p": options.min_p}
        self._sampling = _checkpoint_sampling(spec.path) if spec.kind == "vlm" else {}
        self._sampling |= {name: value for name, value in chosen.items() if value is not None}

    def chat(self, request: ChatRequest, cancelled: Cancelled) -> PreparedPrompt:
        prompt, section = self.chat_prompt(request, cancelled)
        check_prompt_length(len(prompt.tokens), self._engine.context_tokens)
        markup, schema = self._template.markup_for(request), request.answer_schema
        is_bound = request.must_call or schema is not None or markup.calls is TAUGHT
        can_reason = markup.own_thoughts or markup.is_harmony or section == "reasoning"
        demands = Demands(
            schema,
            request.callable if is_bound or any(function.strict for function in request.callable) else (),
            request.must_call,
            markup.own_thoughts if self._template.variables_for(request)["enable_thinking"] else (),
            request.thinking_budget if can_reason else None,
        )
        tools = [conversation.described(function, markup.calls) for function in request.offered]
        layout = Layout(markup, section, tools, json_text=demands.binds_answer, json_calls=bool(demands.functions))
        is_guided = demands.binds_answer or demands.functions or demands.thinking_budget is not None
        rules = self._grammars.compile(demands, markup, cancelled) if is_guided else None
        return PreparedPrompt(request, self._orders(request, prompt, layout, rules, self._end_tokens), layout)

    def text(self, request: TextRequest, cancelled: Cancelled) -> PreparedPrompt:
        prompt, ends = self.text_prompt(request, cancelled)
        check_prompt_length(len(prompt.tokens), self._engine.context_tokens)
        if max(prompt.tokens) >= (size := self._engine.vocabulary_size):
            raise WorkerError(f"Remove token {max(prompt.tokens)} from the prompt: ids are below {size}.")
        schema = request.answer_schema
        rules = None if schema is None else self._grammars.compile(Demands(schema), None, cancelled)
        echo = request.prompt if request.echo else ""
        echo = echo if isinstance(echo, str) else self._engine.tokenizer.decode(echo)
        return PreparedPrompt(
            request, self._orders(request, prompt, Layout(), rules, self._end_tokens | ends), Layout(), echo
        )

    def text_prompt(self, request: TextRequest, cancelled: Cancelled) -> tuple[Prompt, frozenset[int]]:
        if not isinstance(request.prompt, str):
            return Prompt(request.prompt), frozenset()
        text, ends = request.prompt, frozenset[int]()
        if request.suffix:
            text, ends = infill.prompt(text, request.suffix, self.vocabulary.added)
        context = self._engine.context_tokens
        return Prompt(self.vocabulary.encode(text, context, cancelled, request.add_special_tokens)), ends

    def chat_prompt(self, request: ChatRequest, cancelled: Cancelled) -> tuple[Prompt, Section]:
        """The prompt, and the section of the answer at which it leaves off."""
        template = self._template
        markup, variables = template.markup_for(request), template.variables_for(request)
        talk = conversation.read(request.messages, markup.calls)
        if tools := [conversation.described(function, markup.calls) for function in request.offered]:
            if markup.calls is TAUGHT:
                talk.turns = conversation.with_lesson(talk.turns, tools)
            else:
                variables["tools"] = tools
        talk.turns = conversation.fitted(talk.turns, template.abilities)
        text = self._render(request, talk.turns, variables)
        # With media too, since this refuses an overlong text cheaply, and a processor would tokenize any length.
        context = self._engine.context_tokens
        prompt = Prompt(self.vocabulary.encode(text, context, cancelled, template.lacks_start(text)))
        if any(talk.sources.values()):
            prompt = self._media_prompt(request, talk, variables, cancelled)
        checkpoints = self._checkpoints(talk.turns, variables, text, prompt.tokens, cancelled)
        section = _open_section(request, markup, talk.turns[-1], text)
        return dataclasses.replace(prompt, checkpoints=checkpoints), section

    def _render(self, request: ChatRequest, turns: list[Turn], variables: dict[str, Any]) -> str:
        if request.continue_final_message:
            return self._template.render_unfinished(turns, variables)
        return self._template.render(turns, variables, request.add_generation_prompt)

    def _media_prompt(
        self, request: ChatRequest, talk: TemplateInput, variables: dict[str, Any], cancelled: Cancelled
    ) -> Prompt:
        if self._engine.processor is None:
            as_vlm = "If the model takes them, set `kind: vlm` for it in the registry."
            raise unsupported("images, audio or video", "It reads only text." if self._spec.kind == "vlm" else as_vlm)
        sizes = self._options.model_dump(include=_IMAGE_SIZES, exclude_none=True)
        sizes |= request.model_dump(include=_IMAGE_SIZES, exclude_none=True)
        with attachments.opened(talk.sources, self._spec, self._engine, self._memory, cancelled) as given:
            try:
                frames = upstream.video_frames(self._engine.processor, given.videos) if given.videos else []
            except ValueError:
                raise WorkerError("The video can't be decoded. Send mp4, mov, webm, mkv or avi.") from None
            images, videos = given.images + frames, [] if frames else given.videos
            counts = {"num_images": len(images), "num_audios": len(given.audio), "video": videos or None}
            text = self._render(request, talk.turns, variables | counts)
            with self.vocabulary.lock:
                return self._engine.prepare(text, images, given.audio, videos, **sizes)

    def _checkpoints(
        self, turns: list[Turn], variables: dict[str, Any], text: str, tokens: Sequence[int], cancelled: Cancelled
    ) -> list[int]:
        """Where the system message ends and where the last message does, found with a conversation of one mark."""
        has_system = turns[0]["role"] == "system"
        try:
            sample = self._template.render([*turns[:has_system], {"role": "user", "content": MARK}], variables)
        except WorkerError:
            return []
        head, _, tail = sample.partition(MARK)
        tail = tail[len(tail) - _shared(tail[::-1], reversed(text)) :]
        ends = {len(tokens) - len(self.vocabulary.encode(tail, None, cancelled))}
        if has_system or "tools" in variables:
            start = self.vocabulary.encode(head, None, cancelled, self._template.lacks_start(text))
            ends.add(_shared(start, tokens))
        return sorted(end for end in ends if 0 < end < len(tokens))

    def _orders(
        self, request: Generation, prompt: Prompt, layout: Layout, rules: Rules | None, ends: frozenset[int]
    ) -> list[Order]:
        if rules is not None and (request.ignore_eos or request.stop_token_ids):
            raise unsupported("`ignore_eos` or `stop_token_ids` with a grammar", "Leave them out.")
        sampler = Sampler(**self._sampling | request.model_dump(include=_SAMPLER_FIELDS, exclude_none=True))
        limit = request.max_completion_tokens or request.max_tokens or self._options.max_tokens
        return [
            Order(
                prompt,
                max_tokens=None if limit == -1 else limit,
                sampler=dataclasses.replace(sampler, seed=None if sampler.seed is None else sampler.seed + choice),
                guide=None if rules is None else SectionGuide(rules, layout, self.vocabulary),
                end_tokens=frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else ends),
                alternatives=request.alternatives,
                num_draft_tokens=request.num_draft_tokens,
                denoising=request.model_dump(include=set(Denoising.model_fields), exclude_none=True),
            )
            for choice in range(request.n)
        ]


def _open_section(request: ChatRequest, markup: Markup, last: Turn, text: str) -> Section:
    for start, end in markup.thoughts.items():
        begun = request.continue_final_message and last["content"].lstrip().startswith(start)
        if (begun and end not in last["content"]) or text.rstrip().endswith(start):
            return "reasoning"
    return "text" if request.continue_final_message else markup.first_section


def _shared(first: Iterable[object], second: Iterable[object]) -> int:
    """How many items the two have in common at their start."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _checkpoint_sampling(folder: str) -> dict[str, Any]:
    file = Path(folder, "generation_config.json")
    declared = json.loads(file.read_bytes()) if file.exists() else {}
    if declared.get("do_sample") is False:
        declared["temperature"] = 0.0
    return {name: declared[name] for name in ("temperature", "top_p", "top_k") if declared.get(name) is not None}
