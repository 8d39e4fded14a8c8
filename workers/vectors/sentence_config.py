"""What a sentence-transformers checkpoint declares: how much text it reads, and how token states become a vector."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn

from workers.contract.vectors import architecture, declared_modules

DEFAULT_MAX_TOKENS = 512
# Tokenizers that declare no length carry a huge number in its place.
_NO_LIMIT = 1_000_000

_OLD_POOLING_KEYS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "Identity": lambda vectors: vectors,
    "Tanh": mx.tanh,
    "Sigmoid": mx.sigmoid,
    "ReLU": nn.relu,
    "GELU": nn.gelu,
    "SiLU": nn.silu,
}


def read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def max_tokens(folder: Path, config: dict[str, Any], tokenizer: Any, chosen: int | None) -> int:
    """The least of the declared limits. The option replaces them, but a model has no positions past its last."""
    positions = config.get("max_position_embeddings")
    if isinstance(positions, int) and architecture(config) in ("mpnet", "xlm_roberta"):
        positions -= 2  # these count from the padding token's id
    declared = read_json(folder / "sentence_bert_config.json").get("max_seq_length"), tokenizer.model_max_length
    limits = [positions, *([chosen] if chosen else declared)]
    real = [int(limit) for limit in limits if isinstance(limit, int | float) and 0 < limit < _NO_LIMIT]
    return min(real, default=chosen or DEFAULT_MAX_TOKENS)


def pooling_config(folder: Path) -> dict[str, Any] | None:
    path = next((path for module, path in declared_modules(folder) if module == "Pooling"), folder / "1_Pooling")
    return read_json(path / "config.json") or None


class Head:
    """The modules that follow the transformer."""

    def __init__(self, folder: Path, pooling: dict[str, Any]) -> None:
        modes = pooling.get("pooling_mode")
        modes = modes or [mode for key, mode in _OLD_POOLING_KEYS.items() if pooling.get(f"pooling_mode_{key}")]
        self._modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if unknown := set(self._modes) - set(_OLD_POOLING_KEYS.values()):
            raise ValueError(f"the checkpoint declares the pooling mode {unknown.pop()!r}, which this worker lacks.")
        self._steps = [
            _dense(path) if module == "Dense" else unit_length
            for module, path in declared_modules(folder)
            if module in ("Dense", "Normalize")
        ]

    def __call__(self, states: mx.array, mask: mx.array) -> mx.array:
        states = states.astype(mx.float32)
        vectors = mx.concatenate([_pooled(mode, states, mask) for mode in self._modes], axis=-1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors


def unit_length(vectors: mx.array) -> mx.array:
    return vectors / mx.maximum(mx.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _pooled(mode: str, states: mx.array, mask: mx.array) -> mx.array:
    """The padding may be on either side."""
    rows, is_token = mx.arange(states.shape[0]), mask[:, :, None].astype(mx.bool_)
    if mode == "cls":
        return states[rows, mx.argmax(mask, axis=1)]
    if mode == "lasttoken":
        return states[rows, mx.argmax(mx.cumsum(mask, axis=1), axis=1)]
    if mode == "max":
        return mx.where(is_token, states, -mx.inf).max(axis=1)
    weights = (mx.cumsum(mask, axis=1) * mask if mode == "weightedmean" else mask)[:, :, None].astype(mx.float32)
    total = (mx.where(is_token, states, 0) * weights).sum(axis=1)
    return total / (weights.sum(axis=1).sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(axis=1))


def _dense(folder: Path) -> Callable[[mx.array], mx.array]:
    config = read_json(folder / "config.json")
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise ValueError(f"the Dense module {folder.name} has the activation {name}, which this worker lacks.")
    weights: Any = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    return partial(_through_dense, weights, _ACTIVATIONS[name], bool(config.get("use_residual")))


def _through_dense(
    weights: dict[str, mx.array], activation: Callable[[mx.array], mx.array], residual: bool, vectors: mx.array
) -> mx.array:
    result = activation(vectors @ weights["linear.weight"].T + weights.get("linear.bias", 0))
    if not residual:
        return result
    return result + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)
