"""A model for MLX, and why a built-in worker would surely fail to load it, as far as its entry and its files show."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from router.config import Model
from router.config.resolved import absolute
from router.models import blas, weights
from router.models.sources import hub
from workers.contract import adapters, backends, speech, vectors
from workers.contract.installing import install_step
from workers.contract.options import FOLDER_OPTIONS, OPTIONS

_TEXT_KINDS = ("chat", "vlm", "embedding", "rerank")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", ".model", ".tiktoken", ".spm", ".py")
_VISION_WEIGHT = re.compile(
    r"vis(ion|ual)|image|img|patch|vit\b|vpm|clip|siglip|projector|connector|aligner|multi_?modal"
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    name: str  # the last part of its hub id or folder
    config: dict[str, Any]
    files: list[Path]  # its weights

    @cached_property
    def has_vision(self) -> bool:
        """A conversion for text alone keeps the `vision_config` of the model that it came from, but not the weights."""
        if not isinstance(self.config.get("vision_config"), dict):
            return False
        names = [name for path in self.files for name in weights.tensors(path)]
        return any(map(_VISION_WEIGHT.search, names)) or not any("embed_tokens" in name for name in names)


def lacks(checkpoint: Checkpoint, kind: str | None) -> str | None:
    """A file that it needs and doesn't have, which a download may bring."""
    if not (checkpoint.folder / "config.json").exists():
        return "config.json"
    if kind in _TEXT_KINDS and not any(path.name.endswith(_TOKENIZER_FILES) for path in _beside(checkpoint.folder)):
        return "a tokenizer, such as tokenizer.json"
    return None


def to_fetch(checkpoint: Checkpoint, kind: str | None) -> speech.Processor | None:
    """Another repo's files that it needs, and that aren't in the hub's cache yet."""
    if kind != "stt":
        return None
    processor = speech.missing_processor(kind, checkpoint.folder, checkpoint.config, checkpoint.name)
    folder = hub.snapshot(processor.repo_id) if processor else None
    return None if processor and folder and all((folder / name).is_file() for name in processor.files) else processor


def warnings(model: Model, checkpoint: Checkpoint, kind: str | None) -> tuple[str, ...]:
    """What is amiss in its entry, though it will load."""
    if kind == "chat" and not model.entry.kind and checkpoint.has_vision and not backends.has_extra("vlm"):
        choice = f"To keep it so, set `kind: chat`. For images, install the extra with: {install_step('vlm')}"
        return (f"it runs as a chat model, without images, only until the vlm extra is installed. {choice}",)
    if kind is None or kind in _TEXT_KINDS:
        return ()
    return tuple(speech.warnings(kind, checkpoint.config, checkpoint.name, _own_options(model)))


def why_not(model: Model, checkpoint: Checkpoint, kind: str) -> str | None:
    """The first cause that stops it from running as this kind."""
    return next((cause.removesuffix(".") for cause in _causes(model, checkpoint, kind) if cause), None)


def why_not_entry(model: Model, kind: str) -> str | None:
    """The causes that need none of its files, and so are known before a download."""
    if advice := backends.missing_extra(kind):
        return advice
    options = _own_options(model)
    if kind in OPTIONS:
        try:
            OPTIONS[kind].read(options, kind)
        except ValueError as error:
            return str(error).removesuffix(".")
    causes = (_why_not_folder(key, options[key], model) for key in FOLDER_OPTIONS if options.get(key))
    return next(filter(None, causes), None) if kind in _TEXT_KINDS else None


def _causes(model: Model, checkpoint: Checkpoint, kind: str) -> Iterator[str | None]:
    folder = checkpoint.folder
    yield weights.damage(folder, checkpoint.files)
    if missing := lacks(checkpoint, kind):
        yield f"{folder} lacks {missing}"
    yield why_not_entry(model, kind)
    if kind not in _TEXT_KINDS:
        yield speech.why_not(kind, folder, checkpoint.config, checkpoint.name, _own_options(model))
        return
    is_chat = kind in ("chat", "vlm")
    yield _why_not_chat(model, checkpoint, kind) if is_chat else vectors.why_not(kind, folder, checkpoint.config)
    prefix = "model" if kind == "chat" else ""  # mlx-lm reads no others
    if not any(path.match(f"{prefix}*.safetensors") and path.parent == folder for path in checkpoint.files):
        yield f"{folder} has no {prefix}*.safetensors, and MLX reads no other weights for a text model"
    for path in filter(_is_cut, (folder / "tokenizer.json", folder / "tokenizer_config.json")):
        yield f"{path} is cut short, or is not JSON. Download it again"


def _why_not_chat(model: Model, checkpoint: Checkpoint, kind: str) -> str | None:
    if code := checkpoint.config.get("model_file"):
        if not model.entry.trust_remote_code:
            return f"its architecture is in its own {code}. If you trust that code, set `trust_remote_code: true`"
        return None if (checkpoint.folder / str(code)).is_file() else f"it lacks {code}. Run `mlx-swap pull`"
    if backends.may_run(kind, checkpoint.config):
        return None
    if (declared := backends.architecture(checkpoint.config)) is None:
        return f"its config.json has no model_type, which {backends.package_of(kind)} needs"
    other = next((each for each in ("chat", "vlm", "stt", "tts") if declared in backends.model_types(each)), None)
    return f"{backends.package_of(kind)} has no architecture {declared!r}" + (f". Try `kind: {other}`" if other else "")


def _why_not_folder(option: str, value: Any, model: Model) -> str | None:
    folder = absolute(str(value), model.base)
    if not folder.is_dir():
        return f"its {option}, {folder}, is not a folder"
    if option == "adapter_path":
        try:
            adapters.when_written(folder, lambda: adapters.describe(folder))
        except adapters.BadAdapter as error:
            # What mlx-lm or mlx-vlm wrote, they can build into the model.
            if not (isinstance(error, adapters.NeedsOwnWorker) and (folder / adapters.MLX_FILE).is_file()):
                return f"its {option} can't be used: {error}"
        return None
    missing = [] if (folder / "config.json").is_file() else ["config.json"]
    missing += weights.missing_shards(folder) if weights.in_folder(folder) else ["weights"]
    if missing:
        return f"its {option}, {folder}, lacks {missing[0]}"
    return weights.damage(folder, weights.in_folder(folder))


def _own_options(model: Model) -> dict[str, Any]:
    return {name: value for name, value in model.entry.options.items() if name not in blas.OPTIONS}


def _beside(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file()]


def _is_cut(path: Path) -> bool:
    """Judged by its last bytes, since parsing a large tokenizer would hold up the router."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 256))
        return not file.read().rstrip().endswith(b"}")
