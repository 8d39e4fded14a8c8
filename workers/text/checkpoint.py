"""What a model's files say about it, and the settings that follow."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

MIN_PROMPT_CACHE_BYTES = 256 * 2**20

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


def local_folder(option: str, name: str | None) -> str | None:
    """The folder that an option names. Given anything else, the backends would download in the middle of a load."""
    if name is None:
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise ValueError(f"the option {option} must name a local folder, and {folder.absolute()} is not one.")
    return str(folder.absolute())


def prompt_cache_bytes(folder: str, configured_bytes: int | None) -> int:
    """The cache counts toward the worker's charge, so by default it stays in proportion to the model."""
    if configured_bytes is not None:
        return configured_bytes
    return max(MIN_PROMPT_CACHE_BYTES, sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) // 2)


def prefill_step_tokens(configured_tokens: int | None) -> int:
    """Progress is reported, and a departed client noticed, only between steps, so on a CPU they must be short."""
    return configured_tokens or (2048 if mx.metal.is_available() else 128)
