"""What the installed backends support, for a router that never imports them.

Their model modules are listed without an import. A table of theirs takes seconds to import, so a short-lived process is
asked for it once, and the answer is kept for as long as the table's file is unchanged. The answers of the pinned
versions come with the package, so that a first start asks nothing. To renew those:

    python -m workers.contract.backends > workers/contract/backends.jsonl
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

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
_REMAPPINGS = {
    "chat": "mlx_lm.utils.MODEL_REMAPPING",
    "vlm": "mlx_vlm.utils.MODEL_REMAPPING",
    "stt": "mlx_audio.stt.utils.MODEL_REMAPPING",
    "tts": "mlx_audio.tts.utils.MODEL_REMAPPING",
}
_CHAT_BY_CLASS = "mlx_lm.utils.MODEL_ARCHITECTURE_REMAPPING"
WHISPER_LANGUAGES = "mlx_audio.stt.models.whisper.tokenizer.LANGUAGES"
TABLES = (*_REMAPPINGS.values(), _CHAT_BY_CLASS, WHISPER_LANGUAGES)

PACKAGED_ANSWERS = Path(__file__).with_suffix(".jsonl")
_ASK_SECONDS = 120
_asking = threading.Lock()


def architecture(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type") or config.get("architecture")
    return model_type if isinstance(model_type, str) else None


def model_types(kind: str) -> frozenset[str]:
    """Every type that a config may declare. Empty if the backend isn't installed."""
    return families(kind).union(remapping(kind)) if is_installed(_BACKENDS[kind][0]) else frozenset()


def may_run(kind: str, config: dict[str, Any]) -> bool:
    """For `chat` and `vlm`: whether the backend has the architecture."""
    model_type, classes = architecture(config) or "", config.get("architectures")
    if kind == "vlm":
        return model_type.lower() in model_types(kind)
    named = classes if isinstance(classes, list) else [classes]
    return model_type in model_types(kind) or any((model_type, str(each)) in ask(_CHAT_BY_CLASS) for each in named)


@cache
def families(kind: str) -> frozenset[str]:
    """The backend's model modules, such as `whisper`. In mlx-audio each is a package, and the rest is shared code."""
    paths = source(kind, "models").glob("[A-Za-z]*")
    return frozenset(path.stem for path in paths if path.is_dir() or package_of(kind) != "mlx-audio") - {"base"}


def remapping(kind: str) -> dict[Any, str]:
    """The family for each type that isn't a family's own name."""
    return ask(_REMAPPINGS[kind])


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


def source(kind: str, path: str) -> Path:
    package, part = _BACKENDS[kind]
    return _folder_of(package) / part / path


def ask(table: str) -> dict[Any, str]:
    """A backend's dictionary, by its dotted name. Raises LookupError. Keep it off the event loop."""
    with _asking:
        answer = _answer(table)
    if isinstance(answer, str):
        raise LookupError(f"asking for {table} failed ({answer}). Install the version that mlx-swap requires")
    return answer


@cache
def _answer(table: str) -> dict[Any, str] | str:
    """The table, or why there is none, so that a broken install isn't asked again for each model."""
    key = _key(table)
    kept = platformdirs.user_cache_path("mlx-swap") / f"backend-{key}.jsonl"
    for path in (PACKAGED_ANSWERS, kept):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return _read(path.read_bytes(), key)
    command = [sys.executable, "-P", "-m", __name__, table]
    try:
        printed = subprocess.run(command, capture_output=True, check=True, timeout=_ASK_SECONDS).stdout
    except subprocess.CalledProcessError as error:
        return str(error.stderr.decode(errors="replace")).strip().rpartition("\n")[2] or f"status {error.returncode}"
    except subprocess.TimeoutExpired:
        return f"no answer in {_ASK_SECONDS} s"
    with contextlib.suppress(OSError):  # the next start asks again
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_bytes(printed)
        draft.replace(kept)
    return _read(printed, key)


def _read(lines: bytes, key: str) -> dict[Any, str]:
    items = {answer["key"]: answer["items"] for answer in map(json.loads, lines.splitlines())}[key]
    return {tuple(name) if isinstance(name, list) else name: value for name, value in items}


def _key(table: str) -> str:
    """By content, since an install from a project's main branch has the version number of its last release."""
    package, *module, _ = table.split(".")
    content = _folder_of(package).joinpath(*module).with_suffix(".py").read_bytes()
    return f"{table}-{hashlib.sha256(content).hexdigest()[:16]}"


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise LookupError(f"{package.replace('_', '-')} is not installed. Install mlx-swap again.")
    return Path(spec.origin).parent


if __name__ == "__main__":
    for asked in sys.argv[1:] or TABLES:
        with contextlib.redirect_stdout(sys.stderr):  # an import may print
            module, _, attribute = asked.rpartition(".")
            items = list(getattr(importlib.import_module(module), attribute).items())
        print(json.dumps({"key": _key(asked), "items": items}))
