"""How much memory the engine's work takes. Only the `measuring` methods and `correct_state` change an estimate."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from workers.runtime.estimates import Correction, Shape
from workers.text.engine import layers as model_layers
from workers.text.engine.adapters import Adapters
from workers.text.engine.backend import Backend
from workers.text.engine.batch import Batches
from workers.text.engine.interface import Media
from workers.text.engine.jobs import Job, Rows
from workers.text.engine.layers import PartSize
from workers.text.engine.planner import SMALLEST_STEP_TOKENS

# For audio, and for a vision model of unknown shape: the work as a multiple of the input.
_ENCODER_EXPANSION = 64


class Costs:
    def __init__(
        self,
        config: Mapping[str, Any],
        backend: Backend,
        batches: Batches,
        adapters: Adapters,
        logits: Any,
        parts: Sequence[tuple[PartSize, PartSize, bool]],
    ) -> None:
        """`logits` are any that the model gave. Each part has its size, that once quantized, and whether it is cut."""
        self._text = Shape.of({**config, **(config.get("text_config") or {})})
        self._vision = config.get("vision_config") or {}
        self._backend, self._batches, self.weights_bytes = backend, batches, backend.weights_bytes
        self._adapters = adapters
        self._number_bytes, self._vocabulary_size = int(logits.itemsize), int(logits.shape[-1])
        self._plain, self._quantized = Counter(each[0] for each in parts), Counter(each[1] for each in parts)
        self._uncut = Counter(plain for plain, _, is_cut in parts if not is_cut)
        self._token_bytes = sum(plain.token_bytes for plain, _, is_cut in parts if is_cut)
        self._state_factor = 1.0
        self._reading, self._answering, self._encoding = Correction(), Correction(), Correction()

    def state_bytes(self, tokens: int, rows: int = 1) -> float:
        """With the room that it keeps ahead. Every row of a batch is padded to the longest."""
        tokens, quantized_from = tokens + model_layers.GROWTH_TOKENS, self._backend.quantized_from
        # On its way to being quantized it is at its largest just before.
        size_bytes = _total(self._plain, min(tokens, quantized_from + model_layers.GROWTH_TOKENS))
        if tokens > quantized_from:
            size_bytes = max(size_bytes, _total(self._quantized, tokens))
        return rows * size_bytes * self._state_factor

    def block_bytes(self, tokens: int) -> float:
        return self._token_bytes * tokens

    def checkpoint_bytes(self, tokens: int) -> float:
        return _total(self._uncut, tokens)

    def held_bytes(self, rows: Rows) -> float:
        return model_layers.size_bytes(self._batches.layers(rows))

    def read_bytes(self, jobs: Rows, stops: Sequence[int]) -> float:
        merged_bytes = self.state_bytes(max(stops), len(jobs)) if len(jobs) > 1 else 0
        return (
            self._reading.corrected(self._read_formula(jobs, stops))
            + merged_bytes
            + self._adapters.stacking_bytes(jobs)
        )

    def answer_bytes(self, rows: Rows) -> float:
        return self._answering.corrected(self._answer_formula(rows)) + self._adapters.stacking_bytes(rows)

    def embedding_bytes(self, tokens: int, media: Media | None) -> float:
        """What it takes to turn a prompt into the vectors that the language model reads."""
        size_bytes = self._embedding_formula(tokens, media)
        return self._encoding.corrected(size_bytes) if media else size_bytes

    def least_bytes(self, job: Job, tokens: int) -> float:
        """All that it takes to read so many of a job's tokens in the smallest steps, and to begin the answer."""
        scored = SMALLEST_STEP_TOKENS * job.is_scoring
        steps = [
            self._reading.corrected(self._step_formula(SMALLEST_STEP_TOKENS, tokens, 2 + 3 * scored)),
            self._answering.corrected(self._step_formula(1, tokens, 9)),
            self.embedding_bytes(tokens, job.order.prompt.media) if job.order.prompt.media else 0,
        ]
        return self.state_bytes(tokens) + max(steps) + (self.checkpoint_bytes(tokens) if job.trail else 0)

    def measuring_read(self, jobs: Rows, stops: Sequence[int], limit_bytes: float) -> AbstractContextManager[None]:
        return self._reading.measuring(self._read_formula(jobs, stops), limit_bytes, leaves_cache=True)

    def measuring_answer(self, rows: Rows, limit_bytes: float) -> AbstractContextManager[None]:
        return self._answering.measuring(self._answer_formula(rows), limit_bytes, leaves_cache=True)

    def measuring_embedding(self, job: Job, limit_bytes: float) -> AbstractContextManager[None]:
        tokens, media = self._backend.unembedded(job) or (0, None)
        return (self._encoding if media else Correction()).measuring(
            self._embedding_formula(tokens, media), limit_bytes
        )

    def correct_state(self, job: Job) -> None:
        """Some models' layers hold more than keys and values."""
        if job.position > model_layers.GROWTH_TOKENS and all(part.window_tokens == math.inf for part in self._plain):
            self._state_factor *= max(1.0, self.held_bytes((job,)) / max(1.0, self.state_bytes(len(job.tokens))))

    def _read_formula(self, jobs: Rows, stops: Sequence[int]) -> float:
        tokens = max(stop - job.position for job, stop in zip(jobs, stops, strict=True))
        # Some models scale or cap their logits, which takes a second copy, and scoring them takes a third.
        logit_rows = 2 + 3 * self._backend.scored_tokens(jobs[0], stops[0])
        return len(jobs) * self._step_formula(tokens, max(job.position for job in jobs) + tokens, logit_rows)

    def _answer_formula(self, rows: Rows) -> float:
        tokens = 1 + self._backend.drafted_tokens(rows[0])
        # Sampling works on several copies of a row's logits.
        return len(rows) * self._step_formula(tokens, max(len(job.tokens) for job in rows), 8 + tokens)

    def _step_formula(self, tokens: int, context_tokens: int, logit_rows: int) -> float:
        numbers = self._text.numbers(tokens, context_tokens, context_tokens <= self._backend.quantized_from)
        # A layer's state is copied when it grows, and when a row joins or leaves its batch.
        grown = context_tokens + model_layers.GROWTH_TOKENS
        copy_bytes = 2 * max((part.size_bytes(grown) for part in self._plain), default=0)
        # A sliding window holds the whole of a step besides.
        windows = (count * part.token_bytes for part, count in self._plain.items() if part.window_tokens < math.inf)
        return (
            numbers * self._number_bytes + 4 * self._vocabulary_size * logit_rows + copy_bytes + tokens * sum(windows)
        )

    def _embedding_formula(self, tokens: int, media: Media | None) -> float:
        inputs = media.inputs if media else {}
        encoded = (self._encoding_bytes(name, each) for name in inputs for each in model_layers.arrays(inputs[name]))
        return tokens * self._text.width * self._number_bytes + sum(encoded)

    def _encoding_bytes(self, name: str, array: Any) -> int:
        if not mx.issubdtype(array.dtype, mx.floating):
            return int(array.nbytes)
        patch = self._vision.get("patch_size")
        if not name.startswith("pixel_values") or not isinstance(patch, int) or array.ndim < 2:
            return int(array.nbytes * _ENCODER_EXPANSION)
        if array.ndim >= 4:  # tiles, each of which is attended to alone
            patches, together = array.size // (3 * patch**2), math.prod(sorted(array.shape[-3:])[1:]) // patch**2
        else:  # a row for each patch
            patches, together = math.prod(array.shape[:-1]), array.shape[-2]
            # mlx-vlm pads these models' heads to a size that Metal fuses.
            together = 0 if mx.metal.is_available() else together
        return int(2 * array.nbytes + Shape.of(self._vision).numbers(patches, together) * self._number_bytes)


def _total(parts: Counter[PartSize], tokens: float) -> float:
    return sum(count * part.size_bytes(tokens) for part, count in parts.items())
