"""What a model's config.json says about it."""

import json
from pathlib import Path
from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


def text_config(folder: str) -> dict[str, Any]:
    """config.json, with the language model's own settings on top where it has a section for them."""
    config: dict[str, Any] = json.loads(Path(folder, "config.json").read_bytes())
    return {**config, **(config.get("text_config") or {})}


def context_tokens(config: dict[str, Any]) -> int | None:
    length = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), 0)
    if length <= 0:
        return None
    # Some checkpoints give the length before their position scaling, and some the length after it.
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    factor = scaling.get("factor")
    if not isinstance(factor, int | float):
        return int(length)
    return int(max(length, factor * (scaling.get("original_max_position_embeddings") or length)))
