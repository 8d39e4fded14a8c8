"""The one thread that does MLX work, and how request handlers hand work to it.

MLX's streams are bound to threads, so the thread that loaded the model runs every job, one at a time.
"""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

from workers.errors import ApiError, explain
from workers.host import Host

T = TypeVar("T")

# How many results a job may get ahead of a client that reads slowly.
MAX_UNREAD_RESULTS = 256
STOP_WAIT_SECONDS = 1.0

_END = object()


class Abandoned(BaseException):
    """Unwinds a job that nobody waits for. It isn't an Exception, which model code might catch."""


@dataclass
class _Job:
    produce: Callable[[], Iterable[Any]]
    deliver: Callable[[Any], object]
    room: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_UNREAD_RESULTS))
    abandoned: bool = False


class Inference:
    """Construct it on the thread that will call `work`, before the model is loaded."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._thread = threading.current_thread()
        self._current: _Job | None = None
        self._busy = threading.Lock()
        # Most models have no hook for progress or cancelling, but all evaluate arrays for each token or chunk.
        for name in ("eval", "async_eval"):
            setattr(mx, name, self._with_checkpoint(getattr(mx, name)))
        if mx.metal.is_available():
            # Memory can only be unwired once the GPU is done with it. On the CPU, a swap would wait for nothing.
            host.on_stop(lambda: self._busy.acquire(timeout=STOP_WAIT_SECONDS))

    async def stream(self, produce: Callable[[], Iterable[T]]) -> AsyncGenerator[T, None]:
        """Yield what `produce` yields on the inference thread. Closing this generator stops the work."""
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()
        job = _Job(produce, lambda result: loop.call_soon_threadsafe(results.put_nowait, result))
        self._jobs.put(job)
        try:
            while (result := await results.get()) is not _END:
                if isinstance(result, ApiError):
                    raise result
                job.room.release()
                yield result
        finally:
            job.abandoned = True

    async def call(self, function: Callable[[], T]) -> T:
        async with aclosing(self.stream(lambda: [function()])) as results:
            return await anext(results)

    def work(self) -> NoReturn:
        while True:
            self._run(self._jobs.get())

    def _run(self, job: _Job) -> None:
        with self._busy:
            self._current = job
            try:
                self._checkpoint()
                for result in job.produce():
                    self._checkpoint()
                    while not job.room.acquire(timeout=0.05):
                        self._check_wanted()
                    job.deliver(result)
                job.deliver(_END)
            except Abandoned:
                job.deliver(ApiError("The worker is stopping. Retry the request.", "worker_stopping", 503))
            except BaseException as error:  # some libraries call sys.exit
                job.deliver(explain(error))
            finally:
                self._current = None

    def _with_checkpoint(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arrays: Any) -> Any:
            if self._current is not None and threading.current_thread() is self._thread:
                self._checkpoint()
            return evaluate(*arrays)

        return checked

    def _checkpoint(self) -> None:
        self._check_wanted()
        self._host.progress()

    def _check_wanted(self) -> None:
        if self._host.stopping.is_set() or (self._current is not None and self._current.abandoned):
            raise Abandoned
