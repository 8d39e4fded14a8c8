"""What a `command` shows without running it: its program, and the weights that its arguments name."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from router.config import Model
from router.config.hub_names import HUB_ID
from router.models import gguf, weights
from router.models.sources import hub

LLAMA_SERVER = "llama-server"

# With one of these in a command, its paths are another machine's or folder's, or the program fetches the files itself.
_ELSEWHERE = {"docker", "podman", "nerdctl", "container", "ssh", "kubectl", "chroot", "bwrap", "flatpak", "apptainer"}
_ELSEWHERE |= {"-C", "--chdir"}
_ELSEWHERE |= {"-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "--mmproj-url", "-dr", "--docker-repo"}
_MODEL_FLAGS = {"-m", "--model", "--model-path", "-md", "--model-draft", "--draft-model", "--mmproj", "--adapter-path"}
# What follows these is a name, a script's text, or a file that the program writes.
_OTHER_FLAGS = re.compile(r"-a|-\w*c|--.*(alias|name|out|output|save|cache|log|events|key).*")
_INTERPRETERS = re.compile(r"python[\d.]*|node|sh|bash|zsh")


def missing_program(model: Model) -> str | None:
    name = (model.entry.command or ("",))[0]
    if not (found := _find_program(model)):
        how = "`brew install llama.cpp`" + ("" if sys.platform == "darwin" else " or from conda-forge")
        advice = f". Install llama.cpp, as with {how}" if name == LLAMA_SERVER else ""
        return f"{name!r} is not a program on PATH, or can't be run{advice}"
    if (runner := _runner_of(found)) and not os.path.exists(model.base / runner):
        return f"{found} is a script for {runner!r}, which doesn't exist"
    return None


def _find_program(model: Model) -> str | None:
    name = (model.entry.command or ("",))[0]
    return shutil.which(str(model.base / name) if os.sep in name else name, path=model.entry.env.get("PATH"))


def missing(model: Model) -> str | None:
    """The script or weights that it names and that aren't there."""
    command, found = model.entry.command or (), _find_program(model) or ""
    program = command[0]
    script = command[1] if len(command) > 1 and _INTERPRETERS.fullmatch(Path(program).name) else ""
    if script.endswith((".py", ".js", ".mjs", ".sh")) and not os.path.exists(model.base / script):
        return f"its command names {model.base / script}, which doesn't exist"
    if not _ELSEWHERE.isdisjoint(word.partition("=")[0] for word in (Path(program).name, *command[1:])):
        return None
    arguments = list(_arguments(command))
    # A relative path may start from a folder that the program is told of, as with `--models-dir`.
    starts = [model.base, *(model.base / value for _, value in arguments if os.path.isdir(model.base / value))]
    for flag, value in arguments:
        is_missing = _names_weights(flag, value) and not any(os.path.exists(start / value) for start in starts)
        if is_missing and (os.path.isabs(value) or not _may_change_folder(found)):
            return f"its command names {model.base / value}, which doesn't exist"
    return None


def _runner_of(program: str) -> str:
    """A script outlasts the virtual environment whose Python it names, and Windows's line end spoils that name."""
    named = re.match(rb"#![ \t]*([^ \t\n]+)", _first_line(program))
    return os.fsdecode(named[1]) if named else ""


def _may_change_folder(program: str) -> bool:
    """A shell script often begins with `cd`, and a relative path then starts from somewhere else."""
    return Path(program).name in ("sh", "bash", "zsh") or bool(re.match(rb"#!.*\b(ba|z)?sh\b", _first_line(program)))


def _first_line(program: str) -> bytes:
    with contextlib.suppress(PermissionError), open(program, "rb") as file:  # one may be run but not read
        return file.readline(1024)
    return b""


def weights_named(model: Model) -> list[Path]:
    named = (_weights_at(value, model.base) for _, value in _arguments(model.entry.command or ()))
    return list(dict.fromkeys(path for paths in named for path in paths))


def damage(model: Model, files: list[Path]) -> str | None:
    """Another program may read a format that only looks like ours, so only sure signs count."""
    is_llama_server = Path((model.entry.command or ("",))[0]).name == LLAMA_SERVER
    for path in files:
        if absent := [shard for shard in weights.shards_of(path) if not shard.exists()]:
            return f"{path.parent} lacks {absent[0].name}"
        if cause := weights.file_damage(path, strict=is_llama_server):
            return cause
    return None


def main_gguf(model: Model, files: list[Path]) -> Path | None:
    named = [model.base / value for flag, value in _arguments(model.entry.command or ()) if flag in ("-m", "--model")]
    return next((path for path in (*named, *files) if path in files and gguf.is_model(path)), None)


def value_of(model: Model, *flags: str) -> str | None:
    return next((value for flag, value in _arguments(model.entry.command or ()) if flag in flags), None)


def _arguments(command: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each argument's value, with the flag that it belongs to or else the word before it."""
    for before, word in pairwise(command):
        flag, _, value = word.partition("=")
        is_path = "/" in flag  # a folder may have = in its name
        yield (flag, os.path.expanduser(value)) if value and not is_path else (before, os.path.expanduser(word))


def _names_weights(flag: str, value: str) -> bool:
    if re.search(r"://|\$\{|[*?,]", value) or _OTHER_FLAGS.fullmatch(flag):
        return False
    if flag in _MODEL_FLAGS:
        return value.endswith(weights.SUFFIXES) or value.startswith(("/", "./", "../"))
    return value.endswith((".gguf", ".safetensors"))


def _weights_at(value: str, base: Path) -> list[Path]:
    path = base / value
    if os.path.isfile(path):
        is_weights = path.suffix in weights.SUFFIXES or gguf.is_gguf(path)
        return list(filter(os.path.isfile, weights.shards_of(path))) if is_weights else []
    if os.path.isdir(path):
        # Without this test, any folder that a command mentions would be weighed with all the models in it.
        return weights.in_folder(path) if os.path.exists(path / "config.json") else []
    snapshot = hub.snapshot(value) if HUB_ID.fullmatch(value) else None
    return weights.in_folder(snapshot) if snapshot and (snapshot / "config.json").exists() else []
