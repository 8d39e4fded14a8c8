"""A worker as the pool sees it: a process tree that comes to listen somewhere."""

import asyncio
from abc import ABC, abstractmethod

from router.clock import Clock
from router.memory.learned import Run
from router.memory.wired import Baseline
from router.models.plan import LoadPlan
from router.pool.endpoint import Endpoint
from router.processes.guard import DEFAULT_GRACE_SECONDS
from router.processes.launcher import Launcher
from router.processes.output import Output
from router.processes.process import Process

GRACE_SECONDS_PER_BYTE = 1 / 10**9


class Worker(ABC):
    def __init__(self, worker_id: int, launcher: Launcher, clock: Clock, output: Output) -> None:
        self.id = worker_id
        self.owner = str(worker_id)
        self.launcher, self.clock, self.output = launcher, clock, output
        self.plan: LoadPlan | None = None
        self.process: Process | None = None
        self.endpoint: Endpoint | None = None
        self.tasks: list[asyncio.Task[None]] = []
        self.started_at = clock.now()
        self.ready_at: float | None = None
        self.draining_since: float | None = None
        self.progress_at = 0.0
        self.measured_bytes = 0
        self.run: Run | None = None
        self.wired_baseline: Baseline | None = None
        self.death: str | None = None  # why it ended, if not by request
        self.leaving = False
        self.ended = asyncio.Event()  # it has died, or is being stopped
        self.gone = asyncio.Event()

    @abstractmethod
    def launch(self, plan: LoadPlan) -> None:
        """Start the process. A spare has one already, and isn't launched."""

    @abstractmethod
    async def load(self, plan: LoadPlan) -> None:
        """Return once it serves. If it dies first, wait to be cancelled."""

    @abstractmethod
    async def wait_for_death(self) -> str:
        """Return why it died."""

    def start_hint(self) -> str:
        """What may explain a start that takes too long."""
        output = self.process.last_output() if self.process else ""
        return f" Last output: {output}" if output else ""

    def grace_seconds(self) -> float:
        if self.plan and self.plan.model.entry.stop_timeout is not None:
            return self.plan.model.entry.stop_timeout
        size = max(self.measured_bytes, self.plan.expected_bytes if self.plan else 0)
        return DEFAULT_GRACE_SECONDS + size * GRACE_SECONDS_PER_BYTE

    def take_lines(self, lines: list[bytes]) -> None:
        self.output.add(lines)

    async def close(self) -> None:
        if self.endpoint:
            await self.endpoint.session.close()
