"""The rows of `mlx-swap list`: a registry's models under its names, and then the others that are on disk."""

from dataclasses import dataclass
from pathlib import Path

from router.config import Config, Model
from router.models import hub, weights
from router.models.discover import UNFINISHED, Found
from router.models.locate import Finding, Located, find, why_unusable
from router.models.names import Names, listed_models

_ROUTERS_WORDS = {"ready": "loaded", "unloaded": None}


@dataclass(frozen=True)
class Listing:
    name: str
    kind: str | None
    size_bytes: int
    state: str
    place: str
    source: str | None  # what an entry's `model` would be
    problem: str | None


def rows(config: Config, found: list[Found], states: dict[str, str]) -> list[Listing]:
    listed = listed_models(config)
    names = Names(config, listed.values())
    own = [_row(model, find(model), "registry", states) for model in listed.values() if not model.entry.url]
    others = [_row(each.model, each.files, each.place.label, states) for each in found if not names.name_of(each.model)]
    # A repo with no weights holds only what another model borrows, such as a tokenizer.
    return own + sorted((row for row in others if row.state != "not downloaded"), key=lambda row: row.name.casefold())


def _row(model: Model, files: Finding, place: str, states: dict[str, str]) -> Listing:
    source = str(model.folder) if model.folder else model.entry.model
    kind, problem = model.entry.kind or ("command" if model.entry.command else None), why_unusable(files)
    if isinstance(files, Located):
        kind, size_bytes = files.kind or kind, files.weights.size_bytes
    else:
        size_bytes = _weight_bytes(model)
    if files is None:
        state, problem = ("incomplete", UNFINISHED) if size_bytes else ("not downloaded", None)
    else:
        state = "unusable" if problem else "on disk"
    if state == "on disk" and model.entry.command and not size_bytes:
        state = "installed"  # its program is, and it names no weights
    running = states.get(model.name, "unloaded")
    return Listing(model.name, kind, size_bytes, _ROUTERS_WORDS.get(running, running) or state, place, source, problem)


def _weight_bytes(model: Model) -> int:
    """Of a model that can't run, with what an unfinished download has fetched."""
    try:
        if model.folder:
            return disk_bytes([model.folder] if model.folder.is_file() else weights.in_folder(model.folder))
        if not model.entry.model:
            return 0
        files = hub.repo_folder(model.entry.model).rglob("*")
        return disk_bytes([path for path in files if path.suffix in (*weights.SUFFIXES, ".incomplete")])
    except OSError:
        return 0


def disk_bytes(files: list[Path]) -> int:
    """A file that has several names counts once."""
    stats = [path.stat() for path in files if path.is_file()]
    return sum({(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}.values())
