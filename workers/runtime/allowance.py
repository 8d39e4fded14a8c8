"""A worker's side of the budget: what it may hold, asking for more, and giving it back."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum

from workers.runtime import limits

# A request that waits for memory looks this often at whether its client has left.
POLL_SECONDS = 0.1


class Verdict(Enum):
    GRANTED = "granted"
    COMING = "coming"  # the router hasn't answered yet, or is freeing the room
    REFUSED = "refused"  # for now: the question stands, and is granted when there is room


class HandedBack(Exception):
    """The request was waiting for memory, and the router is to queue it again so that this worker can drain."""


class Abandoned(Exception):
    """The request's client left while it was waiting for memory."""


class NeverFits(Exception):
    def __init__(self, needed_bytes: float, most_bytes: float) -> None:
        super().__init__(
            f"This request would take its model to {needed_bytes / 1e6:,.0f} MB, and the most that it can get is "
            f"{most_bytes / 1e6:,.0f} MB. Send less at once, or raise memory_budget or the model's memory_limit."
        )


class Allowance:
    """Sizes are of the whole process, and every method may be called from any thread.

    A loop that plans its own memory calls `ask` with the total that it wants, and `use` with what it then takes. A
    single piece of work uses `hold`, whose bytes come on top of what is in use.
    """

    def __init__(self, send: Callable[..., None], progress: Callable[[], None]) -> None:
        self._send, self._progress = send, progress
        self._changed = threading.Condition()
        self._charge_bytes = self.most_bytes = math.inf
        self.make_way = False
        self.on_short: Callable[[], None] = lambda: None  # a `hold` was refused, so caches should go
        self.count_cached: Callable[[], int] = lambda: 0  # what the worker holds and could give up
        self._is_scheduled = self._coming = False
        self._serial = self._answered_serial = self._lowered_serial = 0
        self._told: tuple[int, ...] = ()
        self._asked_bytes = self._least_bytes = self._asked_waiting = self._used_bytes = self._holds_bytes = 0
        self._waiting_holds: list[tuple[int, float]] = []  # each one's total, and when it began to wait
        self._smallest_bytes = 0

    held_bytes = staticmethod(limits.held_bytes)

    @property
    def charge_bytes(self) -> float:
        """What the caller of `ask` may take the process to."""
        return self._charge_bytes - self._holds_bytes

    @property
    def has_most(self) -> bool:
        return self._charge_bytes >= self.most_bytes

    @property
    def is_coming(self) -> bool:
        """Whether the router is freeing room for the latest question, or has yet to answer it."""
        return self._coming or self._answered_serial < self._serial

    @property
    def hold_short_bytes(self) -> float:
        """What the charge lacks for the largest hold that waits."""
        with self._changed:
            return max((total for total, _ in self._waiting_holds), default=0) - self._charge_bytes

    @property
    def hold_refused_since(self) -> float:
        """When the longest waiting of the refused holds began, on the monotonic clock. Infinite if there is none."""
        with self._changed:
            refused = (since for total, since in self._waiting_holds if self._reply(total) is Verdict.REFUSED)
            return min(refused, default=math.inf)

    def begin(self, charge_bytes: int | None) -> None:
        if charge_bytes is not None:
            self._is_scheduled = True
            self._set_charge(charge_bytes)

    def loaded(self) -> None:
        """From here on it is charged what it holds and asks for, and no longer the load's estimate."""
        self.rest()
        self._smallest_bytes = self.held_bytes()

    def ask(self, total_bytes: float, waiting: int = 0, *, least_bytes: float | None = None) -> Verdict:
        """Replaces the question before it. `waiting` is how many requests are held up until it is granted.

        The router makes room only for `least_bytes`. Without that, all of the total is needed, and counts as in use.
        """
        with self._changed:
            self._asked_bytes, self._asked_waiting = int(total_bytes), waiting
            self._least_bytes = int(total_bytes if least_bytes is None else least_bytes)
            if least_bytes is None:
                self._used_bytes = self._asked_bytes
            self._tell()
            return self._reply(max(self._asked_bytes, self._least_bytes) + self._holds_bytes)

    def use(self, total_bytes: float) -> bool:
        """Keep this much from the holds. False if the charge no longer covers it."""
        with self._changed:
            if total_bytes > self.charge_bytes:
                return False
            self._used_bytes = int(total_bytes)
            return True

    def give_back(self, total_bytes: float) -> None:
        """Lower the charge to this while work goes on, and withdraw any question for more."""
        with self._changed:
            self._asked_bytes, self._used_bytes = 0, min(self._used_bytes, int(total_bytes))
            if self._is_scheduled and total_bytes < self.charge_bytes:
                self._set_charge(int(total_bytes) + self._holds_bytes)
                self._lowered_serial = self._serial + 1
            self._told = ()
            self._tell()

    def wait(self, seconds: float = POLL_SECONDS) -> None:
        """Until the router says something new, or `seconds` at most. Waiting for memory isn't a stall."""
        self._progress()
        with self._changed:
            # Its answer to the latest question may have come just before this call.
            is_granted = 0 < max(self._asked_bytes, self._least_bytes) <= self.charge_bytes
            self._changed.wait(min(seconds, 0.001) if is_granted else seconds)

    def await_answer(self, seconds: float) -> None:
        """Until the router has seen the latest question, or `seconds` at most."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered_serial >= self._serial, seconds)

    @contextmanager
    def hold(self, extra_bytes: float, cancelled: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Wait until the charge covers this much more. Raises NeverFits, HandedBack or Abandoned."""
        extra = int(extra_bytes)
        with self._changed:
            self._await_room(extra, cancelled)
            self._holds_bytes += extra
        try:
            yield
        finally:
            with self._changed:
                self._holds_bytes -= extra
                self._changed.notify_all()

    def rest(self) -> None:
        """No work is left: free what MLX and malloc keep, and give up the rest of the charge."""
        limits.trim()
        with self._changed:
            self._asked_bytes = self._least_bytes = self._asked_waiting = self._used_bytes = 0
            if self._holds_bytes or self._waiting_holds:
                return
            size, cached = self.held_bytes(), self.count_cached()
            self._smallest_bytes = min(self._smallest_bytes, size)
            if self._is_scheduled:
                self._serial = self._lowered_serial = self._answered_serial = self._serial + 1
                self._told, self.make_way = (size, 0, cached, 0), False
                self._set_charge(size)
                self._send("rest", serial=self._serial, bytes=size, cached_bytes=cached)

    def allow(self, serial: int, bytes: int, most_bytes: int | None, coming: bool, make_way: bool) -> None:
        """The router's `allow` message."""
        with self._changed:
            self.most_bytes = math.inf if most_bytes is None else most_bytes
            # One that crossed a `rest` on its way would hand out room that has been given up.
            if serial >= self._lowered_serial:
                self._answered_serial, self._coming, self.make_way = serial, coming, make_way
                self._set_charge(bytes)
            self._changed.notify_all()

    def _set_charge(self, size_bytes: int) -> None:
        self._charge_bytes = size_bytes
        limits.follow_charge(size_bytes)

    def _await_room(self, extra: int, cancelled: Callable[[], bool]) -> None:
        since = time.monotonic()
        while True:
            if self._smallest_bytes + extra > self.most_bytes:
                self._tell()
                raise NeverFits(self._smallest_bytes + extra, self.most_bytes)
            total = max(self._used_bytes, self.held_bytes()) + self._holds_bytes + extra
            if not (self._used_bytes or self._holds_bytes or self.count_cached()):
                total = int(min(total, self.most_bytes))  # it is alone, so nothing else will ever make room
            if total <= self._charge_bytes:
                self._tell()
                return
            if cancelled() or self.make_way:
                failure = HandedBack() if self.make_way else Abandoned()
                self._tell()
                raise failure
            self._waiting_holds.append((total, since))
            self._tell()
            if self._reply(total) is Verdict.REFUSED:
                limits.trim()
                self.on_short()
            self._progress()
            self._changed.wait(POLL_SECONDS)
            self._waiting_holds.remove((total, since))

    def _tell(self) -> None:
        """Send `want`, if it has changed."""
        if not self._is_scheduled:
            return
        cached, held_up = self.count_cached(), max((total for total, _ in self._waiting_holds), default=0)
        wanted = max(self._asked_bytes + self._holds_bytes, int(self._charge_bytes), held_up)
        least = max(self._least_bytes + self._holds_bytes, held_up - cached)
        question = (wanted, least, cached, self._asked_waiting + len(self._waiting_holds))
        if question != self._told:
            self._serial, self._told = self._serial + 1, question
            fields = zip(("bytes", "least_bytes", "cached_bytes", "waiting"), question, strict=True)
            self._send("want", serial=self._serial, **dict(fields))

    def _reply(self, total_bytes: int) -> Verdict:
        if total_bytes <= self._charge_bytes:
            return Verdict.GRANTED
        return Verdict.COMING if self.is_coming else Verdict.REFUSED
