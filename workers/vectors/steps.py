"""The inference thread. Requests share it a step at a time, and a step runs only once the charge covers it."""

import asyncio
import itertools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import mlx.core as mx

from workers.runtime import limits
from workers.runtime.allowance import Abandoned, Verdict
from workers.runtime.host import Host

IDLE_SECONDS = 0.5
# A step goes ahead of those of the next lower priority, unless they have already waited this long.
PRIORITY_SECONDS = 2
# For tokenizing, and for what malloc keeps beside MLX's arrays.
STEP_OVERHEAD_BYTES = 16 * 2**20

T = TypeVar("T")
Cancelled = Callable[[], bool]


class Steps:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._queue: queue.PriorityQueue[tuple[float, int, Callable[[], None]]] = queue.PriorityQueue()
        self._serials = itertools.count()
        self._busy = threading.Lock()
        host.memory.count_behind = self._queue.qsize
        threading.Thread(target=self._work, name="inference", daemon=True).start()

    def load(self, work: Callable[[], T]) -> T:
        """MLX binds its streams to a thread, so the model is loaded on this one too."""
        loaded = self._submit(work, 0).result()
        self._host.on_stop(lambda: self._busy.acquire(timeout=1))  # the step under way may end, and no other begins
        return loaded

    async def run(self, work: Callable[[Cancelled], T], rank: int) -> T:
        left = threading.Event()
        try:
            return await asyncio.wrap_future(self._submit(lambda: work(left.is_set), rank))
        finally:
            left.set()

    def rest_soon(self) -> None:
        """For memory that is let go after a request's last step. The thread rests after any step, even an empty one."""
        self._submit(lambda: None, 0)

    def _submit(self, work: Callable[[], T], rank: int) -> Future[T]:
        future: Future[T] = Future()

        def step() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._queue.put((time.monotonic() + rank * PRIORITY_SECONDS, next(self._serials), step))
        return future

    def _work(self) -> None:
        try:
            self._queue.get()[2]()  # the load
            while True:
                self._serve_until_idle()
                self._host.memory.rest()
        except BaseException as error:
            self._host.fail(f"the inference thread died: {type(error).__name__}: {error}")

    def _serve_until_idle(self) -> None:
        with suppress(queue.Empty):
            for timeout in itertools.chain([None], itertools.repeat(IDLE_SECONDS)):
                step = self._queue.get(timeout=timeout)[2]
                with self._busy:
                    step()
                self._host.progress()


class Batches:
    """What a batch takes is estimated from the model's shape, and corrected by what earlier batches took."""

    def __init__(self, config: Mapping[str, Any], host: Host) -> None:
        self._memory = host.memory
        width = config.get("hidden_size") or 1024
        self._token_bytes = 4 * (12 * width + 4 * (config.get("intermediate_size") or 4 * width))
        heads = config.get("num_attention_heads") or 16
        # Each head scores each pair of tokens. Where Metal's kernel does that, only the mask has an entry for a pair.
        is_fused = limits.fuses_attention(config.get("head_dim") or width // heads)
        is_fused = is_fused and config.get("model_type") != "mpnet"  # whose mask holds a bias for each head
        self._pair_bytes = 4 * 3 * (1 if is_fused else heads)
        self._correction = 1.0

    def estimate_bytes(self, count: int, tokens: int) -> int:
        """For `count` inputs, padded to the longest one's `tokens`."""
        return int(self._shape_bytes(count, tokens) * self._correction) + STEP_OVERHEAD_BYTES

    def run(self, lengths: Sequence[int], work: Callable[[int], T], cancelled: Cancelled, extra_bytes: int = 0) -> T:
        """Call `work` with how many of these inputs there is room for, at least one. The first is the longest."""
        count = self._count_that_fits(len(lengths), lengths[0], cancelled)
        with self._memory.hold(self.estimate_bytes(count, lengths[0]) + extra_bytes, cancelled):
            before = mx.get_active_memory()
            mx.reset_peak_memory()
            try:
                result = work(count)
            finally:
                # Batches differ in shape, so what MLX keeps of one would only add to the next.
                taken = max(mx.get_peak_memory(), mx.get_active_memory() + mx.get_cache_memory()) - before
                mx.clear_cache()
        if not extra_bytes and taken > STEP_OVERHEAD_BYTES:
            # It rises at once, and falls slowly.
            measured = 1.2 * taken / self._shape_bytes(count, lengths[0])
            self._correction = max(measured, 0.9 * self._correction + 0.1 * measured)
        return result

    def _shape_bytes(self, count: int, tokens: int) -> int:
        return int(count * tokens * (self._token_bytes + tokens * self._pair_bytes))

    def _count_that_fits(self, count: int, tokens: int, cancelled: Cancelled) -> int:
        memory = self._memory
        held = memory.held_bytes()

        def most_within(total_bytes: float) -> int:
            fitting = (size for size in range(count, 1, -1) if held + self.estimate_bytes(size, tokens) <= total_bytes)
            return next(fitting, 1)

        wanted = min(held + self.estimate_bytes(most_within(memory.most_bytes), tokens), memory.most_bytes)
        try:
            while memory.ask(wanted) is Verdict.COMING:
                if cancelled():
                    raise Abandoned
                memory.wait()
            return most_within(memory.charge_bytes)
        finally:
            memory.ask(0)  # the hold takes the question's place
