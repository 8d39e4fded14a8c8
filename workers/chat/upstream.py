"""Everything that touches mlx-lm's server, whose classes are undocumented. A contract test pins what is used here.

Its generation thread does the work: it takes `(queue, request, arguments)` and puts on that queue a context, then
prompt progress, then tokens, then None. Its HTTP handler isn't used, since it can't tell that a client has left.
"""

import argparse
import asyncio
import threading
import traceback
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import server, tokenizer_utils, utils
from mlx_lm.models.cache import LRUPromptCache
from transformers import AutoTokenizer

from workers.chat.request import ChatOptions, ChatRequest, TextRequest
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host
from workers.precision import widen
from workers.text import checkpoint
from workers.text.fields import read_options
from workers.text.huggingface import govern_remote_code
from workers.text.old_refusals import check_prompt_length, unsupported

_PENALTY_PARTS = ("penalty", "context_size")

# mlx-lm's name for the model that it was started with. No name from a request ever reaches it.
_ONLY_MODEL = server.ModelDescription(model="default_model", draft="default_model", adapter=None)


def import_architecture(architecture: str) -> None:
    with suppress(ValueError):  # the load will say that it is unknown, unless the model brings its own code
        utils._get_classes({"model_type": architecture})


class _VocabularyOnce:
    """In place of AutoTokenizer. mlx-lm copies out the whole vocabulary three times, each to look up a few tokens."""

    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(*args, **kwargs)
        tokenizer.get_vocab = cache(tokenizer.get_vocab)
        return tokenizer


def _load_tokenizer(*args: Any) -> Any:
    tokenizer_utils.AutoTokenizer = _VocabularyOnce
    wrapper = utils.load_tokenizer(*args)
    vars(wrapper._tokenizer).pop("get_vocab", None)
    return wrapper


def _load_overlapped(
    spec: LoadSpec,
    path: str,
    adapter_path: str | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    return_config: bool = False,
    **_: object,
) -> tuple[Any, ...]:
    """In place of `mlx_lm.load`. The tokenizer takes as long as a small model's weights, which need no Python."""
    model, config = utils.load_model(Path(path), lazy=True, trust_remote_code=spec.trust_remote_code)
    if adapter_path is not None:
        model = utils.load_adapters(model, adapter_path)
        model.eval()
    if spec.float32:
        model.set_dtype(mx.float32, lambda dtype: dtype in (mx.float16, mx.bfloat16))
    with ThreadPoolExecutor(1) as thread:
        tokenizer = thread.submit(_load_tokenizer, path, tokenizer_config, config.get("eos_token_id"))
        mx.eval(model.parameters())
    if spec.float32:
        widen(model)  # what isn't a parameter
    return (model, tokenizer.result(), config) if return_config else (model, tokenizer.result())


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float
    alternatives: list[tuple[int, float]]
    finish_reason: str | None


class _Abandoned(Exception):
    pass


@dataclass(eq=False)
class Job:
    """One request, in the place of the queue that the generation thread answers on."""

    host: Host
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    inbox: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    context: Any = None
    cancelled: bool = False
    alone: bool = False  # not in a batch, so an exception ends only this request

    @property
    def unwanted(self) -> bool:
        return self.cancelled or self.host.stopping.is_set()

    def put(self, item: object) -> None:
        if isinstance(item, server.GenerationContext):
            self.context = item
        if not self.unwanted:
            self.host.progress()
            self.loop.call_soon_threadsafe(self.inbox.put_nowait, item)
        elif self.alone and isinstance(item, tuple):
            raise _Abandoned  # outside a batch, mlx-lm looks at the stop flag only once the prompt is done
        elif self.context is not None:
            self.context.stop()

    async def tokens(self) -> AsyncGenerator[Token | None, None]:
        """Each token of the answer, after a None for each step through the prompt."""
        while (item := await self.inbox.get()) is not None:
            if isinstance(item, Exception):
                raise item
            if isinstance(item, tuple):
                yield None
            elif isinstance(item, server.Response):
                likely = sorted(((top["id"], top["logprob"]) for top in item.top_tokens), key=lambda top: -top[1])
                yield Token(item.token, item.text, item.logprob, likely, item.finish_reason)

    async def start(self) -> None:
        if isinstance(first := await self.inbox.get(), Exception):
            raise first

    @property
    def prompt(self) -> list[int]:
        return list(self.context.prompt)

    @property
    def cached_tokens(self) -> int:
        return max(0, int(self.context.prompt_cache_count))


