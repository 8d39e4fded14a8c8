"""The folders that the registry's `discover` lists. A model's name is its path below one."""

import os
from collections.abc import Iterator
from pathlib import Path

from router.config import Config
from router.models import weights
from router.models.sources import Place, Stored

DEEPEST_FOLDER = 4
MOST_FOLDERS = 20_000  # below one place, which may be a whole disk by mistake


def places(config: Config) -> list[Place]:
    return [Place(str(folder), folder, walk) for folder in config.discover or ()]


def has(name: str) -> bool:
    """These folders are known only where they are searched."""
    return False


def walk(root: Path) -> Iterator[Stored]:
    """Links are followed, each folder once."""
    queue, seen = [(root, 0)], set()
    for folder, depth in queue:
        try:
            stat = folder.stat()
            if (stat.st_dev, stat.st_ino) in seen:
                continue
            seen.add((stat.st_dev, stat.st_ino))
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError:
            continue
        has_mlx_weights = any(name.endswith(weights.MLX_SUFFIXES) for name in names)
        if has_mlx_weights or any(name.endswith(".gguf") for name in names):
            yield Stored(_name_of(folder, root), str(folder), folder)
        if not (has_mlx_weights and "config.json" in names) and depth < DEEPEST_FOLDER and len(queue) < MOST_FOLDERS:
            queue += [(folder / name, depth + 1) for name in names if os.path.isdir(folder / name)]


def _name_of(folder: Path, root: Path) -> str:
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):  # a second hub cache
        return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    return str(folder.relative_to(root)) if folder != root else root.name
