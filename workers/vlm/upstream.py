"""Everything that touches mlx-vlm's server, whose parts are undocumented. A contract test pins what is used here.

Its route functions are called directly. Its web app never runs, so neither do its other routes, which load models,
change settings and join clusters.
"""

import logging
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import orjson
from fastapi import HTTPException
from mlx_vlm import embedding_loader, server, tools, utils
from mlx_vlm.server import anthropic, embeddings, generation, openai, reranking, responses_state, schemas

from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host
from workers.precision import widen
from workers.text import checkpoint
from workers.text.huggingface import govern_remote_code
from workers.text.old_refusals import check_prompt_length, refuse_absurd_prompt, unsupported
from workers.vlm import media
from workers.vlm.request import VlmOptions
from workers.vlm.turn import CURRENT, Abandoned

MAX_STORED_RESPONSE_BYTES = 64 * 2**20

_app: Any = import_module("mlx_vlm.server.app")  # as an attribute of the package, the name means the web app
_MODEL_KINDS = {"vlm": "text_generation", "embedding": "embedding", "rerank": "reranker"}
_PASSED_ON = {"draft_kind", "vision_cache_size", "min_pixels", "max_pixels"}
_PASSED_ON |= {"kv_bits", "kv_group_size", "kv_quant_scheme", "quantized_kv_start"}

embedding_items = embeddings._normalize_input
embed_texts = embeddings._embed
embed_images = embeddings._embed_images
rerank_item = reranking.normalize_item
score_documents = reranking.score_documents
video_source = openai._extract_video_reference


def import_architecture(architecture: str) -> None:
    # Which kind will be loaded isn't known here, and an embedding model may have a module of its own.
    for name in {architecture, embedding_loader.EMBEDDING_MODEL_REMAPPING.get(architecture, architecture)}:
        with suppress(ImportError):  # the load will say that it is unknown, unless the model brings its own code
            import_module(f"mlx_vlm.models.{utils.get_model_type({'model_type': name})}")


def load(spec: LoadSpec, adapter_path: str | None = None) -> tuple[Any, Any, Any]:
    """The model, its processor and its config."""
    refusals = govern_remote_code(spec.trust_remote_code, checkpoint.text_config(spec.path))
    generation.get_trust_remote_code = _app.get_trust_remote_code = lambda: spec.trust_remote_code
    logging.getLogger("mlx_vlm.server").addFilter(_is_news)
    try:
        loaded: tuple[Any, Any, Any] = _app.get_cached_model(
            spec.path, adapter_path, model_kind=_MODEL_KINDS[spec.kind]
        )
    except HTTPException as error:
        raise (refusals[0] if refusals else ValueError(error.detail)) from error
    # Every route gets its model from here, so no field of a request can load another.
    server.get_cached_model = lambda *_, **__: loaded
    return loaded


def load_generator(spec: LoadSpec, host: Host, options: VlmOptions) -> "Generator":
    settings = options.model_dump(include=_PASSED_ON, exclude_none=True)
    cache_bytes = checkpoint.prompt_cache_bytes(spec.path, options.prompt_cache_bytes)
    settings |= {
        "draft_model": checkpoint.local_folder("draft_model", options.draft_model),
        "apc_enabled": cache_bytes > 0,
        "apc_memory_max_gb": cache_bytes / 2**30,
        "apc_memory_reserve_gb": 0.0,  # the router keeps the reserve; this one would refuse requests on a full machine
        "apc_disk_enabled": False,  # it would keep prompts in the user's home folder
        "token_queue_timeout": None,  # the router has the stall clock
    }
    for name, value in settings.items():
        setattr(_app.runtime.config, name, value)
    _app.ResponseGenerator = partial(Generator, spec, host, options)
    anthropic.traceback = SimpleNamespace(print_exc=lambda: anthropic.logger.exception("A request failed."))
    load(spec, checkpoint.local_folder("adapter_path", options.adapter_path))
    generator: Generator = _app.runtime.response_generator
    host.on_stop(generator.end)
    return generator


def _is_news(record: logging.LogRecord) -> bool:
    """mlx-vlm logs a traceback for every bad request and every client that leaves."""
    if (turn := CURRENT.get(None)) is None:
        return True
    return record.levelno >= logging.ERROR and turn.submitted and not (turn.refusal or turn.cancelled)


async def call_route(path: str, body: dict[str, Any]) -> Any:
    """A pydantic model, a dict, or one of Starlette's responses."""

    async def json() -> dict[str, Any]:
        return body

    request = SimpleNamespace(json=json, headers={})
    if path == "/v1/chat/completions":
        return await openai.chat_completions_endpoint(schemas.ChatRequest(**body), request)
    if path.startswith("/v1/responses"):
        schemas.OpenAIRequest(**body)  # raises with the field's name, where the route would quote the input
        _trim_stored_responses()
    route = {
        "/v1/responses": openai.responses_endpoint,
        "/v1/responses/input_tokens": openai.responses_input_tokens_endpoint,
        "/v1/messages": anthropic.anthropic_messages_endpoint,
        "/v1/messages/count_tokens": anthropic.anthropic_count_tokens_endpoint,
    }[path]
    return await route(request)


_stored_bytes: dict[str, int] = {}


def _trim_stored_responses() -> None:
    """mlx-vlm bounds their number only, and each keeps its images."""
    store = responses_state.response_store
    with responses_state.response_store_lock:
        sizes = {key: _stored_bytes.get(key) or len(orjson.dumps(item.input_items)) for key, item in store.items()}
        total_bytes = sum(sizes.values())
        for key in list(sizes)[:-1]:
            if total_bytes > MAX_STORED_RESPONSE_BYTES:
                total_bytes -= sizes.pop(key)
                del store[key]
    _stored_bytes.clear()
    _stored_bytes.update(sizes)


