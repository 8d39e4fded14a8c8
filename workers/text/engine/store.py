"""This model's part of the prompt store. Whatever goes wrong here costs a save or a hit, and a line in the log."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from workers.contract import prompt_store
from workers.text.engine import caches, prompt_file
from workers.text.engine.keys import KeptPrompt

# Every request is compared with the entries, so only this many of the most recently used are looked at.
MOST_ENTRIES = 256


@dataclass(eq=False)
class SavedPrompt(KeptPrompt):
    path: Path


def identity_of(folders: Iterable[str], settings: object) -> str:
    """A name for all that a cache depends on besides its prompt.

    Hashing the weights would double the time of a load. A file's change time moves with every write, and unlike its
    modification time, no program can set it back.
    """
    files = [
        (index, path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for index, folder in enumerate(folders)
        for path in sorted(Path(folder).iterdir())
        if path.is_file() and not path.name.startswith(".") and (stat := path.stat())
    ]
    return hashlib.sha256(json.dumps([prompt_file.VERSION, files, settings]).encode()).hexdigest()[:32]


class SavedPrompts:
    def __init__(self, folder: Path, limit_bytes: int, identity: str, send: Callable[..., None]) -> None:
        self._folder, self._limit_bytes, self._identity, self._send = folder, limit_bytes, identity, send
        self._index: dict[Path, SavedPrompt | None] = {}  # None for a file that is of no use
        self._listed_at_ns: int | None = None

    def report(self, event: str) -> None:
        self._send("store", event=event)

    def entries(self) -> list[SavedPrompt]:
        """Only the files' heads are read, and each once."""
        try:
            changed_at_ns = self._folder.stat().st_mtime_ns
            if changed_at_ns != self._listed_at_ns:
                paths = [file.path for file in prompt_store.entries(self._folder)[:MOST_ENTRIES]]
                self._index = {path: self._index[path] if path in self._index else self._head(path) for path in paths}
                self._listed_at_ns = changed_at_ns
        except OSError:
            self._index = {}  # nothing has been saved yet, or all has been deleted
        return [entry for entry in self._index.values() if entry is not None]

    def read(self, entry: SavedPrompt, tokens: int) -> caches.Layers | None:
        """The cache of the entry's first `tokens`."""
        try:
            with entry.path.open("rb") as file:
                found = prompt_file.read_head(file, self._identity)
                if found.key.name != entry.key.name:
                    raise ValueError("it has been replaced")
                surplus = len(entry.key) - tokens
                layers = [caches.detach(caches.cut(layer, surplus)) for layer in prompt_file.read_layers(file)]
        except (OSError, ValueError) as error:
            self._discard(entry.path, error)
            return None
        prompt_store.mark_used(entry.path)
        self.report("hit")
        return layers

    def write_all(self, entries: list[tuple[KeptPrompt, caches.Layers]], deadline: float) -> list[SavedPrompt]:
        """`entries` has the most recently used first. Returns those that were written now."""
        written: list[SavedPrompt] = []
        kept: list[SavedPrompt] = []
        for entry, layers in entries:
            if (saved := self._covering(entry)) is None:
                if (saved := self.write(entry, layers, deadline, sum(each.size_bytes for each in kept))) is None:
                    continue
                written.append(saved)
            prompt_store.mark_used(saved.path)
            kept.append(saved)
        for saved in reversed(kept):
            prompt_store.mark_used(saved.path)
        return written

    def write(
        self, entry: KeptPrompt, layers: caches.Layers, deadline: float, newer_bytes: int = 0
    ) -> SavedPrompt | None:
        """None if it is on disk already, can't be written by the deadline, or would push out `newer_bytes`."""
        if self._covering(entry) is not None:
            return None
        path = self._folder / f"{self._identity[:12]}-{entry.key.name}{prompt_store.SUFFIX}"
        try:
            contents = prompt_file.Contents(self._identity, entry, layers)
            if newer_bytes and newer_bytes + contents.size_bytes > self._limit_bytes:
                return None
            with prompt_store.writing(path, contents.size_bytes, self._limit_bytes) as file:
                contents.write(file, deadline)
        except (OSError, TypeError) as error:
            print(f"a prompt of {len(entry.key)} tokens was not saved: {error}", flush=True)
            return None
        saved = SavedPrompt(entry.key, entry.can_cut, contents.size_bytes, path)
        for shorter in self.entries():
            if shorter.path != path and saved.covers(shorter.key):
                self._delete(shorter.path)
        self._index[path] = saved
        self.report("save")
        return saved

    def clear(self) -> None:
        self._index = {}
        prompt_store.clear(self._folder)

    def _covering(self, entry: KeptPrompt) -> SavedPrompt | None:
        return next((each for each in self.entries() if each.covers(entry.key) and each.path.exists()), None)

    def _head(self, path: Path) -> SavedPrompt | None:
        try:
            with path.open("rb") as file:
                found = prompt_file.read_head(file, self._identity)
                return SavedPrompt(found.key, found.can_cut, os.fstat(file.fileno()).st_size, path)
        except prompt_file.Foreign as error:
            # Another router may share the folder and have a use for it. Otherwise it is the first to go for room.
            print(f"ignoring the saved prompt {path.name}: {error}", flush=True)
        except (OSError, ValueError) as error:
            self._discard(path, error)
        return None

    def _discard(self, path: Path, error: Exception) -> None:
        print(f"discarding the saved prompt {path.name}: {error}", flush=True)
        self._delete(path)

    def _delete(self, path: Path) -> None:
        self._index[path] = None
        with contextlib.suppress(OSError):
            path.unlink()
