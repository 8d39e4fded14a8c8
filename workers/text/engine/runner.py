"""Carries out one planned step. It decides nothing, and is the only one that changes the jobs and their arrays."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from workers.runtime.allowance import HandedBack
from workers.runtime.errors import WorkerError, explain
from workers.runtime.host import Host
from workers.text.engine import layers as model_layers
from workers.text.engine import planner, sampling
from workers.text.engine.adapters import Adapters
from workers.text.engine.backend import Backend
from workers.text.engine.batch import Batches
from workers.text.engine.cache.layout import Layout
from workers.text.engine.cache.tree import Match, PromptCache
from workers.text.engine.charge import Charge
from workers.text.engine.costs import Costs
from workers.text.engine.jobs import Job, Jobs, Rows


class Runner:
    def __init__(
        self,
        host: Host,
        jobs: Jobs,
        cache: PromptCache,
        layout: Layout,
        backend: Backend,
        batches: Batches,
        adapters: Adapters,
        costs: Costs,
        charge: Charge,
        too_large: Callable[[Job, float], WorkerError],
    ) -> None:
        self._host, self._jobs, self._cache, self._layout = host, jobs, cache, layout
        self._backend, self._batches, self._costs, self._charge = backend, batches, costs, charge
        self._adapters, self._too_large = adapters, too_large

    def run(self, step: planner.Step) -> None:
        match step:
            case planner.Start(job, match, takes):
                with self._at_risk([job]):
                    self._start(job, match, takes)
            case planner.Share(job, tokens):
                job.shared_tokens = tokens
                self._keep(job, tokens, self._batches.layers_of(job), blocks=True, checkpoint=False)
            case planner.Embed(job):
                with self._serving([job]), self._costs.measuring_embedding(job, self._charge.limit_bytes):
                    self._backend.embed(job)
            case planner.Read(jobs, stops):
                with self._serving(jobs):
                    self._read(jobs, stops)
            case planner.Answer(rows):
                with self._serving(rows), self._costs.measuring_answer(rows, self._charge.limit_bytes):
                    self._batches.step(rows)
            case planner.Join(rows, newcomers):
                with self._at_risk([*rows, *newcomers]):
                    if self._batches.join(rows, newcomers):
                        self._jobs.join(rows, newcomers)
            case planner.Split(jobs):
                self._split(jobs)
            case planner.Release(jobs):
                self.release(jobs)
            case planner.SetAside(job, needed_bytes):
                job.needed_bytes = needed_bytes
                self.release((job,))
            case planner.Shed(size_bytes, spared):
                self.shed(size_bytes, spared)
            case planner.HandBack(job):
                job.fail(HandedBack())
            case planner.GiveUp(job, room_bytes):
                self._batches.settle(self._jobs.batch_of(job))
                job.end("length") if job.generated_tokens else job.fail(self._too_large(job, room_bytes))
            case planner.Unload():
                self._backend.unload()
                self._charge.trim()
            case planner.Reload():
                self._backend.reload()
                self._charge.trim()
            case planner.Wait():
                self._charge.wait()
        self._adapters.drop_unused_stacks()

    def shed(self, size_bytes: float, spared: Match | None = None, seconds: float = float("inf")) -> None:
        if (size_bytes := size_bytes - self._cache.shed(size_bytes, spared, time.monotonic() + seconds)) > 0:
            self._adapters.drop_idle(size_bytes - self._backend.features_bytes)
            self._backend.drop_features()
        self._charge.trim()

    def release(self, jobs: Rows) -> None:
        for job in jobs:
            if job.is_cancelled:
                job.close()
        for job in self._split(jobs):
            if job.trail is not None and job.layers:
                job.trail.origin.is_worth_saving |= not job.is_over
                self._keep(job, job.position, _letting_go(job.layers), blocks=True, checkpoint=True)
            self._jobs.release(job)
        if not all(job.is_over for job in jobs):
            self._charge.trim()

    def _split(self, jobs: Rows) -> list[Job]:
        """Take them out of their batches, with any that the tokens under way then end. Returns all that are left."""
        leaving = list(jobs)
        for rows in [rows for rows in self._jobs.batches if not set(rows).isdisjoint(jobs)]:
            with self._at_risk(rows):
                self._batches.settle(rows)
                leaving += [job for job in rows if job.is_over and job not in leaving]
                self._batches.split(rows, [job for job in rows if job in leaving])
                self._jobs.split([job for job in rows if job in leaving])
        return [job for job in leaving if job in self._jobs.waiting or job in self._jobs.running]

    def _start(self, job: Job, match: Match, takes: bool) -> None:
        is_on_disk = any(block.data is None for block in match.blocks)
        if job.trail is not None:
            job.checkpoints = self._cache.begin(job.trail, match)
        if match.tokens:
            is_quantized = match.tokens > self._backend.quantized_from
            read = partial(self._cache.read, match, takes=takes)
            # Plain state needs no room beyond the position at which it is quantized.
            room_tokens = len(job.tokens) if is_quantized else int(min(len(job.tokens), self._backend.quantized_from))
            if (layers := self._layout.restore(read, match.tokens, room_tokens, is_quantized)) is None:
                return  # a file was damaged, and the next plan knows
            job.layers, job.position = layers, match.tokens
            job.shared_tokens = 0 if takes else match.tokens
        else:
            job.layers = self._backend.new_layers()
        if job.trail is not None and match.tokens < len(job.tokens) // 2 and not is_on_disk:
            self._cache.note_miss()
        self._jobs.start(job, time.monotonic())

    def _read(self, jobs: Rows, stops: Sequence[int]) -> None:
        backend, first, start = self._backend, jobs[0], jobs[0].position
        if stops[0] > start:
            with self._costs.measuring_read(jobs, stops, self._charge.limit_bytes):
                backend.quantize_if_due(first)
                logits = backend.read(jobs, stops)
                for job, stop in zip(jobs, stops, strict=True):
                    job.position = stop
                    if stop > backend.quantized_from:  # a step that couldn't be divided has passed that position
                        backend.quantize_if_due(job)
                model_layers.evaluate([logits, [job.layers for job in jobs]])
                if first.is_scoring:
                    following = first.tokens[start + 1 : min(stops[0] + 1, first.prompt_tokens)]
                    first.score(start, sampling.scores(logits, following, first.order.alternatives or 0))
                if stops[0] == len(first.tokens) < first.most_tokens:
                    first.take(first.pick(logits[-1]))
        for job in jobs:
            if job.position in job.checkpoints:
                self._keep(job, job.position, job.layers, blocks=False, checkpoint=True)
            if job.position >= len(job.tokens) - 1 and backend.next_stop(job, job.position + 1) == job.position:
                self._costs.correct_state(job)
                self._jobs.finish_reading(job)
                if len(job.tokens) >= job.most_tokens:
                    job.end("length")

    def _keep(self, job: Job, tokens: int, layers: Iterable[Any], *, blocks: bool, checkpoint: bool) -> None:
        if job.trail is None:
            return
        try:
            copy = partial(self._layout.copy, layers)
            self._cache.keep(job.trail, job.tokens, tokens, copy, blocks=blocks, checkpoint=checkpoint)
        except Exception as error:  # it costs the next turn some time, and this one nothing
            job.trail = None
            print(f"a prompt of {tokens} tokens was not cached: {error}", flush=True)
        self._cache.hold_limits()

    @contextlib.contextmanager
    def _serving(self, jobs: Sequence[Job]) -> Iterator[None]:
        since = time.monotonic()
        with self._at_risk(jobs), self._adapters.applied(jobs):
            yield
        self._jobs.served(jobs, since, time.monotonic())

    @contextlib.contextmanager
    def _at_risk(self, jobs: Sequence[Job]) -> Iterator[None]:
        """If the model fails in this block, it fails these jobs and no others. Their state can't be trusted."""
        try:
            yield
        except Exception as error:
            failure = explain(error)
            self._batches.drop(jobs)
            for job in jobs:
                job.fail(failure)
                self._jobs.release(job)
        self._host.progress()


def _letting_go(layers: list[Any]) -> Iterator[Any]:
    while layers:
        yield layers.pop(0)
