"""Answers that take their steps together.

A batch of one uses its job's own layers. A larger one has layers of its own, with each row padded to the longest.
A step is started before the tokens of the one before it are read, so that the processor never waits for Python.
"""

from collections.abc import Collection, Iterator
from typing import Any

import mlx.core as mx

from workers.text.engine import layers as model_layers
from workers.text.engine.backend import Backend
from workers.text.engine.jobs import Job, Rows
from workers.text.engine.layers import Layers
from workers.text.engine.sampling import Pick

# Some of a layer's arrays feed no logits, and the graph that describes them would grow with every step.
EVALUATE_STEPS = 32


class Batches:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._merged: dict[Rows, Layers] = {}
        self._picks: dict[Job, Pick | None] = {}  # the latest step's tokens, which the jobs haven't taken yet

    def layers(self, rows: Rows) -> Layers:
        return self._merged.get(rows) or rows[0].layers

    def layers_of(self, job: Job) -> Iterator[Any]:
        """Its own layers, or a copy of its row of each of its batch's."""
        for rows, merged in self._merged.items():
            if job in rows:
                return (layer.extract(rows.index(job)) for layer in merged)
        return iter(job.layers)

    def step(self, rows: Rows) -> None:
        backend, first = self._backend, rows[0]
        picks = [pick.token for job in rows if (pick := self._picks.get(job)) is not None]
        if len(rows) == 1:
            backend.quantize_if_due(first)
            if not picks and backend.speculate(first):
                return
        if picks and all(len(job.tokens) + 1 >= job.most_tokens for job in rows):
            self.settle(rows)
            return
        layers = self.layers(rows)
        model_layers.grow_by(layers, max(16, max(job.position for job in rows) // 2))
        if first.position % EVALUATE_STEPS == 0:
            model_layers.evaluate(layers)
        inputs = mx.stack(picks).astype(mx.int32) if picks else mx.array([job.tokens[-1] for job in rows])
        logits = backend.decode(inputs[:, None], layers, rows)[:, -1]
        for job in rows:
            job.position += 1
        if any(job.generated_tokens == 0 for job in rows):
            self.settle(rows)  # starting a step can take nearly as long as the step, and a first token shouldn't wait
        mx.async_eval(logits)
        self.settle(rows)
        new = {job: job.pick(logits[row]) for row, job in enumerate(rows)}
        mx.async_eval([(pick.token, pick.logprobs) for pick in new.values() if pick is not None])
        self._picks |= new

    def settle(self, rows: Rows) -> None:
        """Hand out the latest step's tokens. It must come before any change of rows."""
        for job in rows:
            job.take(self._picks.pop(job, None))

    def join(self, rows: Rows, newcomers: Rows) -> bool:
        """False if the tokens that were under way ended an answer, which must leave first."""
        self.settle(rows + newcomers)
        if any(job.is_over for job in rows + newcomers):
            return False
        merged = self._merged.pop(rows, [])
        singles = newcomers if merged else rows + newcomers
        for index in range(len(newcomers[0].layers)):
            layer = singles[0].layers[index].merge([job.layers[index] for job in singles])
            for job in singles:
                job.layers[index] = None
            if singles is newcomers:
                merged[index].extend(layer)
            else:
                merged.append(layer)
            model_layers.evaluate(merged[index])
        for job in singles:
            job.layers = []
        self._merged[rows + newcomers] = merged
        return True

    def split(self, rows: Rows, leaving: Collection[Job]) -> None:
        """Each that leaves gets its own layers back, unless nothing has a use for them. So does one left alone."""
        merged = self._merged.pop(rows, [])
        staying = [row for row, job in enumerate(rows) if job not in leaving]
        taken = [row for row, job in enumerate(rows) if job in leaving and (job.trail or not job.is_over)]
        taken += staying if len(staying) == 1 else []
        for index, layer in enumerate(merged):
            for row, own in zip(taken, model_layers.take_rows(layer, taken), strict=True):
                rows[row].layers.append(own)
            if len(staying) > 1:
                layer.filter(mx.array(staying))
                model_layers.evaluate(layer)
            else:
                merged[index] = None
        if len(staying) > 1:
            self._merged[tuple(rows[row] for row in staying)] = merged

    def drop(self, jobs: Collection[Job]) -> None:
        self._merged = {rows: merged for rows, merged in self._merged.items() if set(rows).isdisjoint(jobs)}
        self._picks = {job: pick for job, pick in self._picks.items() if job not in jobs}
