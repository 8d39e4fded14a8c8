"""The engine as the chat API sees it. MLX binds its streams to a thread, so one thread loads the model and runs it."""

import dataclasses
import json
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError
from workers.runtime.folders import plain_folder
from workers.runtime.host import Host
from workers.text import checkpoint
from workers.text.chat.refusals import check_prompt_length
from workers.text.engine import caches
from workers.text.engine.backend import Backend
from workers.text.engine.costs import Costs, PartCost
from workers.text.engine.floor import Floor
from workers.text.engine.headroom import Headroom
from workers.text.engine.interface import EngineSettings, Event, Failed, Order, Prompt, Running
from workers.text.engine.job import Job
from workers.text.engine.loop import Loop
from workers.text.engine.prompts import PromptCache
from workers.text.engine.store import SavedPrompts, identity_of
from workers.text.huggingface import govern_remote_code

_LIBRARIES = ("mlx.core", "mlx_lm", "transformers", "tokenizers")
_MEDIA_LIBRARIES = ("mlx_vlm", "PIL")


class ThreadedEngine:
    """Constructing it loads the model."""

    def __init__(
        self,
        spec: LoadSpec,
        host: Host,
        settings: EngineSettings,
        make_backend: Callable[[LoadSpec, EngineSettings], Backend],
    ) -> None:
        self._spec, self._host = spec, host
        self._settings = dataclasses.replace(
            settings,
            adapter_path=checkpoint.local_folder("adapter_path", settings.adapter_path),
            draft_model=checkpoint.local_folder("draft_model", settings.draft_model),
        )
        self.config = json.loads(Path(spec.path, "config.json").read_bytes())
        self.context_tokens = settings.context_length or checkpoint.context_tokens(checkpoint.text_config(spec.path))
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(make_backend, loaded), name="inference", daemon=True)
        self._thread.start()
        loaded.result()
        post = self._loop.post
        host.on("save", lambda seconds: post(partial(self._loop.save, time.monotonic() + seconds)))
        host.on("forget", lambda: post(self._loop.forget))
        host.memory.on_short = lambda: post(self._loop.shed)
        host.on_stop(self._stop)

    def prepare(
        self, text: str, images: Sequence[Any] = (), audio: Sequence[Any] = (), videos: Sequence[str] = (), **sizes: Any
    ) -> Prompt:
        return self._backend.prepare(text, images, audio, videos, sizes)

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        return self._backend.preparing_bytes(images, audio, videos)

    def submit(self, order: Order, deliver: Callable[[Event], None]) -> Running:
        backend = self._backend
        try:
            self._check(order)
            backend.check(order)
        except WorkerError as error:
            self._loop.post(partial(deliver, Failed(error)))
            return _Refused()
        job = Job(order, deliver, self._host, self.end_tokens, self.context_tokens)
        job.key = backend.key_of(order.prompt) if self._floor.prompts.most_bytes else None
        job.is_alone |= not backend.can_batch
        self._loop.post(partial(self._floor.waiting.append, job))
        return job

    def _check(self, order: Order) -> None:
        tokens, size = order.prompt.tokens, self.vocabulary_size
        check_prompt_length(len(tokens), self.context_tokens)
        # A processor may mark the place of an image with an id that is no token's.
        if order.prompt.media is None and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = max(tokens) if max(tokens) >= size else min(tokens)
            raise WorkerError(f"Remove token {wrong} from the prompt: ids are below {size}.")
        if not all(0 <= token < size for token in order.sampler.logit_bias):
            raise WorkerError(f"`logit_bias` takes this model's own token ids, which are below {size}.")

    def _stop(self) -> None:
        self._loop.post(lambda: None)
        if mx.metal.is_available() and threading.current_thread() is not self._thread:
            self._thread.join(1)  # a step that is under way holds memory that must be unwired

    def _run(self, make_backend: Callable[[LoadSpec, EngineSettings], Backend], loaded: Future[None]) -> None:
        try:
            self._load(make_backend)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._loop.run()
        except BaseException as error:
            traceback.print_exc()
            self._host.fail(f"the inference thread died: {type(error).__name__}: {error}")

    def _load(self, make_backend: Callable[[LoadSpec, EngineSettings], Backend]) -> None:
        spec, settings = self._spec, self._settings
        refusals = govern_remote_code(spec.trust_remote_code, checkpoint.text_config(spec.path))
        identity, before_bytes = self._identity(), mx.get_active_memory()
        adapter, draft = self._plain(settings.adapter_path), self._plain(settings.draft_model)
        try:
            self._backend = backend = make_backend(
                dataclasses.replace(spec, path=str(plain_folder(spec.path, spec))),
                dataclasses.replace(settings, adapter_path=adapter, draft_model=draft),
            )
        except Exception as error:
            if refusals:
                raise refusals[0] from error
            raise
        self.tokenizer, self.processor, self.end_tokens = backend.tokenizer, backend.processor, backend.end_tokens
        weights_bytes = mx.get_active_memory() - before_bytes
        cache_bytes = (
            0 if backend.is_solitary else checkpoint.prompt_cache_bytes(spec.path, settings.prompt_cache_bytes)
        )
        store = None
        # If the files changed during the load, there is no telling which of them were read.
        if spec.prompt_store and cache_bytes and identity == self._identity():
            store = SavedPrompts(Path(spec.prompt_store), spec.prompt_store_bytes, identity, self._host.send)
        prompts = PromptCache(settings.prompt_cache_size, cache_bytes, store)
        step_tokens = checkpoint.prefill_step_tokens(settings.prefill_step_size)
        costs = self._costs()
        room = Headroom(self._host.memory, prompts, weights_bytes)
        self._floor = Floor(self._host, backend, costs, prompts, room, step_tokens, weights_bytes)
        self._loop = Loop(self._floor)

    def _plain(self, folder: str | None) -> str | None:
        return folder and str(plain_folder(folder, self._spec))

    def _costs(self) -> Costs:
        backend, layers = self._backend, self._backend.new_cache()
        logits = backend.trace(layers)
        self.vocabulary_size: int = logits.shape[-1]
        plain = [PartCost.of(part) for part in caches.parts(layers)]
        if self._settings.kv_bits is not None:
            backend.quantize(layers)
        quantized = [PartCost.of(part) for part in caches.parts(layers)]
        return Costs(self.config, logits, plain, quantized, backend.quantized_from)

    def _identity(self) -> str:
        spec, settings = self._spec, self._settings
        libraries = _LIBRARIES + (_MEDIA_LIBRARIES if spec.kind == "vlm" else ())
        versions = [import_module(name).__version__ for name in libraries]
        quantizing = [settings.kv_bits, settings.kv_group_size, settings.kv_quant_scheme, settings.quantized_kv_start]
        folders = [spec.path, settings.adapter_path, settings.draft_model]
        facts = [spec.kind, spec.float32, mx.metal.is_available(), versions, quantizing, list(map(bool, folders))]
        return identity_of(filter(None, folders), facts)


class _Refused:
    def cancel(self) -> None:
        """It never began."""
