"""The prompt store's folders: where they are, how large they may grow, and when they go.

The user's `prompt_store_dir` outlasts the router. Without one, each router makes a folder of its own and holds it
locked. The guard deletes that, and one that a power cut left is known by its free lock at the next start.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil

from router import tasks
from router.config import Config
from router.memory.learned import state_folder
from router.processes.launcher import Launcher
from workers.contract import prompt_store

log = logging.getLogger(__name__)

AUTO_SHARE_OF_FREE_DISK = 0.1
AUTO_MOST_BYTES = 20 * 10**9
_RUN_PREFIX = "run-"
_IN_MEMORY = ("tmpfs", "ramfs")


@dataclass(frozen=True)
class SaveTotals:
    entries: int = 0
    tokens: int = 0
    size_bytes: int = 0

    def __add__(self, other: "SaveTotals") -> "SaveTotals":
        return SaveTotals(self.entries + other.entries, self.tokens + other.tokens, self.size_bytes + other.size_bytes)


class StoreFolders:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._named: Path | None = None
        self._stated_bytes: int | None = None
        self._own: Path | None = None
        self._own_lock: int | None = None
        self._auto_bytes: dict[Path, int] = {}  # for each store that has been opened, as a reload can name another
        self._opening = asyncio.Lock()
        self._finishing: set[asyncio.Task[None]] = set()
        self.size_bytes = 0

    @property
    def outlasts_router(self) -> bool:
        return self._named is not None

    @property
    def limit_bytes(self) -> int:
        return self._limit_of(self._named or self._own)

    def configure(self, config: Config) -> None:
        folder, size = config.prompt_store_dir, config.settings.prompt_store_size
        self._named = folder / prompt_store.VERSION if folder else None
        self._stated_bytes = None if size is None else int(size)

    async def folder_for(self, model: str) -> Path | None:
        """None if the store can't be used, which costs only the saving."""
        try:
            async with self._opening:
                return await asyncio.to_thread(self._make_folder, model)
        except OSError as error:
            log.warning("the prompts of %s won't be saved: %s", model, error)
            return None

    def finish_later(self, step: Callable[..., None], *arguments: object) -> None:
        """Run the last step of a save in a thread, while its worker exits."""

        async def finish() -> None:
            with tasks.logging_errors("finishing a saved prompt"):
                await asyncio.to_thread(step, *arguments)

        self._finishing.add(task := tasks.spawn(finish()))
        task.add_done_callback(self._finishing.discard)

    async def settled(self) -> None:
        if self._finishing:
            await asyncio.wait(self._finishing)

    async def forget(self, model: str | None) -> tuple[int, int]:
        """Delete one model's entries, or all. Returns their number and size."""
        await self.settled()
        pattern = _folder_name(model) if model else "*/"
        stores = (each for store in self._stores() for each in (store, *prompt_store.old_stores(store)))
        folders = (folder for store in stores for folder in store.glob(pattern) if not folder.is_symlink())
        gone = await asyncio.to_thread(lambda: [each for folder in folders for each in prompt_store.clear(folder)])
        await self.tidy()
        return len(gone), sum(each.size_bytes for each in gone)

    async def tidy(self) -> None:
        """Hold the limit, which a reload may have lowered, and note the size."""
        await self.settled()
        with tasks.logging_errors("tidying the prompt store"):
            async with self._opening:
                self.size_bytes = await asyncio.to_thread(self._trim)

    async def sweep(self) -> None:
        """Delete the folders of routers that ended without their guard."""
        for parent in _parents():
            with tasks.logging_errors(f"sweeping {parent}"):
                await asyncio.to_thread(_sweep, parent)

    def close(self) -> None:
        if self._own_lock is not None:
            os.close(self._own_lock)
            self._own_lock = None

    def _stores(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, [self._named, *self._auto_bytes])))

    def _limit_of(self, store: Path | None) -> int:
        if self._stated_bytes is not None:
            return self._stated_bytes
        return self._auto_bytes.get(store, 0) if store else 0

    def _trim(self) -> int:
        stores = [store for store in self._stores() if store.is_dir() or prompt_store.old_stores(store)]
        return sum(prompt_store.trim(self._open(store), self._limit_of(store)) for store in stores)

    def _make_folder(self, model: str) -> Path:
        if self._named is None and not (self._own and self._own.is_dir()):  # a cache folder may be cleared at any time
            self._make_own()
        store = self._named or self._own
        assert store
        folder = self._open(store) / _folder_name(model)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    def _open(self, store: Path) -> Path:
        _make_private(store)
        if store not in self._auto_bytes:
            if _is_in_memory(store):
                log.warning("%s is in memory rather than on a disk, so saved prompts take memory too", store)
            # What it holds already counts as free, or the limit would shrink from one start to the next.
            free_bytes = shutil.disk_usage(store).free + prompt_store.trim(store, 2**63)
            self._auto_bytes[store] = min(AUTO_MOST_BYTES, int(free_bytes * AUTO_SHARE_OF_FREE_DISK))
        return store

    def _make_own(self) -> None:
        self.close()
        problem = OSError("there is no folder on a disk for them. Set prompt_store_dir")
        for parent in _parents():
            if _is_in_memory(parent):
                continue
            try:
                _make_private(parent)
                folder = parent / f"{_RUN_PREFIX}{secrets.token_hex(8)}"
                self._launcher.remove_at_exit(folder)
                with prompt_store.locked(parent):  # or another router could sweep it before it is locked
                    folder.mkdir(mode=0o700)
                    self._own_lock = prompt_store.hold(folder)
                self._own = folder / prompt_store.VERSION
                return
            except OSError as error:
                problem = error
        raise problem


def _parents() -> list[Path]:
    """Where a router may keep its own store, the best first. Backups leave out the cache folder."""
    home = state_folder() if os.environ.get("MLX_SWAP_STATE_DIR") else platformdirs.user_cache_path("mlx-swap")
    return [home.absolute() / "prompts", Path(f"/var/tmp/mlx-swap-prompts-{os.getuid()}")]


def _folder_name(model: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", model).strip("-")[-40:]
    return f"{readable}-{hashlib.sha256(model.encode(errors='replace')).hexdigest()[:12]}"


def _is_ours(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)


def _is_in_memory(folder: Path) -> bool:
    try:
        mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    except Exception:
        return False
    real = Path(os.path.realpath(folder))
    return next((mounts[path] for path in (real, *real.parents) if path in mounts), None) in _IN_MEMORY


def _sweep(parent: Path) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if _is_ours(parent):
            with prompt_store.locked(parent):
                left = [folder for folder in parent.glob(f"{_RUN_PREFIX}*") if prompt_store.is_abandoned(folder)]
            for folder in left:
                shutil.rmtree(folder, ignore_errors=True)
