"""What can be known about a model without starting it. It reads files, so keep it off the event loop."""

import hashlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from router.config import Model
from router.config.resolved import HUB_ID
from router.models import details, detect, hub, weights
from router.models.details import Details
from router.models.weights import Weights
from workers.contract.kinds import KINDS, install_step


class Unusable(Exception):
    """The model can't start, which is found out before anything is evicted for it."""


class NoSuchModel(Unusable):
    """The hub doesn't have it."""


@dataclass(frozen=True)
class Located:
    weights: Weights = field(default_factory=Weights)
    folder: Path | None = None
    architecture: str | None = None
    kind: str | None = None
    other_kinds: tuple[str, ...] = ()
    damage: str | None = None  # its kind and size can be told, but its load would fail
    details: Details = field(default_factory=Details)
    context_length: int | None = None  # in tokens
    capabilities: tuple[str, ...] = ()  # in Ollama's words

    @property
    def modified_at(self) -> float:
        """When its newest weight file was written, in seconds since 1970. 0 if it has none."""
        return max((mtime_ns for *_, mtime_ns in self.weights.stamp), default=0) / 10**9

    @property
    def digest(self) -> str:
        """64 hex digits that change when a weight file does. The files' content is not read for it."""
        return hashlib.sha256(repr(self.weights.stamp).encode()).hexdigest()


def missing_extra(kind: str) -> str | None:
    extra = KINDS[kind].extra
    if extra is None or detect.has_extra(extra):
        return None
    return f"{kind} models need the {extra} extra. Install it with: {install_step(extra)}"


def locate(model: Model) -> Located | None:
    """None if it has to be downloaded first."""
    try:
        if model.entry.command:
            return _locate_command(model, model.entry.command)
        return _locate_builtin(model, model.entry.model) if model.entry.model else Located()
    except (OSError, ValueError) as error:
        raise Unusable(f"can't read its files: {error}") from error


def _locate_builtin(model: Model, source: str) -> Located | None:
    if model.entry.kind and (advice := missing_extra(model.entry.kind)):
        raise Unusable(advice)
    folder = model.folder or hub.cached_snapshot(source, model.entry.revision)
    if folder is None:
        return None
    if not folder.is_dir():
        raise Unusable(f"{folder} is not a folder, and {source!r} is not a Hugging Face id like 'owner/name'")
    if not (files := weights.in_folder(folder)):
        raise Unusable(f"{folder} has no weight files")
    if not model.folder and not any(file.suffix in weights.MLX_SUFFIXES for file in files):
        return None  # another program fetched its own format, and the hub may have MLX's too
    if files[0].suffix in (".gguf", ".onnx"):
        raise Unusable(f"MLX can't run {files[0].name}. Serve it with a `command`, such as llama-server")
    if missing := weights.missing_shards(folder):
        raise Unusable(f"{folder} lacks {missing[0]}")
    config = weights.read_json(folder / "config.json")
    given = model.entry.kind
    found = detect.Detection(given) if given else detect.detect(folder, config, _own_name(source, folder))
    if found.kind and (advice := missing_extra(found.kind)):
        raise Unusable(advice)
    is_kokoro = found.kind == "tts" and "kokoro" in (detect.architecture(config) or _own_name(source, folder)).lower()
    if is_kokoro and not detect.has_extra("kokoro"):
        raise Unusable(f"Kokoro needs a phonemizer. Install it with: {install_step('kokoro')}")
    # A listed model keeps its kind whatever route is asked for: its owner can set `kind`.
    others = () if model.listed and found.kind else (*filter(None, [found.kind]), *found.others)
    damage = weights.damage(folder, files)
    described = details.describe(folder, config, files, model.entry.options)
    context_length = details.context_length(folder, config, found.kind, model.entry.options)
    capabilities = details.capabilities(config, found.kind, described)
    architecture = detect.architecture(config)
    return Located(
        weights.weigh(files), folder, architecture, found.kind, others, damage, described, context_length, capabilities
    )


def _own_name(source: str, folder: Path) -> str:
    in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if in_cache else Path(source).name or folder.name


def _locate_command(model: Model, command: tuple[str, ...]) -> Located:
    program = str(model.base / command[0]) if os.sep in command[0] else command[0]
    if not shutil.which(program, path=model.entry.env.get("PATH")):
        raise Unusable(f"{command[0]!r} is not a program on PATH, or can't be run")
    files: dict[Path, None] = {}
    for argument in command[1:]:
        files |= dict.fromkeys(_weights_named(argument.partition("=")[2] or argument, model.base))
    return Located(weights.weigh(files))


def _weights_named(argument: str, base: Path) -> list[Path]:
    path = base / os.path.expanduser(argument)
    if os.path.isfile(path):
        return list(filter(os.path.isfile, weights.shards_of(path))) if path.suffix in weights.SUFFIXES else []
    if os.path.isdir(path):
        # Without this test, any folder that a command mentions would be weighed with all the models in it.
        return weights.in_folder(path) if (path / "config.json").exists() else []
    snapshot = hub.cached_snapshot(argument) if HUB_ID.fullmatch(argument) else None
    return weights.in_folder(snapshot) if snapshot and (snapshot / "config.json").exists() else []


def why_unusable(found: Located | Unusable | None) -> str | None:
    return str(found) if isinstance(found, Unusable) else found.damage if found else None


def locate_all(models: list[Model]) -> dict[str, Located | Unusable | None]:
    found: dict[str, Located | Unusable | None] = {}
    for model in models:
        try:
            found[model.name] = locate(model)
        except Unusable as error:
            found[model.name] = error
    return found
