"""From a request to what the engine is asked for: for each choice a prompt, a sampler, a grammar and limits."""

import dataclasses
import json
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.contract.options import TextOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Abandoned, Allowance
from workers.runtime.errors import WorkerError, unsupported
from workers.text.chat.fitting import described
from workers.text.chat.formats import HARMONY, TAUGHT
from workers.text.chat.grammar import Demands, Grammars, Rules, SectionGuide
from workers.text.chat.prompts import Prompts
from workers.text.chat.reader import Layout
from workers.text.chat.refusals import check_prompt_length
from workers.text.chat.request import ChatRequest, Denoising, Generation, TextRequest
from workers.text.chat.vocabulary import Cancelled
from workers.text.engine.interface import Engine, Order, Prompt, Sampler

# Where no request, entry or checkpoint says. Greedy decoding would make thinking models loop.
DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}

_SAMPLER_FIELDS = {field.name for field in dataclasses.fields(Sampler)}
_CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


@dataclass(frozen=True)
class Plan:
    """The choices of one request. Choice `index` answers prompt `index // request.n`."""

    request: Generation
    prompts: Sequence[Prompt]
    order: Callable[[int], Order]  # made when its turn comes, since a request can have thousands
    layout: Layout = dataclasses.field(default_factory=Layout)
    echoes: Sequence[str] = ()
    # Tokens that end a choice though the engine isn't told so, because their log probability is wanted.
    scored_ends: frozenset[int] = frozenset()

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.request.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)


class Planner:
    def __init__(self, engine: Engine, options: TextOptions, spec: LoadSpec, memory: Allowance) -> None:
        self._engine, self._max_tokens = engine, options.max_tokens
        self.prompts = Prompts(engine, options, spec, memory)
        self.vocabulary = self.prompts.vocabulary
        self._end_tokens = engine.end_tokens
        if self.prompts.template.markup.calls is HARMONY:  # some checkpoints leave it out of their end tokens
            self._end_tokens |= {self.vocabulary.added["<|call|>"]}
        self._grammars = Grammars(self.vocabulary, engine.vocabulary_size, self._end_tokens, memory)
        chosen = {"temperature": options.temp, "top_p": options.top_p, "top_k": options.top_k, "min_p": options.min_p}
        self._sampling = DEFAULT_SAMPLING | _checkpoint_sampling(spec.path)
        self._sampling |= {name: value for name, value in chosen.items() if value is not None}

    def chat(self, request: ChatRequest, key: str, cancelled: Cancelled) -> Plan:
        made = self.prompts.chat(request, key, cancelled)
        check_prompt_length(len(made.prompt.tokens), self._engine.context_tokens)
        markup, schema = made.markup, request.answer_schema
        is_bound = request.must_call or schema is not None or markup.calls is TAUGHT
        can_reason = markup.own_thoughts or markup.headers or made.section == "reasoning"
        demands = Demands(
            schema,
            request.callable if is_bound or any(function.strict for function in request.callable) else (),
            request.must_call,
            markup.own_thoughts if is_bound and self.prompts.thinking.is_on(request) else (),
            request.thinking_budget if can_reason else None,
            one_call=request.one_call,
        )
        tools = [described(function) for function in request.offered]
        layout = Layout(markup, made.section, tools, json_text=demands.binds_answer)
        is_guided = demands.binds_answer or demands.functions or demands.thinking_budget is not None
        rules = self._grammars.compile(demands, markup, cancelled) if is_guided else None
        # The plan lasts as long as the answer, and has no more use for the conversation.
        request = request.model_copy(update={"messages": [], "documents": None})
        return self._plan(request, [made.prompt], layout, rules, self._end_tokens)

    def text(self, request: TextRequest, cancelled: Cancelled) -> Plan:
        prompts, size = [], self._engine.vocabulary_size
        for given in request.prompt:
            if cancelled():
                raise Abandoned
            tokens = self.prompts.text(given, request, cancelled)
            check_prompt_length(len(tokens), self._engine.context_tokens)
            if max(tokens) >= size:
                raise WorkerError(f"Remove token {max(tokens)} from the prompt: ids are below {size}.")
            prompts.append(Prompt(array("i", tokens)))  # a ninth of a list's size
        schema = request.answer_schema
        rules = None if schema is None else self._grammars.compile(Demands(schema), None, cancelled)
        ends = self._end_tokens | (self.prompts.gap_ends() if request.suffix else frozenset())
        echoed = request.prompt if request.echo else []
        echoes = [each if isinstance(each, str) else self.vocabulary.decode(each) for each in echoed]
        plan = self._plan(request.model_copy(update={"prompt": []}), prompts, Layout(), rules, ends)
        return dataclasses.replace(plan, echoes=echoes)

    def _plan(
        self, request: Generation, prompts: Sequence[Prompt], layout: Layout, rules: Rules | None, ends: frozenset[int]
    ) -> Plan:
        if rules is not None and (request.ignore_eos or request.stop_token_ids):
            raise unsupported("`ignore_eos` or `stop_token_ids` with a grammar", "Leave them out.")
        sampler = self._sampler(request)
        limits = (request.max_completion_tokens, request.max_tokens, self._max_tokens, -1)
        limit = next(each for each in limits if each is not None)
        ends = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else ends)
        # Those who score a prompt with `max_tokens: 1` cut the last entry off, so the end token must have one too.
        scored_ends = ends if request.echoes_scores and rules is None else frozenset()
        denoising = request.model_dump(include=set(Denoising.model_fields), exclude_none=True)

        def order(index: int) -> Order:
            prompt, choice = prompts[index // request.n], index % request.n
            return Order(
                prompt if isinstance(prompt.tokens, list) else dataclasses.replace(prompt, tokens=list(prompt.tokens)),
                max_tokens=None if limit == -1 else limit,
                sampler=dataclasses.replace(sampler, seed=None if sampler.seed is None else sampler.seed + choice),
                guide=None if rules is None else SectionGuide(rules, layout, self.vocabulary),
                end_tokens=ends - scored_ends,
                alternatives=request.most_alternatives,
                num_draft_tokens=request.num_draft_tokens,
                scores_prompt=request.scores_prompt,
                denoising=denoising,
            )

        return Plan(request, prompts, order, layout, scored_ends=scored_ends)

    def _sampler(self, request: Generation) -> Sampler:
        asked = request.model_dump(include=_SAMPLER_FIELDS, exclude_none=True)
        settings: dict[str, Any] = dict(self._sampling)
        if (settings | asked)["temperature"] == 0:  # greedy means the likeliest token, whatever the checkpoint advises
            settings.pop("repetition_penalty", None)
        return Sampler(**settings | asked)


def _checkpoint_sampling(folder: str) -> dict[str, Any]:
    """What `generation_config.json` says. A value that no request could have is passed over."""
    file = Path(folder, "generation_config.json")
    declared = None
    with suppress(ValueError):
        declared = json.loads(file.read_bytes()) if file.exists() else {}
    if not isinstance(declared, dict):
        raise ValueError(f"{file} is not a JSON object. Correct it or delete it.")
    if declared.get("do_sample") is False:
        declared["temperature"] = 0.0
    sampling: dict[str, Any] = {}
    for name in _CHECKPOINT_FIELDS:
        with suppress(WorkerError):
            sampling |= Generation.read({name: declared.get(name)}).model_dump(include={name}, exclude_none=True)
    return sampling
