"""Saving and restoring llama-server's slots, for a `command` that has ${PROMPT_STORE}.

llama-server checks neither that a saved slot came from the same weights nor that it is undamaged, and answers wrongly
with either. So an entry is named KEY-SLOT-CHECKSUM, and is restored only if the key and the checksum both match.
"""

import asyncio
import contextlib
import logging
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp

from router.config import Model
from router.pool.reports import StoreUsed
from router.pool.slot_key import NoKey, slot_key
from router.pool.store import SaveTotals
from router.pool.worker import Worker
from workers.contract import prompt_store

log = logging.getLogger(__name__)

RESTORE_SECONDS = 3.0  # no further slot is begun after this
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_READ_BYTES = 2**20


class SlotsRefused(Exception):
    pass


class Slots:
    def __init__(self, worker: Worker, model: Model, folder: Path) -> None:
        self._worker, self._model, self._folder = worker, model, folder
        self._store, self._clock = worker.around.store, worker.clock
        self._launched_at_ns = time.time_ns()
        self._key: str | None = None  # None while nothing may be saved

    async def restore(self) -> None:
        """Put the latest entries back. Whatever goes wrong, the server is left fit to serve."""
        with self._logging_failure("won't be saved"):
            count = len(await self._ask("GET", "/slots"))
            self._key = await self._find_key()
            await self._store.settled()
            deadline = self._clock.now() + RESTORE_SECONDS
            entries = await asyncio.to_thread(prompt_store.entries, self._folder)
            for entry in entries:
                slot = next((slot for slot in range(count) if entry.path.name.startswith(self._prefix(slot))), None)
                if slot is not None and self._clock.now() < deadline:
                    self._count("hit" if await self._restore_one(slot, entry.path) else "miss")
            if entries and not any(entry.path.name.startswith(self._key) for entry in entries):
                log.info("the saved prompts of %s are from other weights or settings, and go unused", self._model.name)
                self._count("miss")

    async def save(self, seconds: float) -> SaveTotals:
        saved = SaveTotals()
        if self._key is None:
            return saved
        with self._logging_failure("weren't all saved"):
            async with asyncio.timeout(seconds):
                # A slot without a task holds nothing, or what was restored into it and is on disk already.
                used = [slot for slot in await self._ask("GET", "/slots") if slot.get("id_task", -1) >= 0]
                for slot in sorted(used, key=lambda slot: slot["id_task"], reverse=True):
                    saved += await self._save_one(slot["id"])
        return saved

    async def erase(self) -> None:
        """Erasing a busy slot would wait for its answer, so that prompt is left, as one that is still in use."""
        with self._logging_failure("weren't erased from its slots"):
            for slot in await self._ask("GET", "/slots") if self._key else ():
                if not slot.get("is_processing"):
                    await self._ask("POST", f"/slots/{slot['id']}?action=erase")

    async def _find_key(self) -> str:
        if await self._ask("GET", "/lora-adapters"):
            raise NoKey("it has LoRA adapters, and a saved slot doesn't record their scales")
        worker, properties = self._worker, await self._ask("GET", "/props")
        assert worker.endpoint
        trees, port = worker.around.launcher.trees, str(worker.endpoint.url("/").port)
        tree = (await asyncio.to_thread(trees.scan)).get(worker.owner, [])
        parts = (self._model.identity, properties, tree, str(self._folder), port, self._launched_at_ns)
        return await asyncio.to_thread(slot_key, *parts)

    async def _restore_one(self, slot: int, path: Path) -> bool:
        with self._logging_failure("weren't all restored"):
            if path.name != self._prefix(slot) + await asyncio.to_thread(_checksum, path) + prompt_store.SUFFIX:
                await asyncio.to_thread(path.unlink)
                raise SlotsRefused(f"{path.name} is damaged, and has been deleted")
            await self._ask("POST", f"/slots/{slot}?action=restore", filename=path.name)
            return True
        return False

    async def _save_one(self, slot: int) -> SaveTotals:
        limit_bytes = self._store.limit_bytes
        with contextlib.ExitStack() as stack:
            # Only the server knows the size, so room is made afterwards.
            file = await asyncio.to_thread(stack.enter_context, prompt_store.reserved(self._folder, 0, limit_bytes))
            answer = await self._ask("POST", f"/slots/{slot}?action=save", filename=Path(file.name).name)
            if not answer["n_saved"]:
                return SaveTotals()
            size_bytes = os.fstat(file.fileno()).st_size
            if size_bytes != answer["n_written"]:
                raise SlotsRefused("the disk is full, or the server saves its slots somewhere else")
            if size_bytes > limit_bytes:
                raise SlotsRefused("a slot is larger than prompt_store_size")
            self._store.finish_later(self._seal, stack.pop_all(), file, slot, limit_bytes)
        self._count("save")
        return SaveTotals(1, answer["n_saved"], size_bytes)

    def _seal(self, stack: contextlib.ExitStack, file: BinaryIO, slot: int, limit_bytes: int) -> None:
        """Blocks. The checksum is taken while the server exits, so that the next load doesn't wait for it."""
        with stack:
            path = self._folder / (self._prefix(slot) + _checksum(Path(file.name)) + prompt_store.SUFFIX)
            for earlier in self._folder.glob(f"{self._prefix(slot)}*"):
                earlier.unlink(missing_ok=True)
            os.replace(file.name, path)
        prompt_store.trim(self._folder.parent, limit_bytes)

    def _prefix(self, slot: int) -> str:
        return f"{self._key}-{slot}-"

    def _count(self, event: str) -> None:
        self._worker.around.report(StoreUsed(self._model.name, event))

    async def _ask(self, method: str, path: str, **body: str) -> Any:
        endpoint, api_key = self._worker.endpoint, self._model.entry.api_key
        assert endpoint
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        options: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT, "allow_redirects": False}
        async with endpoint.session.request(method, endpoint.url(path), json=body or None, **options) as answer:
            if answer.status != 200:
                raise SlotsRefused(f"{method} {path} answered {answer.status}")
            return await answer.json(content_type=None)

    @contextlib.contextmanager
    def _logging_failure(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # any server may stand behind the command, and answer in any shape
            log.warning("the prompts of %s %s: %s", self._model.name, outcome, str(error) or type(error).__name__)


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            value = zlib.crc32(block, value)
    return f"{value:08x}"
