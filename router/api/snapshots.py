"""The status as JSON, cut down to what a caller may see, and shared among those who follow it."""

import importlib.metadata
import time
from dataclasses import dataclass

from router.pool.pool import Pool
from router.pool.view import Status
from router.proxy.caller import Caller
from router.proxy.json_fields import encode_json
from router.reloading import Reloader

VERSION = importlib.metadata.version("mlx-swap")
FRESH_SECONDS = 1.0
# With thousands of models, followers get fewer snapshots rather than take more than this share of the router's time.
MOST_SHARE = 0.02
LONGEST_PAUSE_SECONDS = 5.0
_MESSAGES = ("error", "waiting_for", "leaving_because")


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
        pool.on_change.add(self._note_change)
        pool.journal.listeners.append(lambda _: self._note_change())

    def _note_change(self) -> None:
        self._changes += 1

    def take(self, caller: Caller, is_closing: bool) -> bytes:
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
                "error": "The file can't be used." if error and caller.is_bounded else error,
                "needs_restart": self._reloader.needs_restart,
            },
            "memory": view.memory(),
            "spares": view.spares(),
            "models": self._shown(view.models(), caller),
        }
        return encode_json(status)

    def event(self, caller: Caller, is_closing: bool) -> bytes:
        """The same object for as long as it is fresh, so that a follower can tell whether it has sent it."""
        now, audience = self._pool.clock.now(), (caller.is_admin, caller.key and caller.key.models, is_closing)
        last = self._shared.get(audience)
        if last and (now < last.earliest_next_at or (now < last.stale_at and last.changes == self._changes)):
            return last.event
        event = b"event: status\ndata: %s\n\n" % self.take(caller, is_closing)
        pause_seconds = min((self._pool.clock.now() - now) / MOST_SHARE, LONGEST_PAUSE_SECONDS)
        self._shared = {key: each for key, each in self._shared.items() if now < each.stale_at + LONGEST_PAUSE_SECONDS}
        # A pause that no reader would notice isn't worth a snapshot that lags behind a happening.
        earliest_next_at = now + pause_seconds if pause_seconds > FRESH_SECONDS / 4 else now
        self._shared[audience] = _Snapshot(event, self._changes, earliest_next_at, now + FRESH_SECONDS)
        return event

    def _shown(self, models: list[Status], caller: Caller) -> list[Status]:
        if caller.is_admin and not caller.is_bounded:
            return models
        names = self._pool.registry.names
        shown = []
        for model in models:
            aliases = [alias for alias in model["aliases"] if caller.may_use(alias, model["id"])]
            if aliases or caller.sees(model["id"]):
                censored = {key: caller.censor(model[key], names) for key in _MESSAGES if model[key]}
                shown.append(model | censored | {"aliases": aliases})
        return shown
