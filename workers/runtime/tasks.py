"""The work of an audio or vector worker: tasks that run one at a time, each in pieces that the charge covers.

A task of higher priority goes first, and may also run between two pieces of a longer one. Before a piece, the worker
asks the router for the memory, and takes a smaller piece if it gets less.
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import mlx.core as mx

from workers.runtime import limits
from workers.runtime.allowance import HandedBack, NeverFits, Verdict
from workers.runtime.errors import WorkerError, explain
from workers.runtime.host import Host
from workers.runtime.inference import InferenceThread

T = TypeVar("T")

# Live audio and batches come as many small tasks, between which it isn't worth giving memory back.
REST_AFTER_SECONDS = 0.25
# For what MLX doesn't count: samples and tokens in NumPy, a codec's buffers, what malloc keeps.
OUTSIDE_MLX_BYTES = 16 * 2**20
# Asked for on top of a piece's own need, for MLX's cache of freed arrays.
CACHE_BYTES = 64 * 2**20

_END = object()


class _Unwanted(BaseException):
    """Unwinds a task that nobody waits for. It isn't an Exception, which model code might catch."""


@dataclass(eq=False)
class _Task:
    produce: Callable[[], Iterable[Any]]
    deliver: Callable[[Any], object]
    rank: int
    queued_at: float = field(default_factory=time.monotonic)
    is_wanted: bool = True
    has_begun: bool = False  # it has done something that would be lost if it were handed back to the router


