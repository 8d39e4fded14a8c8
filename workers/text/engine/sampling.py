"""Choosing each answer's next token from its own row of the logits.

The filters are not the backends': those are compiled anew for every value of `top_p`, which is kept for good, and draw
from the process's one random state, on which a seed would depend on what else runs.
"""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from workers.runtime.errors import WorkerError
from workers.text.engine.interface import Order, Token

# Below this a temperature would overflow, and a `top_p` leave no token.
_NEARLY_ZERO = 1e-4


@dataclass(frozen=True)
class Pick:
    """A token that may still be being computed."""

    token: Any
    logprobs: tuple[Any, ...] = ()  # the token's, then the likeliest tokens and theirs

    def read(self) -> tuple[int, float, tuple[tuple[int, float], ...]]:
        if not self.logprobs:
            return self.token.item(), 0.0, ()
        own, tokens, theirs = self.logprobs
        return self.token.item(), own.item(), _ranked(tokens.tolist(), theirs.tolist())


class Chooser:
    def __init__(self, order: Order, end_tokens: Collection[int]) -> None:
        self._order, self._end_tokens = order, list(end_tokens)
        self._sampler = sampler = order.sampler
        self._random = random.Random(None if sampler.seed is None else sampler.seed % 2**64)
        self.is_greedy = min(sampler.temperature, sampler.top_p) < _NEARLY_ZERO
        bias = sampler.logit_bias
        self._bias = (np.array(list(bias), np.uint32), np.array(list(bias.values()), np.float32)) if bias else None

    def _adjusted(self, logits: Any, tokens: Sequence[int]) -> Any:
        sampler = self._sampler

        def counted(size: int | None) -> Any:
            return mx.array(tokens[len(self._order.prompt.tokens) if size is None else -size :], mx.uint32)

        logits = logits.astype(mx.float32) + 0  # a new array, since the rest writes to it
        if self._bias is not None:
            logits = logits.at[mx.array(self._bias[0])].add(mx.array(self._bias[1]))
        if (penalty := sampler.repetition_penalty) not in (0, 1):
            seen = counted(sampler.repetition_context_size)
            logits[seen] = mx.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if sampler.presence_penalty and (seen := counted(sampler.presence_context_size)).size:
            logits[seen] = logits[seen] - sampler.presence_penalty
        if sampler.frequency_penalty and (seen := counted(sampler.frequency_context_size)).size:
            logits = logits.at[seen].subtract(sampler.frequency_penalty)
        return logits

    def pick(self, logits: Any, tokens: Sequence[int]) -> Pick:
        """`logits` is one row, and `tokens` are the prompt and the answer so far."""
        if not self._order.is_plain:
            logits = self._adjusted(logits, tokens)
        if self._order.guide is not None and (packed := self._order.guide.allowed()) is not None:
            logits = mx.where(_unpacked(packed, logits.size), logits, -mx.inf)
        if self.is_greedy and self._order.alternatives is None:
            return Pick(mx.argmax(logits))
        logprobs = _normalized(logits)
        token = self.draw(logprobs)
        if self._order.alternatives is None:
            return Pick(token)
        likely = _likeliest(logprobs, self._order.alternatives)
        return Pick(token, (logprobs[token], likely, logprobs[likely]))

    def draw(self, logprobs: Any) -> Any:
        if self.is_greedy:
            return mx.argmax(logprobs)
        sampler, key = self._sampler, mx.random.key(self._random.getrandbits(63))
        needs_all = sampler.top_n_sigma or sampler.p_less or sampler.typical_p < 1 or sampler.xtc_probability
        if needs_all or not 0 < sampler.top_k < logprobs.size:
            return mx.random.categorical(self._filtered(logprobs) / sampler.temperature, key=key)
        # The other filters leave the same tokens if `top_k` comes first, and then have few to sort.
        likely = _likeliest(logprobs, sampler.top_k)
        return likely[mx.random.categorical(self._filtered(logprobs[likely]) / sampler.temperature, key=key)]

    def _filtered(self, logprobs: Any) -> Any:
        """In mlx-lm's order. Each filter leaves at least one token."""
        sampler = self._sampler
        if sampler.top_n_sigma > 0:
            finite = mx.isfinite(logprobs)
            deviations = mx.where(finite, logprobs - mx.where(finite, logprobs, 0).sum() / finite.sum(), 0)
            spread = mx.sqrt(deviations.square().sum() / finite.sum())
            logprobs = _at_least(logprobs, logprobs.max() - sampler.top_n_sigma * spread)
        if sampler.p_less:
            tempered = _normalized(logprobs / sampler.temperature)
            floor = mx.minimum(mx.logsumexp(2 * tempered), tempered.max())
            logprobs = mx.where(tempered >= floor, logprobs, -mx.inf)
        if sampler.typical_p < 1:
            entropy = -mx.where(mx.isfinite(logprobs), logprobs * mx.exp(logprobs), 0).sum()
            logprobs = _first_share(logprobs, mx.argsort(mx.abs(logprobs + entropy)), sampler.typical_p)
        if sampler.top_p < 1:
            logprobs = _first_share(logprobs, mx.argsort(-logprobs), sampler.top_p)
        if sampler.min_p > 0:
            logprobs = _at_least(logprobs, logprobs.max() + math.log(sampler.min_p))
        if sampler.xtc_probability > 0 and self._random.random() < sampler.xtc_probability:
            chances = mx.softmax(logprobs)
            excluded = chances > mx.where(chances > sampler.xtc_threshold, chances, mx.inf).min()
            if self._end_tokens:
                excluded[mx.array(self._end_tokens)] = False
            logprobs = mx.where(excluded, -mx.inf, logprobs)
        if 0 < sampler.top_k < logprobs.size:
            unlikely = mx.argpartition(-logprobs, sampler.top_k - 1)[sampler.top_k :]
            logprobs = mx.put_along_axis(logprobs, unlikely, mx.array(-mx.inf), axis=0)
        return logprobs


