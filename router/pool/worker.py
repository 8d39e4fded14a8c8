"""A worker as the pool sees it: a process tree that comes to listen somewhere."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from router.clock import Clock
from router.errors import OUTPUT_MARK
from router.journal import Report
from router.memory.learned import Run
from router.memory.wired import Baseline
from router.models.sizing import LoadPlan
from router.pool.endpoint import Endpoint
from router.pool.store import SaveTotals, StoreFolders
from router.processes.guard import DEFAULT_GRACE_SECONDS
from router.processes.launcher import Launcher
from router.processes.output import Output
from router.processes.process import Process
from router.scheduler.events import Event

GRACE_SECONDS_PER_BYTE = 1 / 10**9


@dataclass(frozen=True)
class Context:
    """What every worker needs of the pool."""

    launcher: Launcher
    clock: Clock
    store: StoreFolders
    dispatch: Callable[[Event], None]
    report: Callable[[Report], None]
    set_working_set: Callable[[int], None]


class Worker(ABC):
    # Whether it asks before it grows. One that doesn't is expected to need its peak again at its next load.
    asks_for_memory = False

    def __init__(self, worker_id: int, context: Context, output: Output) -> None:
        self.id = worker_id
        self.owner = str(worker_id)
        self.context, self.clock, self.output = context, context.clock, output
        self.plan: LoadPlan | None = None
        self.process: Process | None = None
        self.endpoint: Endpoint | None = None
        self.tasks: list[asyncio.Task[None]] = []
        self.started_at = self.clock.now()
        self.ready_at: float | None = None
        self.draining_since: float | None = None
        self.device: str | None = None  # "gpu" or "cpu", as a built-in worker reports it
        self.progress_at = 0.0
        self.measured_bytes = 0
        self.load_peak_bytes = 0
        self.shrank_at = 0.0  # when it last said that it had shrunk, which outdates a reading under way
        self.run: Run | None = None
        self.wired_baseline: Baseline | None = None
        self.death: str | None = None  # why it ended, if not by request
        self.holds = contextlib.ExitStack()  # the locks that tell `mlx-swap rm` that its files are in use
        self.leaving = False
        self.ended = asyncio.Event()  # it has died, or is being stopped
        self.gone = asyncio.Event()

    @property
    def name(self) -> str:
        return self.plan.model.name if self.plan else "the spare"

    @abstractmethod
    async def launch(self, plan: LoadPlan) -> None:
        """See that it has a running process for this plan."""

    @abstractmethod
    async def load(self, plan: LoadPlan) -> None:
        """Return once it serves. If it dies first, wait to be cancelled."""

    @abstractmethod
    async def wait_for_death(self) -> str:
        """Return why it died."""

    @abstractmethod
    async def save_prompts(self, seconds: float) -> SaveTotals:
        """Write its cached prompts to the store, as many as there is time for."""

    @abstractmethod
    async def forget_prompts(self) -> None:
        """Drop its cached prompts, so that they aren't saved later."""

    def catch_up(self) -> None:  # noqa: B027
        """Take in what it has told the router so far, if it tells anything."""

    def start_hint(self) -> str:
        """What may explain a start that takes too long."""
        output = self.process.last_output() if self.process else ""
        return OUTPUT_MARK + output if output else ""

    def grace_seconds(self) -> float:
        if self.plan and self.plan.model.entry.stop_timeout is not None:
            return self.plan.model.entry.stop_timeout
        size = max(self.measured_bytes, self.plan.expected_bytes if self.plan else 0)
        return DEFAULT_GRACE_SECONDS + size * GRACE_SECONDS_PER_BYTE

    def take_lines(self, lines: list[bytes]) -> None:
        self.output.add(lines)

    async def close(self) -> None:
        self.holds.close()
        if self.endpoint:
            await self.endpoint.close()