class Tasks:
    """Handlers use `call`, `stream` and `spool`. The other methods are for a task, on the inference thread."""

    def __init__(self, host: Host, most_overtaken_seconds: float) -> None:
        """A task that has been held back so long is overtaken no more, whatever its priority."""
        self._host, self._memory, self._most_overtaken_seconds = host, host.memory, most_overtaken_seconds
        self._thread = InferenceThread(host)
        self._waiting: list[_Task] = []  # in the order of arrival
        self._running: list[_Task] = []  # the last is at work, and the others have given way to it

    def load(self, work: Callable[[], T]) -> T:
        """Load the model on the thread that will run it, and begin to take tasks."""
        loaded = self._thread.load(work)
        self._thread.run(self._run_next, rest_after_seconds=REST_AFTER_SECONDS)
        return loaded

    async def call(self, function: Callable[[], T], rank: int) -> T:
        async with aclosing(self.stream(lambda: [function()], rank)) as results:
            return await anext(results)

    async def stream(self, produce: Callable[[], Iterable[T]], rank: int) -> AsyncGenerator[T, None]:
        """Yield what `produce` yields on the inference thread. Closing this generator stops the work.

        The thread never waits for a reader, which would hold up every other request. So the results must be small.
        """
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()
        task = _Task(produce, lambda result: loop.call_soon_threadsafe(results.put_nowait, result), rank)
        self._thread.post(lambda: self._waiting.append(task))
        try:
            while (result := await results.get()) is not _END:
                if isinstance(result, WorkerError):
                    raise result
                yield result
        finally:
            task.is_wanted = False

    async def spool(
        self, produce: Callable[[], Iterable[bytes]], rank: int, folder: Path
    ) -> AsyncGenerator[bytes, None]:
        """As `stream`, for large results. What the client has yet to read waits in a file in `folder`."""

        def write() -> Iterator[tuple[int, int]]:
            for chunk in produce():
                file.write(chunk)
                file.flush()
                yield len(chunk), file.tell() - len(chunk)

        with TemporaryFile(dir=folder) as file:
            async with aclosing(self.stream(write, rank)) as places:
                async for size, offset in places:
                    yield os.pread(file.fileno(), size, offset)

    def give_way(self) -> None:
        """Run the tasks of higher priority. Call it between two pieces, when the model holds nothing of this task's."""
        rank, deadline = self._running[-1].rank, time.monotonic() + self._most_overtaken_seconds
        while time.monotonic() < deadline and self._run_next(lambda other: other.rank < rank):
            pass

    def checkpoint(self) -> None:
        """Report progress, and unwind the task if its client has left. Outside a task it does nothing."""
        if self._running and self._thread.is_current:
            if self._host.stopping.is_set() or not self._running[-1].is_wanted:
                raise _Unwanted
            self._host.progress()

    def note_begun(self) -> None:
        self._running[-1].has_begun = True

    def fit(self, need: Callable[[float], float], wanted: float, least: float, lowest_bytes: float) -> float:
        """How large a piece the charge covers: as `wanted` if the router has the room, and never less than `least`.

        `need` gives the bytes for a piece of some size, in seconds or inputs. It waits while not even the least fits.
        Raises NeverFits if not even `lowest_bytes` ever could, or HandedBack if the task has not begun.
        """
        size = wanted
        if self._spare_bytes(need(size)) < mx.get_cache_memory():
            limits.trim()
            size = self._negotiate(need, wanted, min(least, wanted), lowest_bytes)
        # MLX keeps freed arrays for reuse, which saves some time. That gets only what the piece leaves over.
        spare_bytes = self._spare_bytes(need(size))
        cache_bytes = int(min(max(spare_bytes, mx.get_cache_memory()), limits.CACHE_LIMIT_BYTES))
        mx.set_cache_limit(cache_bytes)
        # A request that is being read meanwhile must ask for room on top of this.
        self._memory.ask(min(self._total_bytes(need(size)) + cache_bytes, self._memory.charge_bytes))
        limits.wire_charge()
        return size

    def _negotiate(self, need: Callable[[float], float], wanted: float, least: float, lowest_bytes: float) -> float:
        memory, resting_bytes = self._memory, self._total_bytes(0)
        totals = {size: resting_bytes + need(size) for size in _shrinking(wanted, least)}
        try:
            if possible := [total for total in totals.values() if total <= memory.most_bytes]:
                self._ask(min(possible[0] + CACHE_BYTES, memory.most_bytes))
            while resting_bytes + lowest_bytes <= memory.most_bytes:
                if covered := [size for size, total in totals.items() if total <= memory.charge_bytes]:
                    return covered[0]
                if self._ask(min(totals[least], memory.most_bytes)) is Verdict.GRANTED:
                    return least
                if memory.make_way and self._running[-1].has_begun:
                    return least  # it can't be handed back, and to wait would hold up the drain for good
                if memory.make_way:
                    raise HandedBack
                self._wait()
            raise NeverFits(resting_bytes + lowest_bytes, memory.most_bytes)
        finally:
            memory.ask(memory.charge_bytes)  # this withdraws the question

    def _ask(self, total_bytes: float) -> Verdict:
        while True:
            self._thread.run_posted()
            verdict = self._memory.ask(total_bytes, len(self._waiting) + len(self._running))
            if verdict is not Verdict.COMING or self._memory.make_way:
                return verdict
            self._wait()

    def _wait(self) -> None:
        self.checkpoint()
        self._memory.wait()

    def _total_bytes(self, piece_bytes: float) -> float:
        """The process's size during such a piece, if MLX kept no freed arrays."""
        return int(self._memory.held_bytes() - mx.get_cache_memory() + piece_bytes) + OUTSIDE_MLX_BYTES

    def _spare_bytes(self, piece_bytes: float) -> float:
        return self._memory.charge_bytes - self._total_bytes(piece_bytes)

    def _run_next(self, may_go: Callable[[_Task], bool] = lambda _: True) -> bool:
        self._thread.run_posted()
        overdue_at = time.monotonic() - self._most_overtaken_seconds
        ready = filter(may_go, self._waiting)
        task = min(ready, key=lambda each: -1 if each.queued_at < overdue_at else each.rank, default=None)
        if task is None:
            return False
        self._waiting.remove(task)
        self._running.append(task)
        try:
            self.checkpoint()
            for result in task.produce():
                self.checkpoint()
                task.has_begun = True
                task.deliver(result)
            task.deliver(_END)
        except _Unwanted:
            task.deliver(WorkerError("The worker is stopping. Retry the request.", "worker_stopping", 503))
        except BaseException as error:  # some libraries call sys.exit
            if task.is_wanted:  # if not, its files may have been closed under it
                task.deliver(explain(error))
        finally:
            self._running.pop()
        return True


def _shrinking(size: float, least: float) -> Iterator[float]:
    while size > least:
        yield size
        size *= 0.9
    yield least
