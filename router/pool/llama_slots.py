"""llama-server's slots, each of which holds one prompt: whose that is, and saving it over an eviction.

The server lends any slot's prompt to any request. So for a GGUF `model` a request first takes the slots that it could
reach, and those that held another key's prompt are emptied. It takes one where the router can name the slot in its
body, and otherwise all. With one key there is never anything to wait for or to empty.

The server checks neither that a saved slot came from the same weights nor that it is undamaged, and answers wrongly
with either. So a file is named SETTINGS-SLOT-OWNER-MARK-CHECKSUM, and is restored only if the first and the last match.
"""

import asyncio
import contextlib
import logging
import os
import re
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import aiohttp
import psutil

from router.config import Model
from router.config.resolved import digest
from router.errors import ApiError
from router.journal import StoreUsed
from router.models import llama_cpp
from router.models.weights import shards_of
from router.pool.store import SaveTotals
from router.pool.worker import Worker
from workers.contract import prompt_store

log = logging.getLogger(__name__)

RESTORE_SECONDS = 3.0  # no further slot is begun after this
# A request whose client has left may still be on its way to a slot. The server looks for such once a second.
ABANDONED_SECONDS = 2.0
MARKED_BYTES = 2**20
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_READ_BYTES = 2**20
_NOT_IMPLEMENTED = 501
_SETTINGS_PREFIXES = ("LLAMA_", "GGML_")
_GGUF_MAGIC = b"GGUF"
_SAVED_NAME = re.compile(r"(\w+)-(\d+)-(\w+)-(\d+)x(\d+)-(\w+)")
# The routes that heed `id_slot`, each with the field that holds its prompt.
_PROMPT_FIELDS = {
    "/v1/chat/completions": "messages",
    "/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/completions": "prompt",
    "/completion": "prompt",
    "/infill": "input_prefix",
}
_SLOTLESS_ROUTES = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")

# The start of a top-level field's JSON text, given the field's name and the most bytes to read. None if it is absent.
ReadField = Callable[[str, int], Awaitable[bytes | None]]


