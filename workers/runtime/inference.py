"""The one thread that does MLX work. MLX binds its streams to a thread, so the one that loads a model also runs it.

The thread takes turns between actions that other threads post and steps of its worker's own. It rests when there are
neither, and if anything escapes from one of them, the worker fails and the router replaces it.
"""

import gc
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import mlx.core as mx

from workers.runtime import limits
from workers.runtime.host import Host

T = TypeVar("T")
Action = Callable[[], object]

# Requests often come one after another, and what is freed between them would only have to be asked for again.
REST_AFTER_SECONDS = 0.1
STOP_WAIT_SECONDS = 1.0


class InferenceThread:
    """Call `load` and then `run`, once each. After that, other threads may only `post`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._posted: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._live, name="inference", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def load(self, work: Callable[[], T]) -> T:
        """Do `work` on the thread, and return or raise what it does."""
        loaded: Future[T] = Future()

        def attempt() -> None:
            try:
                loaded.set_result(work())
            except BaseException as error:  # some libraries call sys.exit
                loaded.set_exception(error)

        self.post(attempt)
        return loaded.result()

    def run(
        self, step: Callable[[], bool], rest: Action | None = None, rest_after_seconds: float = REST_AFTER_SECONDS
    ) -> None:
        """Have the thread call `step` over and over. It returns at once.

        `step` returns False when it has no work left, and is then not called until something has been posted.
        `rest` gives memory back once nothing has happened for a while, and by default is the allowance's.
        """
        self._host.post = self.post
        if mx.metal.is_available():
            # Memory can only be unwired once the GPU is done with it. On the CPU, a swap would wait for nothing.
            self._host.on_stop(self._await_end)
        self.post(lambda: self._loop(step, rest or self._host.memory.rest, rest_after_seconds))

    def post(self, action: Action) -> None:
        """Have `action` run between two steps. Actions run in the order in which they were posted."""
        self._posted.put(action)

    def run_posted(self, wait_seconds: float | None = 0) -> bool:
        """Run what has been posted, waiting so long for the first. Says if there was any. A step may call it too."""
        try:
            action = self._posted.get(timeout=wait_seconds)
        except queue.Empty:
            return False
        action()
        while not self._posted.empty():
            self._posted.get()()
        return True

    def _live(self) -> None:
        try:
            while not self._host.stopping.is_set():
                self._posted.get()()
        except BaseException as error:
            if not self._host.stopping.is_set():
                traceback.print_exc()
            self._host.fail(f"the inference thread died: {type(error).__name__}: {error}")

    def _loop(self, step: Callable[[], bool], rest: Action, rest_after_seconds: float) -> None:
        self.run_posted(None)  # there is no work yet, and a worker rests when it reports ready
        while not self._host.stopping.is_set():
            limits.wire_charge()
            if step():
                self.run_posted()
            elif not self.run_posted(rest_after_seconds):
                gc.collect()  # it is quick, since all that the load made is frozen
                rest()
                limits.wire_charge()
                self.run_posted(None)

    def _await_end(self) -> None:
        self.post(lambda: None)
        if not self.is_current:
            self._thread.join(STOP_WAIT_SECONDS)
