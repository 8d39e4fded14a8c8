"""A model's kind, from its files. The upstream packages are read as files, because importing them takes seconds."""

import ast
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from workers.contract.kinds import EXTRA_MODULES, KINDS

# SAM-Audio, the one family that the separation worker runs, has no model_type. The worker looks for these too.
_SEPARATION_KEYS = frozenset({"audio_codec", "transformer"})
# Many speech models are built on a language model and declare themselves as one, so that only the name tells.
_NAMES = {
    "stt": frozenset({"asr", "stt"}),
    "tts": frozenset({"tts", "orpheus", "outetts", "soprano", "vyvotts", "maya1"}),
}


@dataclass(frozen=True)
class Detection:
    kind: str | None
    others: tuple[str, ...] = ()  # what it may also be, for the route asked for to decide


def detect(folder: Path, config: dict[str, Any], name: str) -> Detection:
    """`name` is the last part of the hub id or folder. Parent folders say nothing about a model."""
    model_type = architecture(config) or ""
    classes = str(config.get("architectures") or "")
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    runs_as_chat = model_type in _model_types("mlx_lm")
    is_language_model = "ForCausalLM" in classes or "LMHead" in classes or (runs_as_chat and not classes)
    if config.keys() >= _SEPARATION_KEYS:
        return Detection("separation")
    if "ForSequenceClassification" in classes or words & {"rerank", "reranker"}:
        return Detection("rerank")
    if (folder / "modules.json").exists() or words & {"embed", "embedding", "embeddings"}:
        return Detection("embedding")
    audio = _audio_kinds({model_type} if model_type else words)
    if named := [kind for kind in audio if words & _NAMES[kind]]:
        audio = named
    if len(audio) == 1 and (named or not runs_as_chat):
        return Detection(audio[0])
    if "vision_config" in config and not (audio and not runs_as_chat):
        return Detection("chat" if runs_as_chat and not has_extra("vlm") else "vlm")
    if (is_language_model and words & _NAMES["tts"]) or (model_type == "llama" and "acoustic_dim" in config):
        return Detection("tts")
    if (is_language_model and runs_as_chat) or (not audio and (is_language_model or runs_as_chat)):
        return Detection("chat", ("vlm", *audio))
    return Detection(None, tuple(KINDS if runs_as_chat or not audio else audio))


def architecture(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type") or config.get("architecture")
    return model_type if isinstance(model_type, str) else None


def has_extra(extra: str) -> bool:
    return all(map(_package_folder, EXTRA_MODULES[extra]))


def _audio_kinds(names: set[str]) -> list[str]:
    return [kind for kind in ("stt", "tts") if names & _model_types("mlx_audio", kind)]


def _package_folder(package: str) -> Path | None:
    importlib.invalidate_caches()  # the extra may have been installed since the router started
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


@cache
def _model_types(package: str, part: str = "") -> frozenset[str]:
    """The modules under `models`, and the other names that `utils.MODEL_REMAPPING` gives them."""
    root = _package_folder(package)
    if root is None:
        return frozenset()
    types = {path.stem for path in (root / part / "models").glob("[a-z]*")} - {"base"}
    source = (root / part / "utils.py").read_text(encoding="utf-8")
    if table := re.search(r"^MODEL_REMAPPING = (\{.*?^\})", source, re.MULTILINE | re.DOTALL):
        types.update(ast.literal_eval(table[1]))
    return frozenset(types)
