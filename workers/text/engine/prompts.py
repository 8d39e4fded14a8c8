"""The prompt cache: what earlier requests have read, in memory, with the prompt store behind it."""

import copy
import time
from dataclasses import dataclass

from workers.text.engine import caches
from workers.text.engine.keys import KeptPrompt, PromptKey
from workers.text.engine.store import SavedPrompt, SavedPrompts

# A prompt for which memory has no room is saved if it is at least this long. The answers wait this long at most.
SPILL_TOKENS = 256
SPILL_SECONDS = 3.0
# Reading a token from disk is taken to be this many times faster than computing it. On a CPU it is hundreds.
DISK_ADVANTAGE = 40


@dataclass(eq=False)
class CachedPrompt(KeptPrompt):
    layers: caches.Layers  # emptied when it is dropped


class PromptCache:
    def __init__(self, most_entries: int, most_bytes: int, store: SavedPrompts | None) -> None:
        self._most_entries, self._store = most_entries, store
        self.most_bytes = most_bytes if most_entries else 0
        self._entries: list[CachedPrompt] = []  # the most recently used last

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self._entries)

    def find(self, key: PromptKey) -> CachedPrompt | SavedPrompt | None:
        """The entry that would spare this prompt the most work."""
        best = max(self._entries, key=lambda entry: (entry.usable_tokens(key), -entry.size_bytes), default=None)
        tokens = best.usable_tokens(key) if best else 0
        for saved in sorted(self._store.entries() if self._store else (), key=lambda each: -each.usable_tokens(key)):
            if saved.usable_tokens(key) - tokens > len(saved.key) / DISK_ADVANTAGE:
                return saved
        return best if tokens else None

    def fetch(self, entry: CachedPrompt | SavedPrompt | None, key: PromptKey) -> tuple[caches.Layers, int] | None:
        """A cache to go on from, and its length. One from memory shares the entry's arrays until it is written to."""
        tokens = entry.usable_tokens(key) if entry else 0
        if self._store is not None and isinstance(entry, SavedPrompt):
            layers = self._store.read(entry, tokens)
            return None if layers is None else (layers, tokens)
        if self._store is not None and tokens < len(key) // 2:
            self._store.report("miss")
        if not isinstance(entry, CachedPrompt):
            return None
        self._touch(entry)
        return [caches.cut(copy.deepcopy(layer), len(entry.key) - tokens) for layer in entry.layers], tokens

    def keep(self, key: PromptKey | None, layers: caches.Layers) -> CachedPrompt | None:
        """The entry shares the arrays of `layers`, which the caller may go on using."""
        if not key or not layers:
            return None
        if (size_bytes := caches.size_bytes(layers)) > self.most_bytes:
            self._spill(KeptPrompt(key, caches.can_cut(layers), size_bytes), layers)
            return None
        if same := next((entry for entry in self._entries if entry.covers(key)), None):
            self._touch(same)
            return None
        new = CachedPrompt(
            key, caches.can_cut(layers), size_bytes, [copy.deepcopy(caches.detach(each)) for each in layers]
        )
        for entry in [entry for entry in self._entries if new.covers(entry.key)]:
            self.drop(entry)
        self._entries.append(new)
        while len(self._entries) > self._most_entries or self.size_bytes > self.most_bytes:
            self.drop(self._entries[0])
        return new

    def give_up_one(self, spared: object = None) -> bool:
        """Free memory, starting with the entry that was used longest ago. False if there is none left."""
        entry = next((entry for entry in self._entries if entry is not spared), None)
        if entry is None:
            return False
        self._spill(entry, entry.layers)
        self.drop(entry)
        return True

    def drop(self, entry: CachedPrompt) -> None:
        self._entries.remove(entry)
        entry.layers = []

    def save(self, deadline: float) -> list[SavedPrompt]:
        """Write what isn't on disk yet, the most recently used first."""
        if self._store is None:
            return []
        return self._store.write_all([(entry, entry.layers) for entry in reversed(self._entries)], deadline)

    def forget(self) -> None:
        while self._entries:
            self.drop(self._entries[0])
        if self._store is not None:
            self._store.clear()

    def _spill(self, entry: KeptPrompt, layers: caches.Layers) -> None:
        if self._store is not None and len(entry.key) >= SPILL_TOKENS:
            self._store.write(entry, layers, time.monotonic() + SPILL_SECONDS)

    def _touch(self, entry: CachedPrompt) -> None:
        self._entries.remove(entry)
        self._entries.append(entry)