class Markup:
    """Tells an answer's reasoning, text and tool calls apart, by the model's own markers."""

    def __init__(self, job: Job, tools: list[dict[str, Any]]) -> None:
        self._machine = job.context.text_sm
        self._state = self._machine.make_state(job.context.initial_state)
        self._parse = server.ToolCallFormatter(job.context.tool_parser, tools) if tools else None

    def split(self, text: str, last: bool) -> list[tuple[str, str]]:
        """Pairs of `reasoning`, `normal` or `tool`, and text."""
        self._state, segments = self._machine.split(self._state, text)
        if last:
            self._state, held, section = self._machine.flush(self._state)
            segments.append((section, held))
        return list(segments)

    def calls(self, text: str) -> list[dict[str, Any]]:
        """The calls in a `tool` section; none if it is malformed or no tool was offered."""
        try:
            return list(self._parse([text])) if self._parse else []
        except Exception:  # each parser has its own way to fail
            return []


class _PromptCache(LRUPromptCache):  # type: ignore[misc]
    def fetch_nearest_cache(self, model: object, tokens: list[int]) -> tuple[Any, list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if rest:
            return cache, rest
        # A prompt that is cached whole leaves no token to feed the model, which kills the generation thread.
        cache, rest = super().fetch_nearest_cache(model, tokens[:-1]) if len(tokens) > 1 else (None, [])
        return cache, [*rest, tokens[-1]]


class Engine(server.ResponseGenerator):  # type: ignore[misc]
    """Constructing it loads the model, on the generation thread, since MLX binds its streams to a thread."""

    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self.options = read_options(ChatOptions, spec.options, spec.kind)
        self._spec, self._host = spec, host
        self._config = checkpoint.text_config(spec.path)
        self.context_tokens = self.options.context_length or checkpoint.context_tokens(self._config)
        self._loaded: Future[None] = Future()
        govern_remote_code(spec.trust_remote_code, self._config)
        cache_bytes = checkpoint.prompt_cache_bytes(spec.path, self.options.prompt_cache_bytes)
        super().__init__(server.ModelProvider(self._flags()), _PromptCache(self.options.prompt_cache_size, cache_bytes))
        self._loaded.result()
        host.on_stop(self._end)

    def submit(self, request: ChatRequest | TextRequest) -> Job:
        request = request.made_safe(self.vocabulary_size)
        if isinstance(request, ChatRequest):
            if request.offered_tools and not self.tokenizer.has_tool_calling:
                raise unsupported("`tools`", "mlx-lm knows no tool-call format for this model: use another model.")
            messages = [message.for_template() for message in request.messages]
            work = server.CompletionRequest("chat", "", messages, request.offered_tools or None, request.role_mapping)
        else:
            work = server.CompletionRequest("text", request.prompt, [], None, None)
        job = Job(self._host)
        self.requests.put((job, work, self._arguments(request)))
        return job

    def _flags(self) -> argparse.Namespace:
        options = self.options
        flags = options.model_dump() | {
            "model": self._spec.path,
            "adapter_path": checkpoint.local_folder("adapter_path", options.adapter_path),
            "draft_model": checkpoint.local_folder("draft_model", options.draft_model),
            "trust_remote_code": self._spec.trust_remote_code,
            "pipeline": False,
            "use_default_chat_template": False,
            "prefill_step_size": checkpoint.prefill_step_tokens(options.prefill_step_size),
            # Given this, mlx-lm takes running requests out of the same allowance. The cache keeps its own bound.
            "prompt_cache_bytes": None,
        }
        return argparse.Namespace(**flags)

    def _arguments(self, request: ChatRequest | TextRequest) -> Any:
        def given(name: str, default: float) -> Any:
            return default if getattr(request, name) is None else getattr(request, name)

        options = self.options
        penalties = {f"{name}_{part}" for name in ("repetition", "presence", "frequency") for part in _PENALTY_PARTS}
        return server.GenerationArguments(
            model=_ONLY_MODEL,
            sampling=server.SamplingArguments(
                temperature=given("temperature", options.temp),
                top_p=given("top_p", options.top_p),
                top_k=given("top_k", options.top_k if options.top_k < self.vocabulary_size else 0),
                min_p=given("min_p", options.min_p),
                xtc_probability=request.xtc_probability,
                xtc_threshold=request.xtc_threshold,
            ),
            logits=server.LogitsProcessorArguments(request.logit_bias, **request.model_dump(include=penalties)),
            stop_words=[],  # mlx-lm cuts them from the text, but stops only where the tokens match too
            max_tokens=request.max_completion_tokens or request.max_tokens or options.max_tokens,
            num_draft_tokens=given("num_draft_tokens", options.num_draft_tokens),
            logprobs=request.alternatives is not None,
            top_logprobs=min(request.alternatives or 0, self.vocabulary_size),
            seed=request.seed,
            chat_template_kwargs=request.template_variables if isinstance(request, ChatRequest) else None,
        )

    def _end(self) -> None:
        self._stop = True
        self.requests.put(None)  # wakes the thread if it is idle
        if threading.current_thread() is not self._generation_thread:
            self._generation_thread.join(1)

    # The rest runs on the generation thread.

    def _run_generate(self) -> None:
        try:
            self._load()
        except BaseException as error:
            self._loaded.set_exception(error)
            return
        self._loaded.set_result(None)
        # One step a turn. mlx-lm's half a second would delay each arrival and departure by as much.
        self._time_budget = range(1)
        try:
            self._generate()
        except BaseException as error:
            traceback.print_exc()
            self._host.fail(f"the generation thread died: {type(error).__name__}: {error}")

    def _load(self) -> None:
        provider = self.model_provider
        server.load = partial(_load_overlapped, self._spec)
        provider.load_default()
        self.tokenizer = provider.tokenizer
        self.vocabulary_size: int = self._config.get("vocab_size") or len(self.tokenizer)
        # Many models have more outputs than tokens, and one of those would kill the thread in this detokenizer.
        if isinstance(detokenizer := self.tokenizer._detokenizer, tokenizer_utils.SPMStreamingDetokenizer):
            detokenizer.tokenmap += [b""] * (self.vocabulary_size - len(detokenizer.tokenmap))

    def _next_request(self, timeout: float | None = None) -> Any:
        while (request := super()._next_request(timeout)) is not None and request[0].unwanted:
            timeout = None
        return request

    def _serve_single(self, request: Any, stream: Any) -> None:
        request[0].alone = True
        super()._serve_single(request, stream)

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        """The last step whose exception goes to the client instead of killing the thread, so the prompt's checks."""
        if isinstance(request.prompt, list):
            result = request.prompt, [request.prompt], ["assistant"], "normal", None
        else:
            try:
                result = super()._tokenize(tokenizer, request, args)
            except Exception as error:
                raise ApiError(f"Correct the messages. The model's chat template can't use them: {error}") from None
        prompt = result[0]
        check_prompt_length(len(prompt), self.context_tokens)
        if max(prompt) >= self.vocabulary_size:
            raise ApiError(f"Remove token {max(prompt)} from the prompt: ids are below {self.vocabulary_size}.")
        if self.context_tokens is not None:
            args.max_tokens = min(args.max_tokens, self.context_tokens - len(prompt))
        return result

    def _log_cache_stats(self) -> None:
        """Logging from here would install a handler on the root logger, for a line on every request."""
