"""The memory that a piece of audio takes to hear, speak or separate, and getting it before the piece begins.

A model's shape gives a first estimate. MLX's peak is then measured over each piece, and corrects the estimate for
pieces of about that length. Everything here runs on the inference thread.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from workers.audio.inference import Inference
from workers.runtime import limits
from workers.runtime.allowance import Allowance, HandedBack, NeverFits, Verdict

# For what MLX doesn't count: samples in NumPy, the encoder's buffers, Python's objects.
OUTSIDE_MLX_BYTES = 16 * 2**20
# Asked for on top of a piece's own need, for MLX's cache of freed arrays.
CACHE_BYTES = 64 * 2**20
# No two pieces of the same length take quite the same.
MARGIN = 1.05
REMEMBERED_PIECES = 8

# Speech models work at about this many positions a second, and each position has a few of the widest layer's outputs
# alive at once. An output wider than the limit is a vocabulary's, and is made for one position only.
_POSITIONS_PER_SECOND = 50
_LIVE_OUTPUTS = 8
_WIDEST_LAYER = 2**15
# Spectrograms, attention scores and a codec's convolutions, which the shapes of the weights say little about.
_UNSEEN_BYTES_PER_SECOND = 8 * 2**20
# On the CPU, a convolution over a spectrogram first copies out its window at each of about this many places a second.
_WINDOWS_PER_SECOND = 1200


@dataclass(frozen=True)
class Cost:
    """What MLX's arrays take at their peak, beyond the weights."""

    fixed_bytes: float
    bytes_per_second: float
    is_guess: bool = False  # so no request is refused on it before it has been measured

    @classmethod
    def from_weights(cls, model: Any, further_bytes_per_second: float = 0) -> "Cost":
        """For a family whose code this worker doesn't know."""
        weights: Any = tree_flatten(model.parameters())
        widths = {name: array.shape[0] for name, array in weights if array.ndim > 1 and array.shape[0] < _WIDEST_LAYER}
        keys = sum(width for name, width in widths.items() if name.endswith(("k_proj.weight", "key.weight")))
        position_bytes = (2 * keys + _LIVE_OUTPUTS * max(widths.values(), default=0)) * mx.float32.size
        window = max((math.prod(array.shape[1:]) for _, array in weights if array.ndim == 4), default=0)
        copied_bytes = 0 if mx.metal.is_available() else _WINDOWS_PER_SECOND * window * mx.float32.size
        second_bytes = _POSITIONS_PER_SECOND * position_bytes + copied_bytes + _UNSEEN_BYTES_PER_SECOND
        # A prompt, and the step in which a cache grows, come to about 256 positions.
        return cls(256 * position_bytes, second_bytes + further_bytes_per_second, is_guess=True)

    def of(self, seconds: float) -> float:
        return self.fixed_bytes + self.bytes_per_second * seconds


class PieceRoom:
    def __init__(self, memory: Allowance, inference: Inference) -> None:
        self._memory = memory
        self._inference = inference
        # Measured over estimated size, for the latest pieces of each cost and band of lengths.
        self._ratios: dict[Cost, dict[int, deque[float]]] = defaultdict(dict)

    def next_piece(self, cost: Cost, wanted_seconds: float, least_seconds: float) -> float:
        """Let more urgent requests go first, then do as `fit` does."""
        self._inference.give_way()
        return self.fit(cost, wanted_seconds, least_seconds)

    def fit(self, cost: Cost, wanted_seconds: float, least_seconds: float) -> float:
        """How long a piece the charge covers: as wanted if the router has the room, and never less than the least.

        It waits while not even the least fits. Raises NeverFits, or HandedBack if the request has not begun.
        """
        seconds = wanted_seconds
        if self._leftover_bytes(cost, seconds) < mx.get_cache_memory():
            limits.trim()
            seconds = self._negotiate(cost, wanted_seconds, min(least_seconds, wanted_seconds))
        # MLX keeps freed arrays for reuse, which saves some time. That gets only what the piece leaves over.
        mx.set_cache_limit(int(min(max(self._leftover_bytes(cost, seconds), 0), limits.CACHE_LIMIT_BYTES)))
        return seconds

    @contextmanager
    def measured(self, cost: Cost, seconds: float) -> Iterator[None]:
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        yield
        self._inference.note_begun()
        ratios = self._ratios[cost].setdefault(_band(seconds), deque(maxlen=REMEMBERED_PIECES))
        ratios.append(max(mx.get_peak_memory() - before, 0) / cost.of(seconds))

    def _negotiate(self, cost: Cost, wanted_seconds: float, least_seconds: float) -> float:
        memory, resting = self._memory, self._memory.held_bytes()
        totals = {each: resting + self._bytes(cost, each) for each in _shrinking(wanted_seconds, least_seconds)}
        lowest = resting + self._lowest_bytes(cost, least_seconds)
        try:
            if possible := [total for total in totals.values() if total <= memory.most_bytes]:
                self._ask(min(possible[0] + CACHE_BYTES, memory.most_bytes))
            while lowest <= memory.most_bytes:
                if covered := [seconds for seconds, total in totals.items() if total <= memory.charge_bytes]:
                    return covered[0]
                if self._ask(min(totals[least_seconds], memory.most_bytes)) is Verdict.GRANTED:
                    return least_seconds
                if memory.make_way and self._inference.has_begun:
                    return least_seconds  # it can't be handed back, and to wait would hold up the drain for good
                if memory.make_way:
                    raise HandedBack
                self._wait()
            raise NeverFits(lowest, memory.most_bytes)
        finally:
            memory.ask(memory.charge_bytes)  # this withdraws the question

    def _ask(self, total_bytes: float) -> Verdict:
        while (reply := self._memory.ask(total_bytes, self._inference.request_count)) is Verdict.COMING:
            if self._memory.make_way:
                break
            self._wait()
        return reply

    def _wait(self) -> None:
        self._inference.check_wanted()
        self._memory.wait()

    def _leftover_bytes(self, cost: Cost, seconds: float) -> float:
        """What the charge would leave over during such a piece, if MLX kept no freed arrays."""
        resting = self._memory.held_bytes() - int(mx.get_cache_memory())
        return self._memory.charge_bytes - resting - self._bytes(cost, seconds)

    def _bytes(self, cost: Cost, seconds: float) -> int:
        bands, band, ratio = self._ratios[cost], _band(seconds), 1.0
        if bands:
            nearest = min(bands, key=lambda other: (abs(other - band), -other))
            # A guess that was too high for short pieces may be right for long ones.
            ratio = max(MARGIN * max(bands[nearest]), 1 if cost.is_guess and nearest < band - 1 else 0)
        return int(cost.of(seconds) * ratio) + OUTSIDE_MLX_BYTES

    def _lowest_bytes(self, cost: Cost, seconds: float) -> int:
        """The least that it may take. Refusing on more would let one odd request shut out those that follow."""
        ratios = [ratio for band in self._ratios[cost].values() for ratio in band]
        return int(cost.of(seconds) * min(ratios, default=0 if cost.is_guess else 1)) + OUTSIDE_MLX_BYTES


def _band(seconds: float) -> int:
    return int(seconds).bit_length()


def _shrinking(seconds: float, least_seconds: float) -> Iterator[float]:
    while seconds > least_seconds:
        yield seconds
        seconds *= 0.9
    yield least_seconds
