"""The status as JSON, cut down to what a caller may see, and shared among those who follow it."""

import asyncio
import importlib.metadata
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from router.calls.caller import Caller
from router.calls.json_body import encode_json
from router.pool.pool import Pool
from router.pool.view import Status
from router.reloading import Reloader

VERSION = importlib.metadata.version("mlx-swap")
FRESH_SECONDS = 1.0
# With thousands of models, followers get fewer snapshots rather than take more than this share of the router's time.
MOST_SHARE = 0.05
LONGEST_PAUSE_SECONDS = 5.0
ITEMS_AT_ONCE = 250
_MESSAGES = ("error", "waiting_for", "leaving_because")


async def encode_listing(fields: Status, name: str, items: Iterable[Status]) -> bytes:
    """An object with these fields and one list. Thousands of items are made in slices, so that no stream pauses."""
    remaining, slices = iter(items), []
    while some := list(itertools.islice(remaining, ITEMS_AT_ONCE)):
        slices.append(encode_json(some)[1:-1])
        if len(some) == ITEMS_AT_ONCE:
            await asyncio.sleep(0)
    return b'%s,"%s":[%s]}' % (encode_json(fields)[:-1], name.encode(), b",".join(slices))


@dataclass(frozen=True)
class _Snapshot:
    event: bytes
    changes: int
    earliest_next_at: float
    stale_at: float


class Snapshots:
    def __init__(self, pool: Pool, reloader: Reloader) -> None:
        self._pool, self._reloader = pool, reloader
        self._shared: dict[tuple[object, ...], _Snapshot] = {}
        self._changes = 0
        self._one_at_a_time = asyncio.Lock()
        pool.on_change.add(self._note_change)
        pool.journal.listeners.append(lambda _: self._note_change())

    def _note_change(self) -> None:
        self._changes += 1

    async def take(self, caller: Caller, is_closing: bool) -> bytes:
        config, view, error = self._pool.config, self._pool.view, self._reloader.error
        status = {
            "version": VERSION,
            "time": time.time(),  # happenings are dated by this clock, which may not be the reader's
            "admin": caller.is_admin,
            "shutting_down": is_closing,
            "max_resident_models": config.settings.max_resident_models,
            "eviction": config.settings.eviction,
            "registry": {
                "path": str(config.path) if config.path else None,
                "error": "An admin can see why." if error and (caller.is_bounded or not caller.is_admin) else error,
                "needs_restart": self._reloader.needs_restart,
            },
            "memory": view.memory(),
            "spares": view.spares(),
        }
        return await encode_listing(status, "models", self._shown(view.each_model(), caller))

    async def event(self, caller: Caller, is_closing: bool) -> bytes:
        """The same object for as long as it is fresh, so that a follower can tell whether it has sent it."""
        audience = (caller.is_admin, caller.key and caller.key.models, is_closing)
        async with self._one_at_a_time:
            now, changes, last = self._pool.clock.now(), self._changes, self._shared.get(audience)
            if last and (now < last.earliest_next_at or (now < last.stale_at and last.changes == changes)):
                return last.event
            cpu_before = time.thread_time()
            event = b"event: status\ndata: %s\n\n" % await self.take(caller, is_closing)
            pause_seconds = min((time.thread_time() - cpu_before) / MOST_SHARE, LONGEST_PAUSE_SECONDS)
            self._shared = {key: old for key, old in self._shared.items() if now < old.stale_at + LONGEST_PAUSE_SECONDS}
            self._shared[audience] = _Snapshot(event, changes, now + pause_seconds, now + FRESH_SECONDS)
            return event

    def _shown(self, models: Iterable[Status], caller: Caller) -> Iterator[Status]:
        names = self._pool.registry.names
        for model in models:
            aliases = [alias for alias in model["aliases"] if caller.may_use(alias, model["id"])]
            if aliases or caller.sees(model["id"]):
                censored = {key: caller.censor(model[key], names) for key in _MESSAGES if model[key]}
                adapters = [alias for alias in model["adapters"] if alias in aliases]
                own = {"aliases": aliases, "adapters": adapters, "usable": caller.sees(model["id"])}
                yield model | censored | own
