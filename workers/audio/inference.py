"""The one thread that does MLX work, and how request handlers hand work to it.

MLX's streams are bound to threads, so the thread that loaded the model runs every task, one at a time. A task of higher
priority goes first, and may also run between two pieces of a longer one.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

from workers.audio.upstream import patch
from workers.runtime.errors import WorkerError, explain
from workers.runtime.host import Host

T = TypeVar("T")

# How many results a task may get ahead of a client that reads slowly. They count in the next piece's charge.
MAX_UNREAD_RESULTS = 256
# A task that has been held back this long is overtaken no more, whatever its priority.
MAX_OVERTAKEN_SECONDS = 10.0
# Live audio comes in many small tasks, between which it isn't worth giving memory back.
REST_AFTER_SECONDS = 0.25
STOP_WAIT_SECONDS = 1.0

_END = object()


class _Unwanted(BaseException):
    """Unwinds a task that nobody waits for. It isn't an Exception, which model code might catch."""


@dataclass(eq=False)
class _Task:
    produce: Callable[[], Iterable[Any]]
    deliver: Callable[[Any], object]
    rank: int
    queued_at: float = field(default_factory=time.monotonic)
    unread: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_UNREAD_RESULTS))
    is_wanted: bool = True
    has_begun: bool = False

    def precedence(self) -> int:
        return -1 if time.monotonic() - self.queued_at > MAX_OVERTAKEN_SECONDS else self.rank


class Inference:
    """Construct it on the thread that will call `work`, before the model is loaded."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._waiting: list[_Task] = []  # in the order of arrival
        self._arrived = threading.Condition()
        self._running: list[_Task] = []  # the last is at work, and the others have given way to it
        self._thread = threading.current_thread()
        self._busy = threading.RLock()
        # Most models have no hook for progress or cancelling, but all evaluate arrays for each token or chunk.
        for name in ("eval", "async_eval"):
            patch(mx, name, self._with_checkpoint)
        if mx.metal.is_available():
            # Memory can only be unwired once the GPU is done with it. On the CPU, a swap would wait for nothing.
            host.on_stop(lambda: self._busy.acquire(timeout=STOP_WAIT_SECONDS))

    async def stream(self, produce: Callable[[], Iterable[T]], rank: int) -> AsyncGenerator[T, None]:
        """Yield what `produce` yields on the inference thread. Closing this generator stops the work."""
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()
        task = _Task(produce, lambda result: loop.call_soon_threadsafe(results.put_nowait, result), rank)
        with self._arrived:
            self._waiting.append(task)
            self._arrived.notify()
        try:
            while (result := await results.get()) is not _END:
                if isinstance(result, WorkerError):
                    raise result
                task.unread.release()
                yield result
        finally:
            task.is_wanted = False

    async def call(self, function: Callable[[], T], rank: int) -> T:
        async with aclosing(self.stream(lambda: [function()], rank)) as results:
            return await anext(results)

    # The rest is for the inference thread.

    def work(self) -> NoReturn:
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: self._waiting)
            while task := self._take(lambda _: True, REST_AFTER_SECONDS):
                self._run(task)
            self._host.memory.rest()

    def give_way(self) -> None:
        """Run the tasks of higher priority. Call it between two pieces, when the model holds nothing of this task's."""
        rank, deadline = self._running[-1].rank, time.monotonic() + MAX_OVERTAKEN_SECONDS
        while time.monotonic() < deadline and (task := self._take(lambda other: other.rank < rank)):
            self._run(task)

    @property
    def request_count(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def has_begun(self) -> bool:
        """Whether the task at work has done anything that would be lost if it were handed back to the router."""
        return self._running[-1].has_begun

    def note_begun(self) -> None:
        self._running[-1].has_begun = True

    def check_wanted(self) -> None:
        if self._host.stopping.is_set() or not self._running[-1].is_wanted:
            raise _Unwanted

    def _take(self, may_go: Callable[[_Task], bool], wait_seconds: float = 0) -> _Task | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting, wait_seconds)
            task = min(filter(may_go, self._waiting), key=_Task.precedence, default=None)
            if task is not None:
                self._waiting.remove(task)
            return task

    def _run(self, task: _Task) -> None:
        with self._busy:
            self._running.append(task)
            try:
                self._checkpoint()
                for result in task.produce():
                    self._checkpoint()
                    while not task.unread.acquire(timeout=0.05):
                        self.check_wanted()
                    task.has_begun = True
                    task.deliver(result)
                task.deliver(_END)
            except _Unwanted:
                task.deliver(WorkerError("The worker is stopping. Retry the request.", "worker_stopping", 503))
            except BaseException as error:  # some libraries call sys.exit
                # Its traceback and its cause would keep the model's arrays alive after the worker is at rest.
                failure = explain(error).with_traceback(None)
                failure.__cause__ = failure.__context__ = None
                task.deliver(failure)
            finally:
                self._running.pop()

    def _with_checkpoint(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arrays: Any) -> Any:
            if self._running and threading.current_thread() is self._thread:
                self._checkpoint()
            return evaluate(*arrays)

        return checked

    def _checkpoint(self) -> None:
        self.check_wanted()
        self._host.progress()
