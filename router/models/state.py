"""How much a language model keeps of a conversation, worked out from its config or its GGUF header.

A full layer keeps keys and values for every token, a sliding one for a window of them, and a recurrent one a state of
fixed size. A worker goes by its model's own arrays, so a family that isn't known here only has its context misjudged.
"""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from router.models import gguf

Layer = tuple[int, float]  # the numbers that it keeps for a token, and for how many tokens at most

_MOST_LAYERS = 1024
_WIDE_BYTES = 4  # recurrent state is float32, whatever the weights are
# Every so many layers, one is full and the others slide, for the families whose files may not say so.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2, "exaone4": 4}
_NEMOTRON = {"M": "mamba", "*": "full"}
# llama-server keeps a window and a recurrent state for each of its slots, and one step's tokens beside the windows.
_SLOTS, _STEP_TOKENS = 4, 512


@dataclass(frozen=True, slots=True)
class StateSize:
    fixed_bytes: int = 0
    layers: tuple[tuple[Layer, int], ...] = ()  # each sort, and how many there are

    @classmethod
    def of(cls, fixed_bytes: int, layers: Iterable[Layer]) -> "StateSize":
        return cls(fixed_bytes, tuple(Counter(layer for layer in layers if layer[0]).items()))

    def size_bytes(self, tokens: int, number_bytes: float) -> int:
        numbers = sum(count * width * min(tokens, window) for (width, window), count in self.layers)
        return int(self.fixed_bytes + numbers * number_bytes)

    def tokens_within(self, room_bytes: float, most_tokens: int, number_bytes: float) -> int:
        sizes = range(1, most_tokens + 1)
        return bisect.bisect_right(sizes, room_bytes, key=lambda tokens: self.size_bytes(tokens, number_bytes))


def of_config(config: dict[str, Any]) -> StateSize:
    parts = [config.get(key) for key in ("text_config", "llm_config", "language_config")]
    text = config | next((part for part in parts if isinstance(part, dict)), {})

    def number(*keys: str) -> int:
        return next((value for key in keys if type(value := text.get(key)) is int and value > 0), 0)

    hidden, heads = number("hidden_size", "d_model", "n_embd"), number("num_attention_heads", "n_head")
    key_heads, width = number("num_key_value_heads") or heads, number("head_dim") or hidden // max(1, heads)
    sliding = full = key_heads * (width + (number("v_head_dim") or width))
    if latent := number("kv_lora_rank"):
        full = latent + number("qk_rope_head_dim")
    elif wide := number("global_head_dim"):
        full = ((text.get("attention_k_eq_v") and number("num_global_key_value_heads")) or key_heads) * 2 * wide
    linear = number("linear_num_value_heads") * number("linear_key_head_dim") * number("linear_value_head_dim")
    inner = number("mamba_num_heads", "mamba_n_heads") * number("mamba_head_dim", "mamba_d_head") or 2 * hidden
    fixed = {
        "linear": linear,
        "conv": hidden * number("conv_L_cache"),
        "mamba": inner * number("ssm_state_size", "mamba_d_state", "state_size"),
    }
    sorts = _sorts(text, min(number("num_hidden_layers", "n_layer", "num_layers"), _MOST_LAYERS), bool(heads))
    sorts = sorts[: len(sorts) - number("num_kv_shared_layers")]
    attending = {"full": (full, math.inf), "sliding": (sliding, number("sliding_window") or math.inf)}
    layers = (attending[sort] for sort in sorts if sort in attending)
    return StateSize.of(_WIDE_BYTES * sum(fixed.get(sort, 0) for sort in sorts), layers)


def _sorts(text: dict[str, Any], count: int, has_attention: bool) -> list[str]:
    """For each layer: full, sliding, linear, conv, mamba, or another word for one that keeps nothing."""
    if isinstance(named := text.get("layer_types") or text.get("layers_block_type"), list):
        sorts = (str(each).removesuffix("_attention") for each in named[:_MOST_LAYERS])
        return ["full" if sort in ("attention", "chunked", "hybrid") else sort for sort in sorts]
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):
        return [_NEMOTRON.get(letter, "") for letter in pattern[:_MOST_LAYERS]]
    if isinstance(indexes := text.get("full_attn_idxs"), list):
        return ["full" if index in indexes else "conv" for index in range(count)]
    if every := text.get("full_attention_interval"):
        return _alternating(count, every, "linear")
    if every := text.get("sliding_window_pattern") or _FULL_EVERY.get(str(text.get("model_type"))):
        # mlx-lm keeps every token in Gemma 2's sliding layers.
        return _alternating(count, 1 if text.get("model_type") == "gemma2" else every, "sliding")
    return ["full" if has_attention else "mamba"] * count


def _alternating(count: int, every: object, other: str) -> list[str]:
    period = every if isinstance(every, int) and every > 0 else 1
    return [other if (index + 1) % period else "full" for index in range(count)]


def of_gguf(header: gguf.Header) -> StateSize:
    """As llama-server lays it out."""
    count, heads = min(header.number("block_count"), _MOST_LAYERS), header.number("attention.head_count")
    width = header.number("embedding_length") // heads if heads else 0
    full = sum(header.number(f"attention.{part}_length") or width for part in ("key", "value"))
    sliding = sum(header.number(f"attention.{part}_length_swa") for part in ("key", "value")) or full
    window = header.number("attention.sliding_window")
    pattern = header.value("attention.sliding_window_pattern") or _FULL_EVERY.get(header.architecture)
    if every := header.number("full_attention_interval") or 4 * (header.architecture == "qwen3next"):
        sorts = _alternating(count, every, "recurrent")
    elif isinstance(pattern, list):
        sorts = ["sliding" if slides else "full" for slides in pattern[:count]]
    else:
        sorts = _alternating(count, pattern if window else 1, "sliding")
    key_heads = header.value("attention.head_count_kv")
    if not isinstance(key_heads, list):
        key_heads = [header.number("attention.head_count_kv") or heads] * count
    own = list(zip(sorts, key_heads, strict=False))[: count - header.number("attention.shared_kv_layers")]
    attending = {"full": (full, math.inf), "sliding": (sliding, _SLOTS * window + _STEP_TOKENS)}
    layers = [
        (each * attending[sort][0], attending[sort][1])
        for sort, each in own
        if sort in attending and isinstance(each, int) and each > 0
    ]
    recurrent = header.number("ssm.inner_size") * (header.number("ssm.state_size") + header.number("ssm.conv_kernel"))
    return StateSize.of(_WIDE_BYTES * _SLOTS * recurrent * (len(own) - len(layers)), layers)
