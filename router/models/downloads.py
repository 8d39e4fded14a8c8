"""The downloads that a router has under way: a process for each, and its progress."""

import asyncio
import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from router.clock import Clock
from router.config import Model
from router.config.hub_names import HubName
from router.models import preview
from router.models.hub_listing import NO_SUCH_MODEL, Order
from router.models.locate import Located, NoSuchModel, Unusable
from router.models.sources import hub
from router.processes.launcher import PYTHON_MODULE, Launcher
from router.processes.process import Process
from workers.contract.speech import Processor

MOST_UNLISTED_AT_ONCE = 4  # each is a process, and clients can make up any number of names
NICENESS = 10
STOP_GRACE_SECONDS = 2.0


@dataclass
class Progress:
    done_bytes: int = 0
    total_bytes: int = 0
    error: str | None = None

    def take_lines(self, lines: list[bytes]) -> None:
        for line in lines:
            if line.startswith((b'{"done_bytes"', b'{"error"')):
                vars(self).update(json.loads(line))


def _lower_priority(pid: int) -> None:
    """A fast download can take a whole core from the answers that are under way."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, NICENESS)
        Path(f"/proc/{pid}/autogroup").write_text(str(NICENESS))  # Linux ranks sessions first, and it has its own


def _size_of(processor: Processor) -> int:
    folder = hub.snapshot(processor.repo_id)
    return sum((folder / name).stat().st_size for name in processor.files) if folder else 0


class Downloads:
    """Each method raises Unusable. The first three are for the block of `of`."""

    def __init__(self, launcher: Launcher, clock: Clock) -> None:
        self._launcher, self._clock = launcher, clock
        self._places = asyncio.Semaphore(MOST_UNLISTED_AT_ONCE)
        self._count = 0
        self.progress: dict[str, Progress] = {}

    @contextlib.asynccontextmanager
    async def of(self, model: Model) -> AsyncIterator[None]:
        self.progress[model.name] = Progress()
        try:
            async with contextlib.nullcontext() if model.listed else self._places:
                yield
        finally:
            del self.progress[model.name]

    async def look(self, model: Model, fits: Callable[[Model, Located], bool]) -> preview.Preview:
        """It fetches no weights. `fits` is called from a thread."""
        folder = self._launcher.make_folder(self._new_owner())
        try:
            await self._run(model, Order.of(model), Progress(), str(folder))
            return await asyncio.to_thread(preview.read, model, folder, fits)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def fetch(self, model: Model, order: Order) -> int:
        """Returns its size."""
        await self._run(model, order, progress := self.progress[model.name])
        return progress.total_bytes

    async def fetch_processor(self, model: Model, processor: Processor) -> int:
        await self._run(model, Order(processor.repo_id, only=processor.files), Progress())
        return await asyncio.to_thread(_size_of, processor)

    async def fetch_adapter(self, model: Model, name: HubName) -> None:
        await self._run(model, Order(name.repo_id, name.revision, is_adapter=True), Progress())

    def _new_owner(self) -> str:
        self._count += 1
        return f"download{self._count}"

    async def _run(self, model: Model, order: Order, progress: Progress, *more: str) -> None:
        command = [*PYTHON_MODULE, "router.models.hub_client", json.dumps(dataclasses.asdict(order)), *more]
        # The token and endpoint may be the model's own, but the cache must be where the router looks.
        env = {name: value for name, value in model.entry.env.items() if name in ("HF_TOKEN", "HF_ENDPOINT")}
        process = Process(self._launcher, self._new_owner(), command, env, model.base, progress.take_lines)
        try:
            _lower_priority(process.pid)
            await process.exited.wait()
        finally:
            await asyncio.shield(process.stop(STOP_GRACE_SECONDS, self._clock.now))
        if process.status != 0:
            cause = progress.error or f"{process.describe_exit()}. {process.last_output()}"
            if order.only:
                raise Unusable(f"it lacks a tokenizer, and downloading that of {order.repo_id} failed: {cause}")
            raise (NoSuchModel if cause == NO_SUCH_MODEL else Unusable)(f"downloading {order.repo_id} failed: {cause}")
