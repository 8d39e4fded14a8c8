"""The models that wait for room to load, in the order in which they get it."""

import math
from bisect import bisect_left, insort

from router.scheduler.records import Purpose, Waiter
from router.scheduler.states import Priority


def place_in_line(waiter: Waiter, asked_at: float, serial: int) -> tuple[float, int]:
    """A waiter's place is the time at which its standing is high, so ageing never has to reorder the line."""
    if waiter.purpose is Purpose.PRELOAD:
        return math.inf, serial
    return asked_at + waiter.priority * waiter.row.ageing_step_seconds, serial


class Line:
    def __init__(self) -> None:
        self._waiters: list[Waiter] = []
        self._joined = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def front(self, count: int) -> list[Waiter]:
        return self._waiters[:count]

    def join(self, waiter: Waiter) -> None:
        self._joined += 1
        self._insert(waiter, self._joined)

    def leave(self, waiter: Waiter) -> None:
        del self._waiters[bisect_left(self._waiters, waiter.order, key=lambda each: each.order)]
        waiter.row.waiter = None

    def change_priority(self, waiter: Waiter, priority: Priority) -> None:
        self.leave(waiter)
        waiter.priority = priority
        self._insert(waiter, waiter.order[1])

    def _insert(self, waiter: Waiter, serial: int) -> None:
        waiter.order = place_in_line(waiter, waiter.since, serial)
        insort(self._waiters, waiter, key=lambda each: each.order)
        waiter.row.waiter = waiter
