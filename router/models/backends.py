"""Which architectures the installed backends have. They are read as files, because importing them takes seconds."""

import ast
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from workers.contract.installing import install_step
from workers.contract.kinds import EXTRA_MODULES, KINDS

# For each kind: the package that runs it, and its part that has `models/` and `utils.py`.
_BACKENDS = {"chat": ("mlx_lm", ""), "vlm": ("mlx_vlm", ""), "stt": ("mlx_audio", "stt"), "tts": ("mlx_audio", "tts")}


@dataclass(frozen=True)
class _Backend:
    model_types: frozenset[str] = frozenset()  # its modules, and the other names that `MODEL_REMAPPING` gives them
    mentioned: frozenset[str] = frozenset()  # the strings in its loader, which has rules of its own for a few models


def architecture(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type") or config.get("architecture")
    return model_type if isinstance(model_type, str) else None


def model_types(kind: str) -> frozenset[str]:
    return _backend(kind).model_types


def may_run(kind: str, config: dict[str, Any]) -> bool:
    """For `chat` and `vlm`. False only where the backend would surely refuse the model."""
    backend, model_type = _backend(kind), architecture(config) or ""
    known = backend.model_types | backend.mentioned
    if model_type in known or (kind == "vlm" and model_type.lower() in known):
        return True
    classes = config.get("architectures")
    return isinstance(classes, list) and not backend.mentioned.isdisjoint(map(str, classes))


def package_of(kind: str) -> str:
    return _BACKENDS[kind][0].replace("_", "-")


def has_extra(extra: str) -> bool:
    return all(map(_package_folder, EXTRA_MODULES[extra]))


def missing_extra(kind: str) -> str | None:
    extra = KINDS[kind].extra
    if extra is None or has_extra(extra):
        return None
    return f"{kind} models need the {extra} extra. Install it with: {install_step(extra)}"


def _package_folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None:
        importlib.invalidate_caches()  # it may have been installed since the router started
        spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _backend(kind: str) -> _Backend:
    package, part = _BACKENDS[kind]
    root = _package_folder(package)
    return _read_backend(root / part) if root else _Backend()


@cache
def _read_backend(folder: Path) -> _Backend:
    types = {path.stem for path in (folder / "models").glob("[A-Za-z]*")} - {"base"}
    source = (folder / "utils.py").read_text(encoding="utf-8")
    table = re.search(r"^MODEL_REMAPPING = (\{.*?^\})", source, re.MULTILINE | re.DOTALL)
    if table is None:
        raise ValueError(f"{folder / 'utils.py'} has no MODEL_REMAPPING: this version of the package is not supported")
    types.update(ast.literal_eval(table[1]))
    return _Backend(frozenset(types), frozenset(re.findall(r'"(\w+)"', source)))
