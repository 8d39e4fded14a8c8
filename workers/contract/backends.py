"""What the installed backends have. They are read as files, because importing one takes seconds and brings MLX."""

import ast
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import Any

from workers.contract.installing import install_step
from workers.contract.kinds import EXTRA_MODULES, KINDS

# For each kind: the package that runs it, and its part that has `models/` and `utils.py`.
_BACKENDS = {
    "chat": ("mlx_lm", ""),
    "vlm": ("mlx_vlm", ""),
    "stt": ("mlx_audio", "stt"),
    "tts": ("mlx_audio", "tts"),
    "separation": ("mlx_audio", "sts"),
}


def architecture(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type") or config.get("architecture")
    return model_type if isinstance(model_type, str) else None


def model_types(kind: str) -> frozenset[str]:
    """Every type that a config may declare. Empty if the backend isn't installed."""
    return families(kind).union(remapping(kind)) if is_installed(_BACKENDS[kind][0]) else frozenset()


def may_run(kind: str, config: dict[str, Any]) -> bool:
    """For `chat` and `vlm`. False only where the backend would surely refuse the model."""
    model_type, mentioned = architecture(config) or "", _mentioned(kind)
    known = model_types(kind) | mentioned
    if model_type in known or (kind == "vlm" and model_type.lower() in known):
        return True
    classes = config.get("architectures")
    return isinstance(classes, list) and not mentioned.isdisjoint(map(str, classes))


def package_of(kind: str) -> str:
    return _BACKENDS[kind][0].replace("_", "-")


def is_installed(module: str) -> bool:
    if importlib.util.find_spec(module):
        return True
    importlib.invalidate_caches()  # it may have been installed since the router started
    return importlib.util.find_spec(module) is not None


def has_extra(extra: str) -> bool:
    return all(map(is_installed, EXTRA_MODULES[extra]))


def missing_extra(kind: str) -> str | None:
    extra = KINDS[kind].extra
    if extra is None or has_extra(extra):
        return None
    return f"{kind} models need the {extra} extra. Install it with: {install_step(extra)}"


@cache
def families(kind: str) -> frozenset[str]:
    """The backend's model modules, such as `whisper`. In mlx-audio each is a folder, and the files are shared code."""
    paths = source(kind, "models").glob("[A-Za-z]*")
    return frozenset(path.stem for path in paths if path.is_dir() or package_of(kind) != "mlx-audio") - {"base"}


def remapping(kind: str) -> dict[Any, str]:
    """The family for each type that isn't a family's own name."""
    return table(kind, "utils.py", "MODEL_REMAPPING")


@cache
def table(kind: str, file: str, name: str) -> dict[Any, str]:
    found = re.search(rf"^{name} = (\{{.*?^\}})", _text(kind, file), re.MULTILINE | re.DOTALL)
    if found is None:
        raise LookupError(f"{package_of(kind)}'s {file} has no {name}. Install the version that mlx-swap requires.")
    return dict(ast.literal_eval(found[1]))


def source(kind: str, path: str) -> Path:
    package, part = _BACKENDS[kind]
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise LookupError(f"{package_of(kind)} is not installed. Install mlx-swap again.")
    return Path(spec.origin).parent / part / path


@cache
def _mentioned(kind: str) -> frozenset[str]:
    """The strings in the backend's loader, which has rules of its own for a few models."""
    return frozenset(re.findall(r'"(\w+)"', _text(kind, "utils.py")))


def _text(kind: str, file: str) -> str:
    return source(kind, file).read_text(encoding="utf-8")