class Generator(generation.ResponseGenerator):  # type: ignore[misc]
    """mlx-vlm's batching thread. Every route's prompts and media pass through it, so the checks are here."""

    def __init__(self, spec: LoadSpec, host: Host, options: VlmOptions, **settings: Any) -> None:
        self._spec, self._host = spec, host
        self._file_config = checkpoint.text_config(spec.path)
        self.context_tokens = options.context_length or checkpoint.context_tokens(self._file_config)
        step_tokens = checkpoint.prefill_step_tokens(options.prefill_step_size)
        super().__init__(**settings | {"prefill_step_size": step_tokens, "top_logprobs_k": 20})

    def tool_call_end(self, parser: str | None) -> str | None:
        """The marker that closes this model's tool calls; empty if there is none, and None if it makes no calls."""
        name = tools._infer_tool_parser_from_processor(self.processor, override=parser)
        return str(tools.load_tool_module(name).tool_call_end or "") if name else None

    def end(self) -> None:
        if not self._stop:
            self.stop_and_join(timeout=1)

    # These run on a request's own thread.

    def generate(self, prompt: str, images: Any = None, audio: Any = None, args: Any = None, **more: Any) -> Any:
        turn = CURRENT.get()
        turn.submitted = True
        args.seed, args.min_p = turn.request.seed, turn.request.min_p  # it would seed every answer with 0
        args.turn = turn
        context, source = super().generate(prompt, images, audio, args, **more)
        turn.admit(source)
        markers = args.thinking_start_token, args.thinking_end_token
        opened = responses_state.prompt_has_open_thinking(prompt, args.enable_thinking, *markers)
        return context, self._reported(turn.tokens(responses_state.ThinkingStreamState(opened, *markers)))

    def _reported(self, tokens: Iterator[Any]) -> Iterator[Any]:
        for token in tokens:
            self._host.progress()  # a diffusion model takes no batch steps
            yield token

    def _preprocess_request(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super()._preprocess_request(*args, **kwargs)
        with CURRENT.get().keeping_refusal():
            check_prompt_length(inputs["input_ids"].size, self.context_tokens)
        return inputs

    def _cpu_preprocess(
        self, prompt: str, images: Any = None, audio: Any = None, videos: Any = None, **more: Any
    ) -> Any:
        with CURRENT.get().keeping_refusal():
            refuse_absurd_prompt(len(prompt), self.context_tokens)
            return self._checked_inputs(prompt, images, audio, videos, more)

    def _checked_inputs(self, prompt: str, images: Any, audio: Any, videos: Any, more: dict[str, Any]) -> Any:
        images = images and [media.image(source, self._spec) for source in images]
        audio = audio and [media.audio(source, self._spec) for source in audio]
        if audio and len(audio) > 1 and not getattr(self.processor, "supports_multiple_audio", False):
            raise unsupported("several audio clips", "Join them into one.")
        text_only = self.processor is self.tokenizer and not hasattr(self.processor, "image_processor")
        if text_only and (images or audio or videos):
            raise unsupported("images, audio or video", "The model reads only text.")
        try:
            inputs = super()._cpu_preprocess(prompt, images, audio, videos, **more)
        except Exception as error:
            raise ApiError(f"Correct the prompt or its media. The model can't take them: {error}") from None
        # A processor drops what its model has no use for.
        if audio and not any(word in name for name in inputs for word in ("audio", "features", "sound")):
            raise unsupported("audio", "Transcribe it with an `stt` model first.")
        return inputs

    # These run on the generation thread.

    def _initialize_model(self) -> None:
        super()._initialize_model()
        models = [model for model in (self.model, self.draft_model) if model is not None]
        if self._spec.float32:
            for model in models:
                widen(model)
        mx.eval([model.parameters() for model in models])
        self.vocabulary_size: int = self._file_config.get("vocab_size") or len(self.tokenizer)

    def _run(self) -> None:
        try:
            super()._run()
        except BaseException as error:
            if not self._host.stopping.is_set():
                traceback.print_exc()
            self._host.fail(f"the generation thread died: {type(error).__name__}: {error}")

    def _start_batch_request(self, request: Any, batch: Any, active: Any) -> Any:
        if request.args.turn.cancelled:
            raise Abandoned
        if self.context_tokens is not None:
            request.args.max_tokens = min(request.args.max_tokens, self.context_tokens - request.prompt_tokens)
        return super()._start_batch_request(request, batch, active)

    def _step(self, *args: Any) -> None:
        if self._host.stopping.is_set():
            raise SystemExit  # asked to stop, mlx-vlm would first finish every answer
        super()._step(*args)
        self._host.progress()

    def _make_sampler(self, args: Any) -> Callable[[Any], Any] | None:
        sampler: Callable[[Any], Any] | None = super()._make_sampler(args)
        if sampler is None or args.seed is not None:
            return sampler
        return partial(sampler)  # hides the methods that draw from a fixed seed

    def _make_logits_processors(self, args: Any, input_ids: Any = None) -> Any:
        processors = super()._make_logits_processors(args, input_ids)
        if args.min_p and args.temperature:  # mlx-vlm's server reads the field, but never applies it
            floor = math.log(args.min_p)
            processors.append(lambda _, logits: mx.where(logits < logits.max() + floor, -mx.inf, logits))
        return processors
