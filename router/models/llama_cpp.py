"""A `model` that is GGUF becomes a `command` for llama-server, and is one to all the rest of the router."""

import contextlib
import dataclasses
import os
from pathlib import Path

from router.config import Model
from router.config.resolved import digest
from router.config.variables import PORT, PROMPT_STORE
from router.errors import did_you_mean
from router.models import blas, gguf, quants, weights
from router.models.command import LLAMA_SERVER
from router.models.sources import hub

# llama-server takes the whole context's cache at its start, so a model's own limit could cost many times its weights.
DEFAULT_CONTEXT = {"chat": 32768, "embedding": 2048, "rerank": 2048}
_OPTIONS = ("context_length",)
_KIND_FLAGS = {"embedding": "--embeddings", "rerank": "--reranking"}
_RANK_POOLING = 4
_CACHE_RAM = "LLAMA_ARG_CACHE_RAM"
CACHE_NUMBER_BYTES = 2
# Only Ollama's own engine has these architectures, or reads a model's eyes and ears from its one file.
_OLLAMAS_ARCHITECTURES = ("gptoss", "mllama", "glm4moelite", "deepseekocr")
_OLLAMAS_PARTS = ("vision.block_count", "audio.block_count")


def models_in(folder: Path) -> list[Path]:
    """One file for each model: of a split one, the first part. None if the folder is a model for MLX."""
    if (folder / "config.json").exists() and weights.has_own_weights(folder):
        return []
    return [path for path in weights.under(folder) if gguf.is_model(path) and path == weights.shards_of(path)[0]]


def served(model: Model, projector: Path | None = None) -> Model:
    """The model as it is, unless it is one GGUF model. Its `folder` is then the file, once that has been downloaded."""
    with contextlib.suppress(OSError, ValueError):
        if model.folder and model.entry.model and len(files := _files(model, model.folder, model.entry.model)) == 1:
            return as_command(model, files[0], projector)
        if model.hub and not model.folder and _means_gguf(model):
            whole = list(downloaded(model).values())
            return as_command(model, whole[0]) if len(whole) == 1 else _running(model, [LLAMA_SERVER, str(model.hub)])
    return model


def is_served(model: Model) -> bool:
    return bool(model.entry.command and (model.folder or model.hub))


def downloaded(model: Model) -> dict[str, Path]:
    """The whole GGUF models in the hub's cache that its name may mean: the first shard of each, by its stem."""
    assert model.hub
    files = hub.gguf_files(model.hub.repo_id, model.hub.revision)
    firsts = {stem: files[shards[0]] for stem, shards in quants.models(files).items()}
    stems = quants.matching(firsts, model.hub.quant) if model.hub.quant else firsts
    return {stem: firsts[stem] for stem in stems if all(map(Path.exists, weights.shards_of(firsts[stem])))}


def why_not(model: Model) -> str | None:
    options = model.entry.options
    if unknown := sorted(options.keys() - {*_OPTIONS, *blas.OPTIONS}):
        advice = "A GGUF model takes context_length, and llama-server's LLAMA_ARG_* variables in `env`"
        return f"unknown option {unknown[0]!r}.{did_you_mean(unknown[0], _OPTIONS)} {advice}"
    if options.get("context_length") is not None and not _given_context(model):
        return "its context_length must be a whole number above 0"
    if model.entry.kind not in (None, "vlm", *DEFAULT_CONTEXT):
        return f"llama-server can't run a model of kind {model.entry.kind}"
    return None


def why_not_header(model: Model, header: gguf.Header) -> str | None:
    advice = "Get a GGUF or an MLX conversion of it from the hub: see `mlx-swap search`"
    if header.architecture in _OLLAMAS_ARCHITECTURES or any(map(header.number, _OLLAMAS_PARTS)):
        return f"llama-server can't load this layout of {header.architecture}, which is Ollama's own. {advice}"
    is_chat = model.entry.kind in ("chat", "vlm")
    if is_chat and model.folder and gguf.is_ollamas(model.folder) and "tokenizer.chat_template" not in header.values:
        return f"its GGUF has no chat template, and llama-server can't read Ollama's. {advice}"
    return None


def _means_gguf(model: Model) -> bool:
    """Some repos hold GGUF beside weights for MLX. A download that has ended has settled which of them are meant."""
    assert model.hub
    repo_id, revision = model.hub.repo_id, model.hub.revision
    if model.hub.quant:
        return True
    folder = hub.snapshot(repo_id, revision)
    if folder and (folder / "config.json").exists() and weights.has_own_weights(folder):
        return False
    was_fetched = folder and hub.whole_mark(repo_id, folder.name).exists()
    return "gguf" in repo_id.lower() or bool(was_fetched and downloaded(model))


def _files(model: Model, folder: Path, source: str) -> list[Path]:
    if gguf.is_gguf(Path(source)) and not folder.is_dir():
        # Its last link is not followed, since the hub's cache links each file to one with a hash for a name.
        return [Path(os.path.abspath(model.base / os.path.expanduser(source)))]
    return models_in(folder)


def _projectors(file: Path) -> list[Path]:
    """A repo keeps its large quantizations in folders, and their one projector above those."""
    folders = [file.parent, *file.parents[1:2]] if file.parts[-4:-3] == ("snapshots",) else [file.parent]
    found = (sorted(filter(gguf.is_projector, folder.glob("*.gguf"))) for folder in folders)
    projectors = next(filter(None, found), [])
    return projectors if projectors and _is_one_family(file) else []


def as_command(model: Model, file: Path, projector: Path | None = None) -> Model:
    entry, header = model.entry, gguf.read_shape(file)
    projectors = [projector] if projector else _projectors(file)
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
    return _running(model, command, kind, file)


def _running(model: Model, command: list[str], kind: str | None = None, file: Path | None = None) -> Model:
    changes = {"model": None, "command": tuple(command), "env": _environment(model), "apis": ("chat",)}
    entry = model.entry.model_copy(update=changes | {"kind": kind or model.entry.kind})
    return dataclasses.replace(model, entry=entry, folder=file)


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