class SlotsRefused(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Mark(NamedTuple):
    """The first half of a prompt's JSON, which tells conversations apart where only the server has their tokens."""

    size_bytes: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, prompt: bytes) -> "Mark":
        half = prompt[: len(prompt) // 2]
        return cls(len(half), zlib.crc32(half))

    def shared_bytes(self, prompt: bytes) -> int:
        return self.size_bytes if zlib.crc32(prompt[: self.size_bytes]) == self.checksum else 0


@dataclass
class Slot:
    number: int
    owner: str | None = None  # stands for the one key whose prompt it may hold; None while it has never been used
    mark: Mark = field(default_factory=Mark)
    requests: int = 0  # that may be running in it
    used_at: float = 0.0
    settles_at: float = 0.0


class SlotsWorker(Worker):
    """A worker that may be a llama-server."""

    slots: "Slots | None" = None


def slots_for(
    worker: Worker | None, model: Model, key: str, method: str, raw_path: str, read_field: ReadField | None
) -> AbstractAsyncContextManager[dict[str, int]]:
    """Enter it before a request is sent, and leave it once the answer is closed. It gives fields to set in the body.

    `read_field` is None if the body can't be edited. Raises ApiError.
    """
    slots = worker.slots if isinstance(worker, SlotsWorker) else None
    if slots is None or not slots.keeps_keys_apart:
        return contextlib.nullcontext({})
    has_several_keys = len(model.key_digests) > 1
    # The server decodes escapes that no standard has, and none of its routes needs one.
    if has_several_keys and ("slots" in raw_path or "%" in raw_path):
        message = f"The slots of {model.name!r} hold the prompts of several keys, so only the router may reach them."
        raise ApiError(403, "slots_forbidden", message)
    if method in ("GET", "HEAD", "OPTIONS") or raw_path in _SLOTLESS_ROUTES:
        return contextlib.nullcontext({})
    return slots.take(key, raw_path, read_field if has_several_keys else None)


class Slots:
    def __init__(self, worker: Worker, model: Model, folder: Path | None) -> None:
        """Without a folder nothing is saved."""
        self._worker, self._model, self._folder = worker, model, folder
        self._store, self._clock = worker.context.store, worker.clock
        self.keeps_keys_apart = llama_cpp.is_served(model)
        self._launched_at_ns = time.time_ns()
        self._settings: str | None = None  # None while nothing may be saved
        self._slots = [Slot(0)]  # until the server has been asked, this one stands for all
        self._is_counted = False
        self._line = asyncio.Lock()  # its holder is the next to get a slot
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, key: str, route: str, read_field: ReadField | None) -> AsyncIterator[dict[str, int]]:
        owner, prompt = _owner(key), await _lone_prompt(route, read_field) if self._is_counted else None
        async with self._line:
            while not (taken := self._choose(owner, prompt)):
                self._freed.clear()
                await self._freed.wait()
            for slot in taken:
                await self._hand_over(slot, owner)
            for slot in taken:
                slot.requests += 1
        try:
            if prompt is None:
                yield {}
            else:
                taken[0].mark, taken[0].used_at = Mark.of(prompt), self._clock.now()
                yield {"id_slot": taken[0].number}
        except BaseException:
            for slot in taken:
                slot.settles_at = self._clock.now() + ABANDONED_SECONDS
            raise
        finally:
            for slot in taken:
                slot.requests -= 1
            self._freed.set()

    def _choose(self, owner: str, prompt: bytes | None) -> list[Slot]:
        """The slots for a request, or none if it has to wait."""
        if prompt is None:
            return [] if any(slot.requests and slot.owner != owner for slot in self._slots) else self._slots

        def worth(slot: Slot) -> tuple[int, float]:
            return slot.mark.shared_bytes(prompt) if slot.owner == owner else 0, -slot.used_at

        return sorted((slot for slot in self._slots if not slot.requests), key=worth, reverse=True)[:1]

    async def _hand_over(self, slot: Slot, owner: str) -> None:
        if slot.owner not in (None, owner):
            await asyncio.sleep(max(0.0, slot.settles_at - self._clock.now()))
            try:
                if not self._is_counted:
                    raise SlotsRefused("it didn't say how many slots it has")
                await self._empty(slot.number)
            except (SlotsRefused, aiohttp.ClientError, OSError, ValueError) as error:
                message = f"{self._model.name!r} could not drop another key's prompt: {_cause(error)}."
                raise ApiError(502, "worker_failed", message) from error
            slot.mark, slot.used_at = Mark(), 0.0
        slot.owner = owner

    async def _empty(self, slot: int) -> None:
        try:
            await self._ask("POST", f"/slots/{slot}?action=erase")
        except SlotsRefused as refusal:
            if refusal.status != _NOT_IMPLEMENTED:
                raise
            # It won't erase for a model that takes images, but a prompt that may reuse nothing replaces the old one.
            await self._ask("POST", "/completion", prompt=".", n_predict=1, cache_prompt=False, id_slot=slot)

    async def restore(self) -> None:
        """Count the slots, and put the saved ones back. Whatever goes wrong, the server is left fit to serve."""
        with self._logging_failure("won't be saved"):
            properties = await self._ask("GET", "/props")
            self._slots, self._is_counted = [Slot(number) for number in range(properties["total_slots"])], True
            if self._folder is None:
                return
            await self._ask("GET", "/slots")  # saving needs this route, which can be turned off
            self._settings = await self._find_settings(properties)
            await self._store.settled()
            deadline = self._clock.now() + RESTORE_SECONDS
            entries = await asyncio.to_thread(prompt_store.entries, self._folder)
            names = {entry.path: _SAVED_NAME.fullmatch(entry.path.stem) for entry in entries}
            usable = {path: name for path, name in names.items() if name and name[1] == self._settings}
            for path, name in usable.items():
                if int(name[2]) < len(self._slots) and self._clock.now() < deadline:
                    self._count("hit" if await self._restore_one(path, name) else "miss")
            if entries and not usable:
                log.info("the saved prompts of %s are from other weights or settings, and go unused", self._model.name)
                self._count("miss")

    async def save(self, seconds: float) -> SaveTotals:
        saved = SaveTotals()
        if self._settings is None:
            return saved
        with self._logging_failure("weren't all saved"):
            async with asyncio.timeout(seconds):
                # A slot without a task holds nothing, or what was restored into it and is on disk already.
                used = [slot for slot in await self._ask("GET", "/slots") if slot.get("id_task", -1) >= 0]
                for slot in sorted(used, key=lambda slot: slot["id_task"], reverse=True):
                    saved += await self._save_one(self._slots[slot["id"]])
        return saved

    async def erase(self) -> None:
        """Erasing a busy slot would wait for its answer, so that prompt is left, as one that is still in use."""
        with self._logging_failure("weren't erased from its slots"):
            for slot in await self._ask("GET", "/slots") if self._settings or self.keeps_keys_apart else ():
                if not slot.get("is_processing"):
                    await self._empty(slot["id"])

    async def _find_settings(self, properties: dict[str, Any]) -> str:
        if await self._ask("GET", "/lora-adapters"):
            raise SlotsRefused("it has LoRA adapters, and a saved slot doesn't record their scales")
        worker = self._worker
        assert worker.endpoint
        trees, port = worker.context.launcher.trees, str(worker.endpoint.url("/").port)
        tree = (await asyncio.to_thread(trees.scan)).get(worker.owner, [])
        parts = (self._model.identity, properties, tree, str(self._folder), port, self._launched_at_ns)
        return await asyncio.to_thread(_digest_settings, *parts)

    async def _restore_one(self, path: Path, name: re.Match[str]) -> bool:
        _, number, owner, marked_bytes, mark, checksum = name.groups()
        with self._logging_failure("weren't all restored"):
            if checksum != await asyncio.to_thread(_checksum, path):
                await asyncio.to_thread(path.unlink)
                raise SlotsRefused(f"{path.name} is damaged, and has been deleted")
            # The owner comes first, since a restore that seems to fail may still have filled the slot.
            self._slots[int(number)] = Slot(
                int(number), owner, Mark(int(marked_bytes), int(mark)), 0, self._clock.now()
            )
            await self._ask("POST", f"/slots/{number}?action=restore", filename=path.name)
            return True
        return False

    async def _save_one(self, slot: Slot) -> SaveTotals:
        assert self._folder
        limit_bytes = self._store.limit_bytes
        with contextlib.ExitStack() as stack:
            # Only the server knows the size, so room is made afterwards.
            file = await asyncio.to_thread(stack.enter_context, prompt_store.reserved(self._folder, 0, limit_bytes))
            answer = await self._ask("POST", f"/slots/{slot.number}?action=save", filename=Path(file.name).name)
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

    def _seal(self, stack: contextlib.ExitStack, file: BinaryIO, slot: Slot, limit_bytes: int) -> None:
        """Blocks. The checksum is taken while the server exits, so that the next load doesn't wait for it."""
        written, prefix = Path(file.name), f"{self._settings}-{slot.number}-"
        with stack:
            rest = f"{slot.owner}-{slot.mark.size_bytes}x{slot.mark.checksum}-{_checksum(written)}"
            for earlier in written.parent.glob(f"{prefix}*"):
                earlier.unlink(missing_ok=True)
            written.replace(written.with_name(prefix + rest + prompt_store.SUFFIX))
        prompt_store.trim(written.parent.parent, limit_bytes)

    def _count(self, event: str) -> None:
        self._worker.context.report(StoreUsed(self._model.name, event))

    async def _ask(self, method: str, path: str, **body: object) -> Any:
        endpoint, api_key = self._worker.endpoint, self._model.entry.api_key
        assert endpoint
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        options: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT, "allow_redirects": False}
        async with endpoint.session.request(method, endpoint.url(path), json=body or None, **options) as answer:
            if answer.status != 200:
                raise SlotsRefused(f"{method} {path} answered {answer.status}", answer.status)
            return await answer.json(content_type=None)

    @contextlib.contextmanager
    def _logging_failure(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # any server may stand behind the command, and answer in any shape
            log.warning("the prompts of %s %s: %s", self._model.name, outcome, _cause(error))


def _owner(key: str) -> str:
    return digest("slot", key)


async def _lone_prompt(route: str, read_field: ReadField | None) -> bytes | None:
    """The start of the prompt, if the request can be held to one slot. Each further choice takes another."""
    if read_field is None or route not in _PROMPT_FIELDS:
        return None
    for name in ("n", "n_cmpl"):
        if (await read_field(name, 16) or b"1").strip() not in (b"1", b"null"):
            return None
    return await read_field(_PROMPT_FIELDS[route], MARKED_BYTES) or b""


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def _digest_settings(
    identity: str, properties: dict[str, Any], tree: list[psutil.Process], folder: str, port: str, launched_at_ns: int
) -> str:
    """Blocks. A digest of all that the cache depends on. `properties` is the server's answer to /props.

    It is read from the running process rather than the registry, so that it also covers what a wrapper script adds, and
    weights that the server fetched itself.
    """
    servers = [each for each in tree if any(folder in word for word in each.cmdline())]
    weights = {Path(each.cwd(), properties["model_path"]) for each in servers}
    if not any(map(_is_gguf, weights)):
        raise SlotsRefused("its weights can't be seen from here, as in a container")
    settings, files = set(), set()
    for server in servers:
        variables = [f"{name}={text}" for name, text in server.environ().items() if name.startswith(_SETTINGS_PREFIXES)]
        words = [*server.cmdline(), *sorted(variables)]
        settings.add(tuple(re.sub(rf"\b{port}$", "", word.replace(folder, "")) for word in words))
        # A file may stand alone, follow `=`, or be one of a list with scales, as control vectors do.
        names = {name for word in words for name in (word, word.partition("=")[2], *re.split("[=,:]", word))}
        named = {Path(server.cwd(), name) for name in names} | weights
        files |= {Path(server.exe()), *(shard for path in filter(_is_gguf, named) for shard in shards_of(path))}
    stamps = [_stamp(path, launched_at_ns) for path in sorted(files)]
    return digest(identity, properties["build_info"], sorted(settings), stamps)


def _is_gguf(path: Path) -> bool:
    """By content, since Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC


def _stamp(path: Path, launched_at_ns: int) -> tuple[object, ...]:
    """The change time is included because, unlike the modification time, no copying tool can set it back."""
    stat = path.stat()
    if max(stat.st_ctime_ns, path.lstat().st_ctime_ns) >= launched_at_ns:
        raise SlotsRefused(f"{path.name} changed while the server was starting")
    return str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