def scores(logits: Any, tokens: Sequence[int], alternatives: int) -> list[Token]:
    """A prompt's tokens with their log probabilities. `logits` has a row for the token before each."""
    if not tokens:
        return []
    logprobs = _normalized(logits[: len(tokens)])
    own = mx.take_along_axis(logprobs, mx.array(tokens)[:, None], axis=-1)[:, 0]
    likely = _likeliest(logprobs, alternatives)
    rows = zip(own.tolist(), likely.tolist(), mx.take_along_axis(logprobs, likely, axis=-1).tolist(), strict=True)
    return [Token(token, mine, _ranked(*others)) for token, (mine, *others) in zip(tokens, rows, strict=True)]


def _likeliest(logprobs: Any, count: int) -> Any:
    if count == 0:
        return mx.zeros((*logprobs.shape[:-1], 0), mx.uint32)
    if count == 1:
        return mx.argmax(logprobs, axis=-1, keepdims=True)
    return mx.argpartition(-logprobs, min(count, logprobs.shape[-1]) - 1)[..., :count]


def _ranked(tokens: list[int], logprobs: list[float]) -> tuple[tuple[int, float], ...]:
    finite = [pair for pair in zip(tokens, logprobs, strict=True) if math.isfinite(pair[1])]
    return tuple(sorted(finite, key=lambda pair: (-pair[1], pair[0])))


def _normalized(logits: Any) -> Any:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _at_least(logprobs: Any, floor: Any) -> Any:
    return mx.where(logprobs >= floor, logprobs, -mx.inf)


def _first_share(logprobs: Any, order: Any, share: float) -> Any:
    """Keep the tokens, taken in this order, that it takes to reach this share of the probability."""
    before = mx.zeros_like(logprobs)
    before[order] = mx.cumsum(mx.exp(logprobs[order]), inclusive=False)
    return mx.where(before < share, logprobs, -mx.inf)


def _unpacked(packed: Any, width: int) -> Any:
    allowed = np.unpackbits(np.ravel(packed).view(np.uint8), count=width, bitorder="little").view(bool)
    if not allowed.any():
        raise WorkerError("The model has no token with which to go on in the format that was asked for.")
    return mx.array(allowed)
