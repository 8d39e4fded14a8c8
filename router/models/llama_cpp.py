"""A `model` that is GGUF becomes a `command` for llama-server, and is one to all the rest of the router."""

import contextlib
import dataclasses
import os
from pathlib import Path

from router.config import Model
from router.config.resolved import digest
from router.config.variables import PORT, PROMPT_STORE
from router.errors import did_you_mean
from router.models import blas, gguf, weights
from router.models.command import LLAMA_SERVER
from router.models.sources import hub

# llama-server takes the whole context's cache at its start, so a model's own limit could cost many times its weights.
DEFAULT_CONTEXT = {"chat": 32768, "embedding": 2048, "rerank": 2048}
_OPTIONS = ("context_length",)
_KIND_FLAGS = {"embedding": "--embeddings", "rerank": "--reranking"}
_RANK_POOLING = 4
_CACHE_RAM = "LLAMA_ARG_CACHE_RAM"
_CACHE_BYTES_PER_VALUE = 2


def models_in(folder: Path) -> list[Path]:
    """One file for each model: of a split one, the first part. None if the folder is a model for MLX."""
    if (folder / "config.json").exists() and weights.has_own_weights(folder):
        return []
    return [path for path in weights.under(folder) if gguf.is_model(path) and path == weights.shards_of(path)[0]]


def served(model: Model) -> Model:
    """The model as it is, unless it is one GGUF model. Its `folder` is then the file."""
    with contextlib.suppress(OSError, ValueError):
        if model.entry.model and len(files := _files(model, model.entry.model)) == 1:
            return _as_command(model, files[0])
    return model


def is_served(model: Model) -> bool:
    return bool(model.entry.command and model.folder)


def why_not(model: Model) -> str | None:
    options = model.entry.options
    if unknown := sorted(options.keys() - {*_OPTIONS, *blas.OPTIONS}):
        advice = "A GGUF model takes context_length, and llama-server's LLAMA_ARG_* variables in `env`"
        return f"unknown option {unknown[0]!r}.{did_you_mean(unknown[0], _OPTIONS)} {advice}"
    if options.get("context_length") is not None and not _given_context(model):
        return "its context_length must be a whole number above 0"
    if model.entry.kind not in ("vlm", *DEFAULT_CONTEXT):
        return f"llama-server can't run a model of kind {model.entry.kind}"
    return None


def cache_bytes(header: gguf.Header, context_length: int) -> int:
    """For keys and values in half precision. It overstates models whose layers see only a window."""
    heads = header.number("attention.head_count")
    width = header.number("embedding_length") // heads if heads else 0
    widths = (header.number("attention.key_length") or width) + (header.number("attention.value_length") or width)
    per_layer = (header.number("attention.head_count_kv") or heads) * widths * _CACHE_BYTES_PER_VALUE
    return header.number("block_count") * per_layer * context_length


def _files(model: Model, source: str) -> list[Path]:
    if model.folder is None:
        # Some repos hold GGUF beside weights for MLX, which a download would fetch.
        snapshot = hub.snapshot(source, model.entry.revision) if "gguf" in source.lower() else None
        return models_in(snapshot) if snapshot else []
    if source.endswith(".gguf") and not model.folder.is_dir():
        # Its last link is not followed, since the hub's cache links each file to one with a hash for a name.
        return [Path(os.path.abspath(model.base / os.path.expanduser(source)))]
    return models_in(model.folder)


def _as_command(model: Model, file: Path) -> Model:
    entry, header = model.entry, gguf.read_shape(file)
    projectors = sorted(filter(gguf.is_projector, file.parent.glob("*.gguf")))
    if projectors and not _is_one_family(file):
        projectors = []
    kind = entry.kind or _kind(header, file.name.lower(), bool(projectors))
    usual = DEFAULT_CONTEXT.get(kind, DEFAULT_CONTEXT["chat"])
    context = str(_given_context(model) or min(header.number("context_length") or usual, usual))
    command = [LLAMA_SERVER, "--host", "127.0.0.1", "--port", PORT, "--model", str(file), "--alias", model.name]
    command += ["--ctx-size", context]
    if kind in _KIND_FLAGS:
        command += [_KIND_FLAGS[kind], "--batch-size", context, "--ubatch-size", context]  # a text is one batch
    else:
        command += ["--jinja", *(["--mmproj", str(projectors[0])] if projectors and kind == "vlm" else [])]
        command += ["--slot-save-path", PROMPT_STORE]
    changes = {"model": None, "command": tuple(command), "kind": kind, "env": _environment(model), "apis": ("chat",)}
    return dataclasses.replace(model, entry=entry.model_copy(update=changes), folder=file)


def _environment(model: Model) -> dict[str, str]:
    """By default the server keeps up to 8 GB of earlier prompts beside its slots, which no estimate would cover.

    A user may turn that on, but it can't be emptied or kept apart. So it is off with several keys, and with one it is
    tied to that key: a reload that changes the key changes the entry, which replaces the server.
    """
    env, keys = {_CACHE_RAM: "0"} | model.entry.env, model.key_digests
    if len(keys) > 1:
        return env | {_CACHE_RAM: "0"}
    return env | {"MLX_SWAP_CACHE_OWNER": digest(*keys)} if keys and env[_CACHE_RAM] != "0" else env


def _is_one_family(file: Path) -> bool:
    """Whether the models beside it are the same one at other sizes, so that a projector there must be its own."""
    siblings = [path for path in file.parent.glob("*.gguf") if gguf.is_model(path)]
    shapes = [gguf.read_shape(path) for path in siblings if path == weights.shards_of(path)[0]]
    return len({(shape.architecture, shape.number("embedding_length")) for shape in shapes}) == 1


def _kind(header: gguf.Header, name: str, has_projector: bool) -> str:
    pooling = header.number("pooling_type")
    is_encoder = pooling or "bert" in header.architecture
    if pooling == _RANK_POOLING or (is_encoder and "rerank" in name):
        return "rerank"
    if is_encoder:
        return "embedding"
    return "vlm" if has_projector else "chat"


def _given_context(model: Model) -> int | None:
    value = model.entry.options.get("context_length")
    return value if type(value) is int and 0 < value < 2**31 else None
