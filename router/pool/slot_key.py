"""The key of a llama-server's saved slots: a digest of all that its cache depends on.

It is read from the running process rather than the registry, so that it also covers what a wrapper script adds, and
weights that the server fetched itself.
"""

import os
import re
from pathlib import Path
from typing import Any

import psutil

from router.config.resolved import digest
from router.models.weights import shards_of

_SETTINGS_PREFIXES = ("LLAMA_", "GGML_")
_GGUF_MAGIC = b"GGUF"


class NoKey(Exception):
    """What the cache depends on can't be told, so nothing may be saved or restored."""


def slot_key(
    identity: str, properties: dict[str, Any], tree: list[psutil.Process], folder: str, port: str, launched_at_ns: int
) -> str:
    """Blocks. `properties` is the server's answer to /props."""
    servers = [each for each in tree if any(folder in word for word in each.cmdline())]
    weights = {Path(each.cwd(), properties["model_path"]) for each in servers}
    if not any(map(_is_gguf, weights)):
        raise NoKey("its weights can't be seen from here, as in a container")
    settings, files = set(), set()
    for server in servers:
        variables = [f"{name}={text}" for name, text in server.environ().items() if name.startswith(_SETTINGS_PREFIXES)]
        words = [*server.cmdline(), *sorted(variables)]
        settings.add(tuple(re.sub(rf"\b{port}$", "", word.replace(folder, "")) for word in words))
        # A file may stand alone, follow `=`, or be one of a list with scales, as control vectors do.
        names = {name for word in words for name in (word, word.partition("=")[2], *re.split("[=,:]", word))}
        named = {Path(server.cwd(), name) for name in names} | weights
        files |= {Path(server.exe()), *(shard for path in filter(_is_gguf, named) for shard in shards_of(path))}
    stamps = [_stamp(path, launched_at_ns) for path in sorted(files)]
    return digest(identity, properties["build_info"], sorted(settings), stamps)


def _is_gguf(path: Path) -> bool:
    """By content, since Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC


def _stamp(path: Path, launched_at_ns: int) -> tuple[object, ...]:
    """The change time is included because, unlike the modification time, no copying tool can set it back."""
    stat = path.stat()
    if max(stat.st_ctime_ns, path.lstat().st_ctime_ns) >= launched_at_ns:
        raise NoKey(f"{path.name} changed while the server was starting")
    return str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
