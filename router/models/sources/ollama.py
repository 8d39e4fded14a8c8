"""Ollama's store, which is only read. A manifest for each name lists the blobs that make up its model.

Names that share their weights are one model with aliases, each with its own system prompt and parameters.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from router.config import Config
from router.config.resolved import is_name
from router.config.schema import Entry
from router.models.llama_cpp import DEFAULT_CONTEXT
from router.models.sources import Place, Stored

LABEL = "Ollama"
LARGEST_TEXT_BYTES = 10**7
_LAYER = "application/vnd.ollama.image."
# llama-server takes these under Ollama's names. The others size Ollama's own runner.
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_penalty", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta"),
)
_UNUSABLE_LAYERS = {
    "tensor": "its weights are in Ollama's own format, which is not GGUF",
    "adapter": "it has an ADAPTER, which a GGUF model doesn't take. Run llama-server with --lora as a `command`",
    "messages": "it has MESSAGE lines, which would be left out. Run `ollama create` again without them",
}


@dataclass(frozen=True)
class _Manifest:
    name: str
    weights: Path
    projector: Path | None
    defaults: dict[str, Any]  # with its system prompt
    context_length: int | None


def places(config: Config) -> list[Place]:
    return [Place(LABEL, folder, _walk) for folder in _folders()]


def has(name: str) -> bool:
    wanted = name.casefold()
    names = (_name_of(path).casefold() for folder in _folders() for path in _manifests(folder))
    return any(wanted in (each, each.removesuffix(":latest")) for each in names)


def _folders() -> list[Path]:
    """The last is that of Ollama's service on Linux."""
    moved = [Path(os.path.abspath(os.path.expanduser(path))) for path in [os.environ.get("OLLAMA_MODELS")] if path]
    return [*moved, Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _manifests(store: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(path for path in store.glob("manifests/*/*/*/*") if not path.name.startswith("."))
    return []


def _name_of(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    return f"{host}/{owner}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")


def _walk(store: Path) -> Iterator[Stored]:
    by_weights: dict[Path, list[_Manifest]] = {}
    for path in _manifests(store):
        try:
            manifest = _read(store, path)
        except (OSError, ValueError) as error:
            yield Stored(_name_of(path), str(path), path.parent, problem=str(error))
        else:
            by_weights.setdefault(manifest.weights, []).append(manifest)
    for weights, manifests in by_weights.items():
        if named := [each for each in manifests if is_name(each.name)]:
            yield Stored(named[0].name, str(weights), store / "blobs", _entry(named), named[0].projector)


def _entry(manifests: list[_Manifest]) -> Entry:
    first, *others = manifests
    lengths = [each.context_length for each in manifests]
    longest = max(length or DEFAULT_CONTEXT["chat"] for length in lengths)
    return Entry(
        model=str(first.weights),
        defaults=first.defaults,
        aliases={each.name: dict.fromkeys(first.defaults) | each.defaults for each in others},
        options={"context_length": longest} if any(lengths) else {},
    )


def _read(store: Path, path: Path) -> _Manifest:
    """Raises OSError or ValueError."""
    try:
        layers = json.loads(_text(path))["layers"] or ()
        blobs = {each["mediaType"].removeprefix(_LAYER): _blob(store, each["digest"]) for each in layers}
        parameters = dict(json.loads(_text(blobs["params"]))) if "params" in blobs else {}
    except (LookupError, TypeError, AttributeError, RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not a manifest as Ollama writes them") from error
    if cause := next((cause for layer, cause in _UNUSABLE_LAYERS.items() if layer in blobs), None):
        raise ValueError(cause)
    if "model" not in blobs:
        raise ValueError("it has no weights here, as a model in Ollama's cloud")
    defaults = {name: parameters[name] for name in _SAMPLING if name in parameters}
    if limit := _count(parameters.get("num_predict")):
        defaults["max_tokens"] = limit
    if "system" in blobs:
        defaults["system"] = _text(blobs["system"])
    return _Manifest(
        _name_of(path), blobs["model"], blobs.get("projector"), defaults, _count(parameters.get("num_ctx"))
    )


def _blob(store: Path, digest: str) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        raise ValueError(digest)
    return store / "blobs" / digest.replace(":", "-")


def _text(path: Path) -> str:
    if path.stat().st_size > LARGEST_TEXT_BYTES:
        raise OSError(f"{path} is over {LARGEST_TEXT_BYTES // 10**6} MB")
    return path.read_text("utf-8-sig", "replace")


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
