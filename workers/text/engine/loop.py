"""The engine as the chat API sees it: it loads the model, takes orders, and plans and runs one step after another."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.contract.adapters import BadAdapter, describe_for, when_written
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError
from workers.runtime.folders import plain_folder
from workers.runtime.host import Host
from workers.runtime.inference import InferenceThread
from workers.text import checkpoint
from workers.text.chat.refusals import check_prompt_length
from workers.text.engine import planner
from workers.text.engine.adapters import Adapters
from workers.text.engine.backend import Backend
from workers.text.engine.batch import Batches
from workers.text.engine.cache.layout import Layout
from workers.text.engine.cache.store import Store, identity_of
from workers.text.engine.cache.tree import PromptCache, Rules, Trail
from workers.text.engine.charge import Charge
from workers.text.engine.costs import Costs
from workers.text.engine.interface import EngineSettings, Event, Order, Prompt, Running
from workers.text.engine.jobs import Job, Jobs
from workers.text.engine.runner import Runner
from workers.text.engine.sampling import Chooser
from workers.text.huggingface import govern_remote_code

# The router waits for room that it has asked for, so what isn't on disk by then is lost.
SHED_SECONDS = 3.0
# While it answers, a worker spends this share of its time on writing reused blocks.
WRITING_SHARE = 0.05

_LIBRARIES = {"chat": ("mlx_lm",), "vlm": ("mlx_vlm", "PIL")}

Loader = Callable[[LoadSpec, EngineSettings], Backend]


class Loop:
    """Constructing it loads the model. Its public methods may be called from any thread."""

    def __init__(self, spec: LoadSpec, host: Host, settings: EngineSettings, load: Loader) -> None:
        self._spec, self._host = spec, host
        adapter_path = _local_folder("adapter_path", settings.adapter_path)
        self._default_adapter = adapter_path if adapter_path and _shares_batch(adapter_path, spec) else None
        self._settings = dataclasses.replace(
            settings,
            adapter_path=None if self._default_adapter else adapter_path,  # the library builds this into the model
            draft_model=_local_folder("draft_model", settings.draft_model),
            # Progress is reported, and a departed client noticed, only between steps, so on a CPU they must be short.
            prefill_step_size=settings.prefill_step_size or (2048 if mx.metal.is_available() else 128),
        )
        self.config = json.loads(Path(spec.path, "config.json").read_bytes())
        self._text_config = checkpoint.text_config(spec.path)
        self.context_tokens = settings.context_length or checkpoint.context_tokens(self._text_config)
        self._jobs, self._write_at = Jobs(), 0.0
        self._thread = thread = InferenceThread(host)
        thread.load(partial(self._load, load))
        thread.run(self._step, self._rest)
        host.on("save", lambda seconds: thread.post(partial(self._save, time.monotonic() + seconds)))
        host.on("shed", lambda bytes: thread.post(partial(self._give_back, bytes)))
        host.on("forget", lambda: thread.post(self._forget))
        host.memory.on_short = lambda: thread.post(self._shed_for_holds)

    def prepare(
        self, text: str, images: Sequence[Any] = (), audio: Sequence[Any] = (), videos: Sequence[str] = (), **sizes: Any
    ) -> Prompt:
        return self._backend.prepare(text, images, audio, videos, sizes)

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        return self._backend.preparing_bytes(images, audio, videos)

    def adapter(self, folder: str, cancelled: Callable[[], bool]) -> Any:
        if folder and self._settings.adapter_path:
            raise WorkerError("The model's adapter_path can't be taken off for another adapter.", "bad_adapter", 502)
        chosen = folder or self._default_adapter
        return self._adapters.get(Path(chosen), cancelled) if chosen else None

    def submit(self, order: Order, deliver: Callable[[Event], None]) -> Running:
        end_tokens = self.end_tokens if order.end_tokens is None else order.end_tokens
        job = Job(order, deliver, end_tokens, self.context_tokens)
        try:
            self._check(order)
        except WorkerError as error:
            self._thread.post(partial(job.fail, error))
            return job
        job.chooser = Chooser(order, end_tokens)
        # In a batch the last digits of the logits depend on the other rows, and a seed must repeat its answer.
        job.is_alone = not self._backend.can_batch or (order.sampler.seed is not None and not job.chooser.is_greedy)
        if self._is_caching and (codes := self._backend.codes_of(order.prompt)) is not None:
            job.trail = Trail(
                f"{order.key} {order.adapter.digest}" if order.adapter else order.key, codes, order.prompt.checkpoints
            )
        self._thread.post(lambda: self._jobs.add(job, time.monotonic()))
        return job

    def _step(self) -> bool:
        if not (self._jobs.waiting or self._jobs.reading or self._jobs.batches):
            return False
        room = self._charge.room()
        plan = self._planner.plan(self._jobs, self._cache, room, time.monotonic())
        if self._charge.prepare(plan, room):
            self._runner.run(plan.step)
            if isinstance(plan.step, planner.Answer | planner.Wait):
                self._write_ahead()
        return True

    def _write_ahead(self) -> None:
        is_due = self._cache.has_unwritten and (began_at := time.monotonic()) >= self._write_at
        if is_due and all(job.generated_tokens for job in self._jobs.running):  # a first token doesn't wait for it
            self._cache.write_ahead()
            self._write_at = began_at + (time.monotonic() - began_at) / WRITING_SHARE

    def _rest(self) -> None:
        self._charge.rest()
        self._write_while_idle()

    def _write_while_idle(self) -> None:
        """One piece at a time, so that whatever else is posted comes between."""
        if self._cache.has_unwritten and not (self._jobs.waiting or self._jobs.running):
            self._cache.write_ahead()
            self._thread.post(self._write_while_idle)

    def _save(self, deadline: float) -> None:
        # An answer that has just ended at a stop string still has its state.
        self._runner.release(tuple(job for job in self._jobs.running if job.is_over or job.is_cancelled))
        self._host.send("saved", **dataclasses.asdict(self._cache.save(deadline)))

    def _give_back(self, size_bytes: float) -> None:
        before_bytes = self._host.memory.count_cached()
        self._runner.shed(size_bytes, seconds=SHED_SECONDS)
        if self._jobs.waiting or self._jobs.running:
            self._charge.give_back(before_bytes - self._host.memory.count_cached())
        else:
            self._charge.rest()

    def _shed_for_holds(self) -> None:
        """Work outside the engine, such as decoding an image, is short of memory."""
        if self._host.memory.count_cached() and (short_bytes := self._host.memory.hold_short_bytes) > 0:
            self._runner.shed(short_bytes)

    def _forget(self) -> None:
        for job in (*self._jobs.running, *(each for each in self._jobs.waiting if each.is_admitted)):
            job.trail = None  # or it would bring back what it went on from
        self._backend.drop_features()
        self._cache.forget()

    def _check(self, order: Order) -> None:
        tokens, size = order.prompt.tokens, self.vocabulary_size
        check_prompt_length(len(tokens), self.context_tokens)
        # A processor may mark the place of an image with an id that is no token's.
        if order.prompt.media is None and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = max(tokens) if max(tokens) >= size else min(tokens)
            raise WorkerError(f"Remove token {wrong} from the prompt: ids are below {size}.")
        if not all(0 <= token < size for token in order.sampler.logit_bias):
            raise WorkerError(f"`logit_bias` takes this model's own token ids, which are below {size}.")
        self._backend.check(order)

    def _too_large(self, job: Job, room_bytes: float) -> WorkerError:
        count, most_bytes = job.prompt_tokens, self._host.memory.most_bytes
        fitting = self._planner.fitting_tokens(job, room_bytes)
        advice = "Shorten it or send smaller media" if job.order.prompt.media else "Shorten it"
        needed_bytes = most_bytes - room_bytes + self._planner.estimates.least_bytes(job, count) / planner.SAFE_SHARE
        return WorkerError(
            f"The prompt has {count} tokens, and there is memory for {fitting}. Reading it would take the model to "
            f"{needed_bytes / 1e6:,.0f} MB, and the most that it can get is {most_bytes / 1e6:,.0f} MB. "
            f"{advice}, or raise memory_budget or the model's memory_limit.",
            "context_length_exceeded",
            fields={"prompt_tokens": count, "context_length": fitting},
        )

    def _load(self, load: Loader) -> None:
        spec, settings, identity = self._spec, self._settings, self._identity()
        refusals = govern_remote_code(spec.trust_remote_code, self._text_config)
        adapter, draft = (
            each and str(plain_folder(each, spec)) for each in (settings.adapter_path, settings.draft_model)
        )
        plain_spec = dataclasses.replace(spec, path=str(plain_folder(spec.path, spec)))
        plain_settings = dataclasses.replace(settings, adapter_path=adapter, draft_model=draft)

        def load_again() -> Backend:
            if self._identity() != identity:
                raise RuntimeError("the model's files changed while an answer was set aside")
            return load(plain_spec, plain_settings)

        try:
            self._backend = backend = load(plain_spec, plain_settings)
        except Exception as error:
            if refusals:
                raise refusals[0] from error
            raise
        backend.load_again = load_again
        self.tokenizer, self.processor, self.end_tokens = backend.tokenizer, backend.processor, backend.end_tokens
        self._is_caching = not backend.is_solitary and 0 not in (
            settings.prompt_cache_bytes,
            settings.prompt_cache_size,
        )
        # If the files changed during the load, there is no telling which of them were read.
        self._assemble(identity, is_saving=self._is_caching and identity == self._identity())

    def _assemble(self, identity: str, is_saving: bool) -> None:
        spec, settings, host, backend = self._spec, self._settings, self._host, self._backend
        logits, plain, quantized = backend.examples()
        self.vocabulary_size: int = logits.shape[-1]
        layout, batches = Layout(plain, quantized), Batches(backend)
        self._adapters = adapters = Adapters(backend.language, host.memory, self._jobs)
        costs = Costs(self.config, backend, batches, adapters, logits, layout.part_sizes)
        store = None
        if is_saving and spec.prompt_store:
            folder, limit_bytes = Path(spec.prompt_store), spec.prompt_store_bytes
            store = Store(folder, limit_bytes, identity, lambda event: host.send("store", event=event), host.progress)
        most_bytes, most_prompts = settings.prompt_cache_bytes or math.inf, settings.prompt_cache_size or math.inf
        rules = Rules(identity, layout.checkpoint_tokens, backend.quantized_from, most_bytes, most_prompts)
        self._cache = PromptCache(rules, store)
        host.memory.count_cached = lambda: self._cache.size_bytes + backend.features_bytes + adapters.idle_bytes
        self._charge = Charge(host.memory, backend)
        running_jobs = 1 if backend.is_solitary else settings.decode_concurrency
        limits = planner.Limits(settings.prefill_step_size or 0, running_jobs, settings.prompt_concurrency)
        self._planner = planner.Planner(backend, costs, limits)
        self._runner = Runner(
            host, self._jobs, self._cache, layout, backend, batches, adapters, costs, self._charge, self._too_large
        )

    def _identity(self) -> str:
        spec, settings = self._spec, self._settings
        libraries = ("mlx.core", "transformers", "tokenizers", *_LIBRARIES[spec.kind])
        versions = [import_module(name).__version__ for name in libraries]
        quantizing = [settings.kv_bits, settings.kv_group_size, settings.kv_quant_scheme, settings.quantized_kv_start]
        folders = [spec.path, settings.adapter_path, settings.draft_model]
        facts = [spec.kind, spec.float32, mx.metal.is_available(), versions, quantizing, list(map(bool, folders))]
        return identity_of(filter(None, folders), facts)


def _shares_batch(adapter: str, spec: LoadSpec) -> bool:
    try:
        return bool(when_written(Path(adapter), partial(describe_for, Path(adapter), Path(spec.path))))
    except BadAdapter:
        return False


def _local_folder(option: str, name: str | None) -> str | None:
    """The folder that an option names. Given anything else, the backends would download in the middle of a load."""
    if name is None:
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise ValueError(f"the option {option} must name a local folder, and {folder.absolute()} is not one.")
    return str(folder.absolute())
