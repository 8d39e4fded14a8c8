"""Finding the models that are on disk without an entry. Nothing is loaded, and the network is not asked.

`scan` searches one place. `Discovery` keeps a router's findings fresh, with a thread for each place, since a disk may
never answer.
"""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from router.config import Config, Model
from router.config.hub_names import HubName, gguf_stem
from router.config.resolved import is_name
from router.config.schema import Entry
from router.models import llama_cpp, quants
from router.models.locate import Finding, Located, Unusable, find, why_unusable
from router.models.sources import Place, Stored, folders, hub, lm_studio, ollama

SOURCES = (hub, lm_studio, ollama, folders)  # in the order in which they win a name that several have
UNFINISHED = "it is not all there, or has no weights for MLX. `mlx-swap pull` fetches what it can"

log = logging.getLogger(__name__)

# A search that takes longer goes on by itself, and no listing waits for it again until it has ended.
SLOW_SEARCH_SECONDS = 2.0
_BATCH = 100
_POLL_SECONDS = 0.05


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
    """Each folder once, in the order of `SOURCES`."""
    by_folder: dict[Path, Place] = {}
    for source in SOURCES:
        for place in source.places(config):
            by_folder.setdefault(place.folder, place)
    return list(by_folder.values())


def scan(config: Config, place: Place, earlier: Mapping[str, Found] | None = None) -> Iterator[Found]:
    """Every model in a place, also those that can't run. Of `earlier`, by source, the unchanged are not read again."""
    for stored in place.walk(place.folder):
        with contextlib.suppress(OSError):  # it was removed meanwhile, or may not be read
            listing = hash((_listing(stored.folder), repr(stored)))
            for name, source, hub_name in _models_in(stored):
                old = (earlier or {}).get(source)
                # A cause may lie outside the folder, such as a program that has been installed since.
                if old and old.listing == listing and not old.problem:
                    yield old
                elif is_name(name):
                    written = config.model(name, stored.entry or Entry(model=source), listed=False)
                    model = llama_cpp.served(
                        dataclasses.replace(written, hub=hub_name or written.hub), stored.projector
                    )
                    files = Unusable(stored.problem) if stored.problem else find(model)
                    yield Found(model, files, place, source, None if name == stored.name else stored.name, listing)


def is_on_disk(name: str) -> bool:
    return any(source.has(name) for source in SOURCES)


def _models_in(stored: Stored) -> Iterator[tuple[str, str, HubName | None]]:
    """The name and source of each, and a GGUF file's name on the hub. A repo always gives one, if only for `list`."""
    name, source, folder = stored.name, stored.source, stored.folder
    if stored.entry or stored.problem:
        yield name, source, None
        return
    is_repo = source == name
    files = {gguf_stem(path.name): path for path in llama_cpp.models_in(folder) if is_repo or path.parent == folder}
    if not files and (is_repo or (folder / "config.json").exists()):
        yield name, source, None
    elif is_repo:
        paths = hub.gguf_files(name)
        files = {stem: paths[shards[0]] for stem, shards in quants.models(paths).items()}
    for stem, file in files.items():
        yield f"{name}/{stem.rpartition('/')[2]}", str(file), HubName(name, None, stem) if is_repo else None


def _listing(folder: Path) -> int:
    with os.scandir(folder) as entries:
        stats = {entry.name: entry.stat() for entry in entries if os.path.exists(entry)}
    return hash((folder, *sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())))


class Discovery:
    def __init__(self, config: Config, on_change: Callable[[], None], earlier: "Discovery | None" = None) -> None:
        """What `earlier` found stays until this one's first search has ended, so that a reload stops no worker."""
        searched = places(config) if config.discover is not None else []
        known = {search.place: search.found for search in earlier._searches} if earlier else {}
        self._searches: list[_Search] = [_Search(config, place, known.get(place, {}), on_change) for place in searched]

    @property
    def found(self) -> list[Found]:
        return [each for search in self._searches for each in search.found.values()]

    def begin(self) -> None:
        for search in self._searches:
            search.request()

    async def refresh(self) -> None:
        """Returns once every place has been searched since this call, but for those that are slow."""
        if ends := [end for search in self._searches if (end := search.request())]:
            await asyncio.wait(ends, timeout=SLOW_SEARCH_SECONDS)

    async def finish_finding(self) -> None:
        """Wait for the searches that are still turning up new models. A first one may have many headers to read."""
        while any(search.is_finding for search in self._searches):
            await asyncio.sleep(_POLL_SECONDS)


class _Search:
    def __init__(self, config: Config, place: Place, known: dict[str, Found], on_change: Callable[[], None]) -> None:
        self.place, self._config, self._on_change = place, config, on_change
        self.found = {source: each.under(config) for source, each in known.items()}
        self._began: float | None = None
        self._next: asyncio.Future[None] | None = None
        self._last_find = -math.inf

    @property
    def is_finding(self) -> bool:
        return self._began is not None and time.monotonic() - self._last_find < SLOW_SEARCH_SECONDS

    def request(self) -> asyncio.Future[None] | None:
        """The end of a search that begins now, or after the one under way, which may have passed a new model."""
        end = self._next = self._next or asyncio.get_running_loop().create_future()
        if self._began is None:
            self._begin(end)
        elif time.monotonic() - self._began > SLOW_SEARCH_SECONDS:
            return None
        return end

    def _begin(self, end: asyncio.Future[None]) -> None:
        self._began, self._next = time.monotonic(), None
        # A daemon, unlike the loop's own threads, doesn't keep the router from exiting.
        threading.Thread(target=self._search, args=(dict(self.found), end), daemon=True).start()

    def _search(self, earlier: dict[str, Found], end: asyncio.Future[None]) -> None:
        def on_loop(callback: Callable[..., None], *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                end.get_loop().call_soon_threadsafe(callback, *arguments)

        found: dict[str, Found] = {}
        fresh = 0
        try:
            for each in scan(self._config, self.place, earlier):
                found[each.source] = each
                if each.source not in earlier:
                    fresh, self._last_find = fresh + 1, time.monotonic()
                if fresh == _BATCH:
                    fresh = 0
                    on_loop(self._take, earlier | found)
        except Exception:
            log.exception("searching %s for models failed", self.place.folder)
            found = earlier | found
        on_loop(self._finish, found, end)

    def _take(self, found: dict[str, Found]) -> None:
        if found != self.found:
            self.found = found
            self._on_change()

    def _finish(self, found: dict[str, Found], end: asyncio.Future[None]) -> None:
        self._began = None
        end.set_result(None)
        self._take(found)
        if self._next:
            self._begin(self._next)
