"""MPNet, which mlx-vlm lacks: BERT's layers, with a learned bias for each distance between two tokens."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

_PADDING_ID = 1  # positions count from the one after it
_FARTHEST = 128  # greater distances share the last bucket


class MPNet:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._config = config
        self._weights: dict[str, mx.array] = {}
        for file in folder.glob("*.safetensors"):
            loaded: Any = mx.load(str(file))
            for name, array in loaded.items():
                self._weights[name.removeprefix("mpnet.")] = array.astype(mx.float32)

    def parameters(self) -> dict[str, mx.array]:
        return self._weights

    def __call__(self, input_ids: mx.array, attention_mask: mx.array) -> SimpleNamespace:
        is_token = mx.not_equal(input_ids, _PADDING_ID).astype(mx.int32)
        positions = mx.cumsum(is_token, axis=1) * is_token + _PADDING_ID
        states = self._weights["embeddings.word_embeddings.weight"][input_ids]
        states = self._norm("embeddings", states + self._weights["embeddings.position_embeddings.weight"][positions])
        table = self._weights["encoder.relative_attention_bias.weight"]
        bias = table[mx.array(_buckets(input_ids.shape[1], table.shape[0]))].transpose(2, 0, 1)
        bias = mx.where(attention_mask[:, None, None, :], bias[None], -1e30)
        for layer in range(self._config["num_hidden_layers"]):
            states = self._layer(f"encoder.layer.{layer}", states, bias)
        return SimpleNamespace(last_hidden_state=states)

    def _layer(self, name: str, states: mx.array, bias: mx.array) -> mx.array:
        batch, length, width = states.shape
        heads = self._config["num_attention_heads"]
        queries, keys, values = (
            self._linear(f"{name}.attention.attn.{part}", states).reshape(batch, length, heads, -1).swapaxes(1, 2)
            for part in "qkv"
        )
        seen = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=(width // heads) ** -0.5, mask=bias)
        seen = self._linear(f"{name}.attention.attn.o", seen.swapaxes(1, 2).reshape(batch, length, width))
        states = self._norm(f"{name}.attention", states + seen)
        wide = self._linear(f"{name}.intermediate.dense", states)
        wide = wide * (1 + mx.erf(wide / math.sqrt(2))) / 2
        return self._norm(f"{name}.output", states + self._linear(f"{name}.output.dense", wide))

    def _linear(self, name: str, states: mx.array) -> mx.array:
        return mx.addmm(self._weights[f"{name}.bias"], states, self._weights[f"{name}.weight"].T)

    def _norm(self, name: str, states: mx.array) -> mx.array:
        weight, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return mx.fast.layer_norm(states, weight, bias, self._config.get("layer_norm_eps", 1e-12))


def _buckets(length: int, count: int) -> Any:
    """Half of the buckets look back and half ahead. Near tokens have one each, and far ones share on a log scale."""
    offsets = np.arange(length)[None, :] - np.arange(length)[:, None]
    side, distances = count // 2, np.abs(offsets)
    near = side // 2
    log_share = np.log(np.maximum(distances, 1) / near) / math.log(_FARTHEST / near)
    far = near + (log_share * (side - near) + 1e-6).astype(int)
    return (np.where(distances < near, distances, np.minimum(far, side - 1)) + side * (offsets > 0)).astype(np.int32)
