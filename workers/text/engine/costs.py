"""How much memory a piece of work takes: worked out from the model's shape, and corrected by what MLX then measures."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workers.runtime import limits
from workers.text.engine import caches
from workers.text.engine.interface import Media

# What is asked for, as a multiple of the worst of the recent measurements.
MARGIN = 1.15
# In a smaller step, what the formulas leave out would outweigh what they count.
MEASURED_FROM_BYTES = 8 * 2**20
# How many arrays of a layer's width are alive at once, for each token.
LIVE_ACTIVATIONS = 4
# For audio, and for a vision model of unknown shape: the work as a multiple of the input.
_ENCODER_EXPANSION = 64


@dataclass(frozen=True)
class PartCost:
    """One layer's cache."""

    fixed_bytes: int  # a recurrent state
    token_bytes: float
    window_tokens: float

    @classmethod
    def of(cls, part: Any) -> "PartCost":
        keys = caches.arrays(getattr(part, "keys", None))
        if not keys or keys[0].ndim < 3:
            return cls(caches.size_bytes(part), 0, math.inf)
        token_bytes = caches.size_bytes((part.keys, getattr(part, "values", None))) / keys[0].shape[2]
        return cls(0, token_bytes, getattr(part, "max_size", None) or math.inf)

    def size_bytes(self, tokens: int) -> float:
        return self.fixed_bytes + self.token_bytes * min(tokens + caches.GROWTH_TOKENS, self.window_tokens)


@dataclass(frozen=True)
class Tower:
    """The shape of a transformer, from its section of config.json."""

    width: int  # of the residual stream and the widest layer together
    heads: int
    head_size: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Tower":
        def first(*names: str) -> int:
            values = [config.get(name) for name in names]
            numbers = [max(value, default=0) if isinstance(value, list) else value for value in values]
            return next((number for number in numbers if isinstance(number, int) and number > 0), 0)

        hidden = first("embed_dim", "hidden_size", "d_model", "n_embd") or 4096
        experts = first("moe_intermediate_size") * first("num_experts_per_tok")
        heads = first("num_attention_heads", "num_heads", "n_head") or max(1, hidden // 128)
        inner = max(first("intermediate_size", "ffn_dim"), experts) or 4 * hidden
        return cls(hidden + inner, heads, first("head_dim") or hidden // heads)

    def numbers(self, tokens: int, context_tokens: int, is_fusable: bool = True) -> int:
        """How many numbers are alive at once while `tokens` each attend to `context_tokens`."""
        is_fused = is_fusable and limits.fuses_attention(self.head_size)
        return tokens * (LIVE_ACTIVATIONS * self.width + (0 if is_fused else 2 * self.heads * context_tokens))


class Costs:
    def __init__(
        self,
        config: Mapping[str, Any],
        logits: Any,
        plain: list[PartCost],
        quantized: list[PartCost],
        quantized_from: float,
    ) -> None:
        """The parts are those of a cache before and after it is quantized, and `logits` any that the model gave."""
        self._text = Tower.of({**config, **(config.get("text_config") or {})})
        self._vision = config.get("vision_config") or {}
        self._number_bytes, self._vocabulary_size = int(logits.itemsize), int(logits.shape[-1])
        self._plain, self._quantized = Counter(plain), Counter(quantized)
        self.quantized_from = quantized_from
        self._cache_factor = 1.0
        self._ratios: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=16))

    def cache_bytes(self, tokens: int, rows: int = 1) -> float:
        """With the room that it keeps ahead. Every row of a batch is padded to the longest."""
        size = sum(count * part.size_bytes(tokens) for part, count in self._plain.items())
        if tokens >= self.quantized_from:
            # On its way here it was at its largest just before it was quantized.
            before = sum(count * part.size_bytes(int(self.quantized_from)) for part, count in self._plain.items())
            size = max(before, sum(count * part.size_bytes(tokens) for part, count in self._quantized.items()))
        return rows * size * self._cache_factor

    def step_bytes(self, kind: str, tokens: int, context_tokens: int, rows: int = 1) -> float:
        """What a step takes while it runs, beyond the cache that it leaves. `kind` is `read` or `answer`."""
        numbers = self._text.numbers(tokens, context_tokens, context_tokens < self.quantized_from)
        # Sampling works on several copies of a row's logits, in float32.
        logits_bytes = 4 * self._vocabulary_size * (8 + tokens if kind == "answer" else 2)
        # A layer's cache is copied when it grows, and when a row joins or leaves its batch.
        copy_bytes = 2 * max((part.size_bytes(context_tokens) for part in self._plain), default=0)
        # A sliding window holds the whole of a step besides.
        overhang_bytes = sum(
            tokens * count * part.token_bytes for part, count in self._plain.items() if part.window_tokens < math.inf
        )
        return self.factor(kind) * rows * (numbers * self._number_bytes + logits_bytes + copy_bytes + overhang_bytes)

    def logits_bytes(self, tokens: int) -> int:
        """Some models scale or cap their logits, which takes a second copy."""
        return 2 * tokens * self._vocabulary_size * self._number_bytes

    def embedding_bytes(self, tokens: int, media: Media | None) -> float:
        """What it takes to turn a prompt into the vectors that the language model reads."""
        size = tokens * self._text.width * self._number_bytes
        for name, value in (media.inputs if media else {}).items():
            for array in caches.arrays(value):
                size += self._encoding_bytes(name, array)
        return self.factor("media") * size if media else size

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
        return int(2 * array.nbytes + Tower.of(self._vision).numbers(patches, together) * self._number_bytes)

    def factor(self, kind: str) -> float:
        """One light step proves little about the next, so an estimate is never lowered by more than half."""
        return max(0.5, MARGIN * max(self._ratios[kind], default=1.0))

    @contextmanager
    def measuring(self, kind: str, estimated_bytes: float, limit_bytes: float) -> Iterator[None]:
        """Compare the work in this block with its estimate, and correct the later ones.

        MLX runs ahead as far as its `limit_bytes` let it. So what it took above the estimate was only needed if it
        also passed that limit.
        """
        before_bytes, formula_bytes = mx.get_active_memory(), estimated_bytes / self.factor(kind)
        mx.reset_peak_memory()
        yield
        # What a step leaves is cache, which is counted apart. What an encoder leaves is part of its cost.
        base_bytes = before_bytes if kind == "media" else max(before_bytes, mx.get_active_memory())
        used_bytes, over_bytes = mx.get_peak_memory() - base_bytes, mx.get_peak_memory() - limit_bytes
        used_bytes = min(used_bytes, estimated_bytes + over_bytes if over_bytes > 0 else estimated_bytes / MARGIN)
        if max(used_bytes, formula_bytes) >= MEASURED_FROM_BYTES:
            self._ratios[kind].append(used_bytes / max(formula_bytes, MEASURED_FROM_BYTES))

    def correct_cache(self, layers: caches.Layers, tokens: int) -> None:
        """Some models' caches hold more than keys and values."""
        if all(part.window_tokens == math.inf for part in self._plain):
            self._cache_factor *= max(1.0, caches.size_bytes(layers) / max(1.0, self.cache_bytes(tokens)))
