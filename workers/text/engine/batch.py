"""Answers that take their steps together."""

from collections.abc import Callable, Collection

import mlx.core as mx

from workers.text.engine import caches
from workers.text.engine.backend import Backend
from workers.text.engine.costs import Costs
from workers.text.engine.job import Job
from workers.text.engine.sampling import Pick

# Some of a cache's arrays feed no logits, and the graph that describes them would grow with every step.
EVALUATE_STEPS = 32


class Batch:
    """One job keeps its own cache. Several share one, in which each row is padded to the longest.

    A step is started before the tokens of the one before it are read, so that the processor never waits for Python.
    """

    def __init__(self, backend: Backend, costs: Costs, job: Job) -> None:
        self._backend, self._costs = backend, costs
        self.jobs = [job]
        self._merged: caches.Layers = []
        self._picks: list[Pick | None] = []  # the latest step's tokens, which the jobs haven't taken yet
        self._steps = 0

    @property
    def _layers(self) -> caches.Layers:
        return self._merged or self.jobs[0].layers

    @property
    def width_tokens(self) -> int:
        return max(job.position for job in self.jobs) + 1

    @property
    def owned_bytes(self) -> int:
        return 0 if self.jobs[0].is_sharing else caches.size_bytes(self._layers)

    @property
    def growth_bytes(self) -> float:
        return max(0, self._costs.cache_bytes(self.width_tokens, len(self.jobs)) - self.owned_bytes)

    @property
    def step_bytes(self) -> float:
        tokens = 1 + self._backend.drafted_tokens(self.jobs[0])
        return self._costs.step_bytes("answer", tokens, self.width_tokens, len(self.jobs))

    def can_share(self, job: Job) -> bool:
        is_apart = job.is_alone or self._backend.settings.draft_model is not None
        if is_apart or job.position >= self._backend.quantized_from:
            return False
        return not job.layers or caches.layout(job.layers) is not None

    def step(self) -> None:
        first = self.jobs[0]
        if not self._merged:
            first.shares = None
            if first.position >= self._backend.quantized_from:
                self._backend.quantize(first.layers)
        caches.grow_by(self._merged, max(16, self.width_tokens // 2))
        self._steps += 1
        if self._steps % EVALUATE_STEPS == 0:
            caches.evaluate(self._layers)
        if not self._merged and not self._picks and self._backend.speculate(first):
            return
        if self._picks and all(len(job.tokens) + 1 >= job.most_tokens for job in self.jobs):
            self.settle()
            return
        picks = [pick.token for pick in self._picks if pick is not None]
        inputs = mx.stack(picks).astype(mx.int32) if picks else mx.array([each.tokens[-1] for each in self.jobs])
        logits = self._backend.decode(inputs[:, None], self._layers, self.jobs)[:, -1]
        for job in self.jobs:
            job.position += 1
        if any(job.generated_tokens == 0 for job in self.jobs):
            self.settle()  # starting a step can take nearly as long as the step, and a first token shouldn't wait
        mx.async_eval(logits)
        self.settle()
        self._picks = [job.pick(logits[row]) for row, job in enumerate(self.jobs)]
        mx.async_eval([(pick.token, pick.logprobs) for pick in self._picks if pick is not None])

    def settle(self) -> None:
        """Hand out the latest step's tokens. It must come before any change of rows."""
        picks, self._picks = self._picks, []
        for job, pick in zip(self.jobs, picks, strict=False):
            job.take(pick)

    def add(self, newcomers: list[Job]) -> None:
        singles = newcomers if self._merged else [*self.jobs, *newcomers]
        for index in range(len(newcomers[0].layers)):
            layer = singles[0].layers[index].merge([job.layers[index] for job in singles])
            for job in singles:
                job.layers[index] = None
            if singles is newcomers:
                self._merged[index].extend(layer)
            else:
                self._merged.append(layer)
            caches.evaluate(self._merged[index])
        for job in singles:
            job.layers, job.shares = [], None
        self.jobs += newcomers

    def remove(self, leaving: Collection[Job], keeps_cache: Callable[[Job], bool]) -> None:
        """Each that `keeps_cache` gets its own back."""
        staying = [row for row, job in enumerate(self.jobs) if job not in leaving]
        rows = [row for row, job in enumerate(self.jobs) if job in leaving and keeps_cache(job)]
        rows += staying if len(staying) == 1 else []
        merged = self._merged
        for index, layer in enumerate(merged):
            for row, own in zip(rows, caches.take_rows(layer, rows), strict=True):
                self.jobs[row].layers.append(own)
            if len(staying) > 1:
                layer.filter(mx.array(staying))
                caches.evaluate(layer)
            else:
                merged[index] = None
        self._merged = merged if len(staying) > 1 else []
        self.jobs = [self.jobs[row] for row in staying]
