"""How much memory a piece of work takes: worked out from the model's shape, and corrected by what MLX then measures."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

# How many arrays of a layer's width are alive at once, for each token.
LIVE_ACTIVATIONS = 4
# In a smaller piece of work, what a formula leaves out would outweigh what it counts.
MEASURED_FROM_BYTES = 8 * 2**20
REMEMBERED_MEASUREMENTS = 16

# The widths of a head's keys and values for which MLX 0.32 picks a fused kernel on every Mac, from `use_fallback` in
# its mlx/backend/metal/scaled_dot_product_attention.cpp. One kernel takes a few queries, and the other any more.
# Wider heads are fused only on some chips or with some masks, so they count as unfused.
_FEW_QUERIES, _FEW_QUERIES_FOR_A_KEY_HEAD = 8, 32
_FUSED_FOR_FEW = {(64, 64), (96, 96), (128, 128), (256, 256), (96, 64), (192, 128)}
_FUSED_FOR_MANY = {(64, 64), (72, 72), (80, 80), (96, 96), (128, 128), (96, 64)}


@dataclass(frozen=True)
class Shape:
    """A transformer's widths."""

    width: int  # of the residual stream and the widest layer together
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    keeps_scores: bool = False  # the model's own code holds a number for each head and pair of tokens

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """From its section of config.json. Where layers differ, the widest counts."""

        def first(*names: str) -> int:
            values = [config.get(name) for name in names]
            numbers = [max(value, default=0) if isinstance(value, list) else value for value in values]
            return next((number for number in numbers if isinstance(number, int) and number > 0), 0)

        hidden = first("embed_dim", "hidden_size", "d_model", "n_embd") or 4096
        experts = first("moe_intermediate_size") * first("num_experts_per_tok")
        inner = max(first("intermediate_size", "ffn_dim"), experts) or 4 * hidden
        heads = first("num_attention_heads", "num_heads", "n_head") or max(1, hidden // 128)
        # Latent attention gives a key in two parts, and some of its configs call one of those `head_dim`.
        key_width = first("qk_nope_head_dim") and first("qk_nope_head_dim") + first("qk_rope_head_dim")
        key_width = key_width or max(first("head_dim"), first("global_head_dim")) or hidden // heads
        # Gemma 2 caps its scores, and MPNet adds a bias to each.
        keeps_scores = bool(config.get("attn_logit_softcapping")) or config.get("model_type") == "mpnet"
        key_heads, value_width = first("num_key_value_heads") or heads, first("v_head_dim") or key_width
        return cls(hidden + inner, heads, key_heads, key_width, value_width, keeps_scores)

    def is_fused(self, tokens: int) -> bool:
        """Whether attention for this many queries is computed without ever holding its scores."""
        if self.keeps_scores or not mx.metal.is_available():
            return False
        widths = (self.key_width, self.value_width)
        if tokens > _FEW_QUERIES:
            return widths in _FUSED_FOR_MANY
        return widths in _FUSED_FOR_FEW and tokens * (self.heads // self.key_heads) <= _FEW_QUERIES_FOR_A_KEY_HEAD

    def numbers(self, tokens: int, context_tokens: int, is_fusable: bool = True) -> int:
        """How many numbers are alive at once while `tokens` each attend to `context_tokens`.

        Scores are held before and after the softmax. Attention to a quantized cache is never fusable.
        """
        scores = 0 if is_fusable and self.is_fused(tokens) else 2 * self.heads * context_tokens
        return tokens * (LIVE_ACTIVATIONS * self.width + scores)


class Correction:
    """What one kind of work has really taken, as a multiple of what its formula gave.

    A formula is wrong in different ways for small and large work, so each power of two has its own measurements.
    """

    def __init__(self, margin: float = 1.15, least_factor: float = 0.5) -> None:
        """An estimate is `margin` times the worst recent measurement, and at least `least_factor` times the formula."""
        self._margin, self._least_factor = margin, least_factor
        self._ratios: dict[int, deque[float]] = {}

    def corrected(self, formula_bytes: float) -> float:
        """What to ask for. It changes nothing, and doesn't call MLX."""
        if not self._ratios:
            return self._margin * formula_bytes
        band = _band(formula_bytes)
        nearest = min(self._ratios, key=lambda other: (abs(other - band), -other))
        # A formula that was too high for light work may be right for much heavier work.
        least_factor = 1 if nearest < band - 1 else self._least_factor
        return max(self._margin * max(self._ratios[nearest]), least_factor) * formula_bytes

    def lowest(self, formula_bytes: float, unmeasured_factor: float = 1) -> float:
        """The least that it may take. Refusing work on more would let one odd request shut out those that follow."""
        return formula_bytes * min(map(min, self._ratios.values()), default=unmeasured_factor)

    def record(self, formula_bytes: float, used_bytes: float) -> None:
        if max(used_bytes, formula_bytes) >= MEASURED_FROM_BYTES:
            ratios = self._ratios.setdefault(_band(formula_bytes), deque(maxlen=REMEMBERED_MEASUREMENTS))
            ratios.append(max(used_bytes, 0) / max(formula_bytes, MEASURED_FROM_BYTES))

    @contextmanager
    def measuring(
        self, formula_bytes: float, limit_bytes: float = math.inf, leaves_cache: bool = False
    ) -> Iterator[None]:
        """Record the peak of MLX's arrays during this block, unless it fails.

        With `leaves_cache`, what is still there at its end is counted elsewhere. `limit_bytes` is the memory limit that
        MLX was given, if any. It runs ahead as far as that allows, so more than the estimate was only needed if it also
        passed the limit.
        """
        before_bytes, estimated_bytes = mx.get_active_memory(), self.corrected(formula_bytes)
        mx.reset_peak_memory()
        yield
        peak_bytes = mx.get_peak_memory()
        used_bytes = peak_bytes - max(before_bytes, mx.get_active_memory() if leaves_cache else 0)
        if limit_bytes < math.inf:
            over_bytes = peak_bytes - limit_bytes
            needed_bytes = estimated_bytes + over_bytes if over_bytes > 0 else estimated_bytes / self._margin
            used_bytes = min(used_bytes, needed_bytes)
        self.record(formula_bytes, used_bytes)


def _band(size_bytes: float) -> int:
    return int(max(size_bytes, MEASURED_FROM_BYTES)).bit_length()
