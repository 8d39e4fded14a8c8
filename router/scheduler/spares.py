"""Workers that wait with their imports done. They take only room that nobody else wants."""

import math

from router.scheduler.commands import StartSpare, Warm
from router.scheduler.pressure import Pressure
from router.scheduler.states import Reason, State
from router.scheduler.table import Row, Table, Worker, backoff_seconds

FIRST_GUESS_BYTES = 150 * 10**6
HEAD_START_SECONDS = 10.0
CLOSE_SWAPS_SECONDS = 5.0


class Spares:
    def __init__(self, table: Table, pressure: Pressure) -> None:
        self._table, self._pressure = table, pressure
        self._size_bytes = FIRST_GUESS_BYTES
        self._taken_at = -math.inf
        self._failures = 0
        self._retry_at = 0.0
        self.held_back = False  # a request's end may let a spare start
        self._warmed: tuple[int, str] | None = None

    def pick(self, promised: list[Worker]) -> Worker | None:
        return next((spare for spare in self._table.live_spares() if spare not in promised), None)

    def warm(self, spare: Worker, row: Row) -> None:
        if self._warmed != (spare.id, row.name) and spare is self.pick([]):
            self._warmed = (spare.id, row.name)
            self._table.commands.append(Warm(spare.id, row.name))

    def taken(self, spare: Worker) -> None:
        """A new spare's imports would compete with this one's load and first answer, so those get a head start.

        Not when swaps follow each other closely: then the next one would pay more for the wait than this one gains.
        """
        spare.head_start = spare.warmed and self._table.now - self._taken_at >= CLOSE_SWAPS_SECONDS
        self._taken_at = self._table.now
        if spare.warmed:
            self._failures = 0  # not at the imports' end, or spares that die just after would never back off

    def died(self, spare: Worker) -> None:
        if spare.cause is None:
            self._failures += 1
            self._retry_at = self._table.now + backoff_seconds(self._failures)
            self._table.stop_spare(spare, Reason.FAILURE)

    def balance(self, now_bytes: float, soon_bytes: float, promised: list[Worker]) -> None:
        """Drop the spares whose room is wanted, or start one. A promised spare's charge is its model's already."""
        table = self._table
        wanted = table.limits.spares if table.shutdown_at is None else 0
        for index, spare in enumerate(table.live_spares()):
            # Remembering the real size keeps a spare that outgrew its room from being started over and over.
            self._size_bytes = max(self._size_bytes, spare.measured_bytes)
            if index >= wanted:
                table.stop_spare(spare, Reason.RELOAD)
            elif spare not in promised or now_bytes < 0:
                if spare.charged_bytes > soon_bytes:
                    table.stop_spare(spare, Reason.BUDGET)
                soon_bytes -= spare.charged_bytes
        room_bytes = min(now_bytes, soon_bytes, self._pressure.spare_room_bytes())
        lacking = len(table.spares) < wanted and self._size_bytes <= room_bytes and table.is_plan_due(self._retry_at)
        self.held_back = lacking and not table.line and self._would_slow_a_first_answer()
        if lacking and not self.held_back:
            spare = table.new_worker(self._size_bytes)
            table.spares[spare.id] = spare
            table.commands.append(StartSpare(spare.id))
            table.replan = True

    def _would_slow_a_first_answer(self) -> bool:
        for row in self._table.resident.values():
            if (worker := row.worker) and worker.head_start:
                is_first = row.state is State.LOADING or next(iter(worker.leases), math.inf) <= worker.owed_through
                if is_first and not self._table.is_plan_due(worker.started_at + HEAD_START_SECONDS):
                    return True
        return False
