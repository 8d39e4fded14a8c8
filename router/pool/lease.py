"""A request's hold on a worker, from its place in the queue to the last byte of its answer."""

import asyncio
from types import TracebackType
from typing import Protocol

from router.clock import Clock
from router.config import Model
from router.errors import ApiError
from router.pool.endpoint import Endpoint
from router.pool.worker import Worker

NO_WAIT_TIMING = "queue;dur=0.0, load;dur=0.0"


class Lessor(Protocol):
    clock: Clock

    def enqueue(self, lease: "Lease") -> None: ...
    def release(self, lease: "Lease") -> None: ...


class Lease:
    """`async with` waits for the grant. A cut interrupts the block, and leaves it as an ApiError."""

    endpoint: Endpoint

    def __init__(
        self,
        lessor: Lessor,
        model: Model,
        route: str | None,
        label: str,
        keep_alive_seconds: float | None = None,
        uncapped: bool = False,
        priority: str | None = None,
        key: str = "",
        waited_seconds: float = 0.0,
        request_id: str = "",
    ) -> None:
        self._lessor = lessor
        self.now = lessor.clock.now
        self.model, self.route, self.label = model, route, label
        self.keep_alive_seconds, self.uncapped = keep_alive_seconds, uncapped
        self.priority = priority or model.entry.priority
        self.key = key  # tells one client from another, and is never shown
        self.waited_seconds = waited_seconds  # under earlier leases, if the request has been queued again
        self.request_id = request_id
        self.ticket = 0
        self.worker: Worker | None = None  # a `url` model has none
        self.progress_at = self.now()
        self.arrived_at = self.progress_at - waited_seconds
        self.granted_at: float | None = None
        self.download_seconds = 0.0
        self.watched = model.stalls_before_first_byte  # whether the stall clock runs
        self.writing = False  # waiting for the client, so a stall is not the worker's fault
        self._error: ApiError | None = None
        self._interrupted = False
        self._answered: asyncio.Future[None] | None = None
        self._task: asyncio.Task[object] | None = None

    async def __aenter__(self) -> "Lease":
        try:
            self._lessor.enqueue(self)
            if self.granted_at is None and self._error is None:
                self._answered = asyncio.get_running_loop().create_future()
                await self._answered
            if self._error:
                raise self._error
        except BaseException:
            self._lessor.release(self)
            raise
        self._task = asyncio.current_task()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        self._lessor.release(self)
        if self._error is None:
            return
        # If the client hung up as well, the cancellation is its own and goes on.
        is_only_cut = task is not None and self._interrupted and task.uncancel() == 0
        if kind is None or (kind is asyncio.CancelledError and is_only_cut):
            raise self._error from None

    def grant(self, endpoint: Endpoint, worker: Worker | None) -> None:
        self.endpoint, self.worker = endpoint, worker
        self.granted_at = self.progress_at = self.now()
        self._wake()

    def end(self, error: ApiError) -> None:
        """Refuse it if it waits, or cut it if it runs."""
        if self._error is None:
            self._error = error
            # Before Python 3.13, a task that cancels itself can't take it back, and is interrupted after the block.
            if self._task and self._task is not asyncio.current_task():
                self._interrupted = self._task.cancel()
            self._wake()

    def progress(self) -> None:
        self.progress_at, self.watched = self.now(), True

    @property
    def has_waited(self) -> bool:
        return self._answered is not None or self.waited_seconds > 0

    @property
    def has_ended(self) -> bool:
        """It has been refused or cut."""
        return self._error is not None

    @property
    def wait_seconds(self) -> float:
        """For the grant, any download and load included."""
        return (self.granted_at or self.now()) - self.arrived_at

    @property
    def load_seconds(self) -> float:
        worker = self.worker
        if worker and worker.ready_at and worker.ready_at > self.arrived_at:
            return worker.ready_at - max(worker.started_at, self.arrived_at)
        return 0.0

    @property
    def queue_seconds(self) -> float:
        return max(0.0, self.wait_seconds - self.load_seconds - self.download_seconds)

    def server_timing(self) -> str:
        if not self.has_waited:
            return NO_WAIT_TIMING
        timing = f"queue;dur={self.queue_seconds * 1000:.1f}, load;dur={self.load_seconds * 1000:.1f}"
        return f"{timing}, download;dur={self.download_seconds * 1000:.1f}" if self.download_seconds else timing

    def _wake(self) -> None:
        if self._answered and not self._answered.done():
            self._answered.set_result(None)
