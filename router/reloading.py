"""Putting a changed registry in force, or leaving the running one alone."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from router.config import Config, ConfigError, Sources, load
from router.config.resolved import RESTART_KEYS
from router.journal import Happening, What
from router.pool.pool import Pool

log = logging.getLogger(__name__)

# Polling the file also sees a replaced link or an editor's rename, and on any file system.
POLL_SECONDS = 0.5
SETTLE_SECONDS = 0.3


@dataclass(frozen=True)
class Changes:
    added: list[str]
    removed: list[str]
    restarted: list[str]  # their workers, if any, drain
    needs_restart: list[str]  # keys that keep their old value until the router is restarted

    def __str__(self) -> str:
        lists = {"added": self.added, "removed": self.removed, "changed": self.restarted}
        parts = [f"{verb} {', '.join(names)}" for verb, names in lists.items() if names] or ["no worker is affected"]
        if self.needs_restart:
            parts.append(f"a change of {' and '.join(self.needs_restart)} needs a restart")
        return "; ".join(parts)


class Reloader:
    def __init__(self, sources: Sources, pool: Pool, read_stamp: object) -> None:
        self._sources, self._pool = sources, pool
        self._read_stamp = read_stamp
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Task[Changes]] = set()
        self.error: str | None = None
        self.needs_restart: list[str] = []

    async def watch(self) -> None:
        while path := self._sources.path:
            await asyncio.sleep(POLL_SECONDS)
            if (seen := stamp(path)) != self._read_stamp:
                await asyncio.sleep(SETTLE_SECONDS)  # it may be half written
                if stamp(path) == seen != self._read_stamp:
                    await self.try_reload()

    async def try_reload(self) -> None:
        try:
            await self.reload()
        except ConfigError:
            pass  # it is in the journal
        except Exception:
            log.exception("reloading the registry failed")  # and the next save must still be noticed

    async def reload(self) -> Changes:
        # A caller that hangs up must not stop it halfway, with the file noted as read but not in force.
        task = asyncio.create_task(self._reload())
        self._running.add(task)
        task.add_done_callback(self._finished)
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Changes]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # marks it as seen, in case the caller has gone

    async def _reload(self) -> Changes:
        async with self._lock:
            try:
                with _without_full_collections():
                    new, changes = await asyncio.to_thread(self._read, self._pool.config)
                    await self._pool.apply(new)
            except ConfigError as error:
                self.error = str(error) if self._sources.path else None
                message = f"the registry was not reloaded, and the running one stays in force: {error}"
                self._pool.journal.record(Happening(What.RELOAD_FAILED, message))
                raise
            self.error, self.needs_restart = None, changes.needs_restart
            self._pool.journal.record(Happening(What.RELOADED, f"reloaded the registry: {changes}"))
            return changes

    def _read(self, old: Config) -> tuple[Config, Changes]:
        if self._sources.path is None:
            raise ConfigError("The router was started without a registry file. Start it with --config FILE.")
        self._read_stamp = stamp(self._sources.path)
        new = load(self._sources)
        new.document.check_not_cut_from(old.document)
        kept = {key: str(getattr(old.settings, key)) for key in RESTART_KEYS}
        changed = [key for key in RESTART_KEYS if str(getattr(new.settings, key)) != kept[key]]
        if changed:
            # Checked again with the address in use, or dropping `host` and the keys together would open the router.
            new = load(dataclasses.replace(self._sources, flags={**self._sources.flags, **kept}))
        before, after = old.models, new.models
        return new, Changes(
            added=[name for name in after if name not in before],
            removed=[name for name in before if name not in after],
            restarted=[name for name in after if name in before and after[name].revision != before[name].revision],
            needs_restart=changed,
        )


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """A full collection stops every thread, and one in the middle of a large registry's reading takes longest."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def stamp(path: Path | None) -> object:
    try:
        return path and ((stat := path.stat()).st_ino, stat.st_size, stat.st_mtime_ns)
    except OSError:
        return None
