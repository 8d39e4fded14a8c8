"""The models that are on disk without an entry. Nothing is loaded, and the network is not asked."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from router.config import Config, Model
from router.config.resolved import HUB_ID, is_name
from router.config.schema import Entry
from router.models import hub, llama_cpp, weights
from router.models.locate import Finding, Located, find, why_unusable

DEEPEST_FOLDER = 4
MOST_FOLDERS = 20_000  # below one place, which may be a whole disk by mistake
UNFINISHED = "it is not all there, or has no weights for MLX. `mlx-swap pull` fetches what it can"
_SHARD = re.compile(r"-\d+-of-\d+$")


@dataclass(frozen=True)
class Place:
    label: str
    folder: Path
    is_hub_cache: bool = False


@dataclass(frozen=True)
class Found:
    model: Model
    files: Finding
    place: Place
    source: str  # what an entry's `model` would be
    group: str | None = None  # for a GGUF file: the name of its repo or folder, which may hold several
    listing: int = 0  # a hash of its folder's names, sizes and times, which tells whether to read it again

    @property
    def problem(self) -> str | None:
        return why_unusable(self.files) if self.files else UNFINISHED

    @property
    def kind(self) -> str | None:
        return (self.files.kind if isinstance(self.files, Located) else None) or self.model.entry.kind

    def under(self, config: Config, name: str | None = None) -> "Found":
        """With another configuration's settings, or another name. No file is read."""
        return dataclasses.replace(self, model=config.adopt(self.model, name or self.model.name))


def places(config: Config) -> list[Place]:
    """In the order in which they win a name that several have. No disk is touched for this but the home folder's."""
    further = [Place(str(folder), folder) for folder in config.discover or ()]
    own = [Place("hub cache", hub.cache_folder(), True), *(Place("LM Studio", each) for each in lm_studio_folders())]
    return list({place.folder: place for place in reversed(own + further)}.values())[::-1]


def lm_studio_folders() -> list[Path]:
    home = Path.home()
    folders = [home / ".lmstudio/models", home / ".cache/lm-studio/models"]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        moved = Path(json.loads((home / ".lmstudio/settings.json").read_bytes())["downloadsFolder"])
        folders = [moved, *folders] if moved.is_absolute() else folders
    return folders


def scan(config: Config, place: Place, earlier: Mapping[str, Found] | None = None) -> Iterator[Found]:
    """Every model in a place, also those that can't run. Of `earlier`, by source, the unchanged are not read again."""
    for name, source, folder in _in_hub_cache() if place.is_hub_cache else _in_folders(place.folder):
        with contextlib.suppress(OSError):  # it was removed meanwhile, or may not be read
            listing = _listing(folder)
            for own_name, own_source, group in _models_in(name, source, folder):
                old = (earlier or {}).get(own_source)
                # A cause may lie outside the folder, such as a program that has been installed since.
                if old and old.listing == listing and not old.problem:
                    yield old
                elif is_name(own_name):
                    model = llama_cpp.served(config.model(own_name, Entry(model=own_source), listed=False))
                    yield Found(model, find(model), place, own_source, group, listing)


def is_on_disk(name: str) -> bool:
    """Whether the hub's cache or LM Studio has a model of this name, or with this last part."""
    wanted = name.casefold()
    named = (each for each in hub.repo_ids() if wanted in (each.casefold(), each.casefold().partition("/")[2]))
    with contextlib.suppress(OSError, ValueError):
        if any((folder := hub.snapshot(repo_id)) and weights.in_folder(folder) for repo_id in named):
            return True
    return bool(HUB_ID.fullmatch(name)) and any(os.path.isdir(folder / name) for folder in lm_studio_folders())


def _in_hub_cache() -> Iterator[tuple[str, str, Path]]:
    for repo_id in hub.repo_ids():
        with contextlib.suppress(OSError, ValueError):
            # A first download has no snapshot to show until it has ended.
            yield repo_id, repo_id, hub.snapshot(repo_id) or hub.repo_folder(repo_id)


def _in_folders(root: Path) -> Iterator[tuple[str, str, Path]]:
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
            yield _name_of(folder, root), str(folder), folder
        if not (has_mlx_weights and "config.json" in names) and depth < DEEPEST_FOLDER and len(queue) < MOST_FOLDERS:
            queue += [(folder / name, depth + 1) for name in names if os.path.isdir(folder / name)]


def _name_of(folder: Path, root: Path) -> str:
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):  # a second hub cache
        return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    return str(folder.relative_to(root)) if folder != root else root.name


def _models_in(name: str, source: str, folder: Path) -> Iterator[tuple[str, str, str | None]]:
    """The name, source and group of each. A repo always gives one, so that `list` can say what it lacks."""
    is_repo = source == name
    files = [path for path in llama_cpp.models_in(folder) if is_repo or path.parent == folder]
    if not files and (is_repo or (folder / "config.json").exists()):
        yield name, source, None
    for file in files:
        yield f"{name}/{_SHARD.sub('', file.stem)}", str(file), name


def _listing(folder: Path) -> int:
    with os.scandir(folder) as entries:
        stats = {entry.name: entry.stat() for entry in entries if os.path.exists(entry)}
    return hash((folder, *sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())))
