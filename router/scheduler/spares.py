"""Workers that wait with their imports done. They take only room that nobody else wants."""

from router.scheduler.commands import StartSpare, Warm
from router.scheduler.pressure import Pressure
from router.scheduler.states import Reason, State
from router.scheduler.table import Row, Table, Worker, backoff_seconds

FIRST_GUESS_BYTES = 150 * 10**6
# A new spare's imports would slow a load that has just begun, so they wait for its end, or this long.
LOAD_HEAD_START_SECONDS = 2.0


class Spares:
    def __init__(self, table: Table, pressure: Pressure) -> None:
        self._table, self._pressure = table, pressure
        self._size_bytes = FIRST_GUESS_BYTES
        self._failures = 0
        self._retry_at = 0.0
        self._warmed: tuple[int, str] | None = None

    def pick(self, promised: list[Worker]) -> Worker | None:
        return next((spare for spare in self._table.live_spares() if spare not in promised), None)

    def warm(self, spare: Worker, row: Row) -> None:
        if self._warmed != (spare.id, row.name) and spare is self.pick([]):
            self._warmed = (spare.id, row.name)
            self._table.commands.append(Warm(spare.id, row.name))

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
        if len(table.spares) < wanted and self._size_bytes <= room_bytes and table.is_plan_due(self._start_at()):
            spare = table.new_worker(self._size_bytes)
            table.spares[spare.id] = spare
            table.commands.append(StartSpare(spare.id))
            table.replan = True

    def _start_at(self) -> float:
        loading = (row.worker for row in self._table.resident.values() if row.state is State.LOADING)
        return max([self._retry_at, *(worker.started_at + LOAD_HEAD_START_SECONDS for worker in loading if worker)])
