"""Weight files on disk."""

import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from router.models import gguf
from router.units import format_size
from workers.contract import safetensors
from workers.contract.safetensors import Tensor

MLX_SUFFIXES = (".safetensors", ".npz", ".pth")
SUFFIXES = (".safetensors", ".npz", ".gguf", ".pth", ".pt", ".bin", ".onnx")
_BAD_HEADER = (ValueError, AttributeError, LookupError, TypeError, RecursionError)
_LFS_POINTER = b"version https://git-lfs"
_DEEPEST_FOLDER = 2


@dataclass(frozen=True)
class Weights:
    size_bytes: int = 0
    half_precision_bytes: int = 0  # the part that float32 would double
    stamp: tuple[tuple[str, int, int], ...] = ()  # changes when a file does


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from error
    return data if isinstance(data, dict) else {}


def in_folder(folder: Path) -> list[Path]:
    """Files of the one format that a loader would prefer, since repos often hold the same weights in several."""
    files = under(folder)
    for suffix in SUFFIXES:
        if chosen := [path for path in files if path.suffix == suffix]:
            has_standard = any(path.name.startswith("model") for path in chosen)
            return [path for path in chosen if not (has_standard and path.name.startswith("consolidated"))]
    return []


def under(folder: Path) -> list[Path]:
    return sorted(_walk(folder, _DEEPEST_FOLDER))


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if os.path.isfile(entry):  # unlike the entry's own test, this raises nothing at a loop of links
                yield Path(entry.path)
            elif depth and os.path.isdir(entry) and os.access(entry, os.R_OK | os.X_OK):
                yield from _walk(Path(entry.path), depth - 1)


def has_own_weights(folder: Path) -> bool:
    """Whether MLX's weights lie in the folder itself. Those below it are voices, adapters or parts."""
    return any(path.suffix in MLX_SUFFIXES for path in _walk(folder, 0))


def missing_shards(folder: Path) -> list[str]:
    """Judged by the shards' own names: converted models often keep the index of the model they came from."""
    return [shard.name for path in in_folder(folder) for shard in shards_of(path) if not shard.exists()]


def shards_of(path: Path) -> list[Path]:
    match = re.fullmatch(r"(.+-)(\d{1,6})(-of-(\d{1,6})\.\w+)", path.name)
    if not match or int(match[4]) > 1000:
        return [path]
    names = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(int(match[4]) + 1)]
    counts_from_zero = path.with_name(names[0]).exists()
    return [path.with_name(name) for name in (names[:-1] if counts_from_zero else names[1:])]


def weigh(files: Iterable[Path]) -> Weights:
    stats = {path: path.stat() for path in files}
    return Weights(
        size_bytes=sum(stat.st_size for stat in stats.values()),
        half_precision_bytes=sum(_half_precision_bytes(path, stat.st_size) for path, stat in stats.items()),
        stamp=tuple((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()),
    )


def damage(folder: Path, files: Iterable[Path]) -> str | None:
    """What would surely fail a load. A voice or an adapter beside the model's own weights wouldn't."""
    beside = [path for path in files if path.parent == folder]
    own = [path for path in beside if path.name.startswith("model")] or beside
    return next(filter(None, map(file_damage, own)), None)


def file_damage(path: Path, *, strict: bool = True) -> str | None:
    """Unless `strict`, a file that doesn't begin as its format should is left to the program that reads it."""
    size_bytes, advice = path.stat().st_size, "Delete the model and download it again"
    try:
        missing_bytes = _least_bytes(path) - size_bytes
    except EOFError:
        return f"{path} is cut short. {advice}"
    except _BAD_HEADER:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{path} is only a Git LFS pointer. Run `git lfs pull` there"
        return f"{path} is not a {path.suffix[1:] or 'GGUF'} file. {advice}" if strict or not size_bytes else None
    return f"{path} is cut short by {format_size(missing_bytes)}. {advice}" if missing_bytes > 0 else None


def _least_bytes(path: Path) -> int:
    if gguf.is_gguf(path):
        return gguf.read(path).least_bytes
    if path.suffix == ".npz" and not zipfile.is_zipfile(path):  # an archive's index is at its end
        raise ValueError("not an archive")
    if path.suffix != ".safetensors":
        return 0
    return max((each.start + each.size_bytes for each in safetensors.read(path).values()), default=0)


def tensors(path: Path) -> dict[str, Tensor]:
    """The tensors that a safetensors file describes, by name, or none if its header can't be read."""
    try:
        return safetensors.read(path) if path.suffix == ".safetensors" else {}
    except _BAD_HEADER:
        return {}


def _half_precision_bytes(path: Path, size_bytes: int) -> int:
    if path.suffix != ".safetensors":
        return size_bytes
    try:
        described = safetensors.read(path).values()
        return sum(2 * math.prod(each.shape) for each in described if each.dtype in ("F16", "BF16"))
    except _BAD_HEADER:
        return size_bytes
