"""Workers that wait with their imports done. They take only room that nobody else wants."""

import math

from router.scheduler.commands import StartSpare, Warm
from router.scheduler.pressure import Pressure
from router.scheduler.records import Backoff, Condition, Row, SpareRecord, WorkerRecord
from router.scheduler.room import Plan
from router.scheduler.states import Reason
from router.scheduler.table import Table

FIRST_GUESS_BYTES = 150 * 10**6
FIRST_GUESS_FOR_ONE_BYTES = 130 * 10**6
HEAD_START_SECONDS = 10.0
CLOSE_SWAPS_SECONDS = 5.0


class Spares:
    def __init__(self, table: Table, pressure: Pressure) -> None:
        self._table, self._pressure = table, pressure
        self._sizes: dict[str | None, int] = {}  # the largest measured, by the spare's `only_for`
        self._taken_at = -math.inf
        self._backoff = Backoff()
        self._head_start: WorkerRecord | None = None  # the next spare waits for this one's first answer
        self._cold_start: WorkerRecord | None = None  # or for this one, which had no spare, to be ready

    def review(self) -> None:
        """Act on what has been recorded about the spares."""
        table = self._table
        for spare in list(table.spares.values()):
            if spare.condition is Condition.GONE:
                del table.spares[spare.id]
            elif table.shutdown_at is not None:
                table.stop_spare(spare, Reason.SHUTDOWN)
            elif spare.condition in (Condition.HUNG, Condition.DEAD) and spare.departure is None:
                self._backoff = self._backoff.after_failure(table.now)
                table.stop_spare(spare, Reason.FAILURE)

    def pick(self, promised: list[SpareRecord]) -> SpareRecord | None:
        return next((spare for spare in self._table.live_spares() if spare not in promised), None)

    def warm(self, spare: SpareRecord, row: Row) -> None:
        if row.name not in spare.warmed_for and spare is self.pick([]):
            spare.warmed_for.add(row.name)
            self._table.commands.append(Warm(spare.id, row.name))

    def note_start(self, worker: WorkerRecord, spare: SpareRecord | None) -> None:
        """A new spare's imports would compete with this worker's load and first answer, so those get a head start.

        Not when swaps follow each other closely: then the next one would pay more for the wait than this one gains.
        Nor for a prefetch, which must not leave a real request without a spare for longer than it has to.
        """
        was_warm, now = spare is not None and spare.condition is Condition.UP, self._table.now
        is_lone_swap = now - self._taken_at >= CLOSE_SWAPS_SECONDS
        self._head_start = worker if was_warm and is_lone_swap and not worker.prefetched else None
        self._cold_start = None if spare else worker
        self._taken_at = now
        if was_warm:
            self._backoff = Backoff()  # not at the imports' end, or spares that die just after would never back off

    def balance(self, plan: Plan, promised: list[SpareRecord], likeliest: Row | None) -> bool:
        """Drop the spares whose room is wanted, or start one. Returns whether one waits for a request's end."""
        table, soon_bytes = self._table, plan.soon.size_bytes
        wanted = table.limits.spares if table.shutdown_at is None else 0
        for index, spare in enumerate(table.live_spares()):
            # Remembering the real size keeps a spare that outgrew its room from being started over and over.
            if spare.only_for is None or spare.warmed_for <= {spare.only_for}:
                self._sizes[spare.only_for] = max(self._size_bytes(spare.only_for), spare.measured_bytes)
            if index >= wanted:
                table.stop_spare(spare, Reason.RELOAD)
            elif spare not in promised or plan.now.size_bytes < 0:  # a promised spare is counted in its model's room
                if spare.charged_bytes > soon_bytes:
                    table.stop_spare(spare, Reason.BUDGET)
                soon_bytes -= spare.charged_bytes
        likeliest = likeliest if likeliest and likeliest.profile.uses_spare else None
        if likeliest and not promised and (first := self.pick([])):
            self.warm(first, likeliest)
        if len(table.spares) >= wanted:
            return False
        room_bytes = min(plan.now.size_bytes, soon_bytes, self._pressure.unclaimed_bytes())
        # A spare for every model may not fit where one for the next model alone does.
        model = likeliest.name if likeliest and self._size_bytes(None) > room_bytes else None
        if self._size_bytes(model) > room_bytes or not table.is_plan_due(self._backoff.until):
            return False
        if not table.line and self._would_slow_a_load():
            return True
        spare = SpareRecord(table.new_worker_id(), self._size_bytes(model), only_for=model)
        table.spares[spare.id] = spare
        table.commands.append(StartSpare(spare.id, model))
        table.replan = True
        return False

    def reserved_bytes(self, plan: Plan, promised: list[SpareRecord]) -> int:
        """The room that caches leave to the spares, those yet to start among them."""
        live = self._table.live_spares()
        held = sum(spare.charged_bytes for spare in live if spare not in promised)
        missing = self._size_bytes(None) if len(live) < self._table.limits.spares else 0
        return held + (missing if held + missing <= plan.soon.size_bytes else 0)

    def _size_bytes(self, model: str | None) -> int:
        return self._sizes.get(model, FIRST_GUESS_FOR_ONE_BYTES if model else FIRST_GUESS_BYTES)

    def _would_slow_a_load(self) -> bool:
        worker = self._head_start or self._cold_start
        if worker is None or worker.is_leaving_for_good:
            return False
        first = next(iter(worker.leases.values()), None) if worker is self._head_start else None
        is_first = math.isinf(worker.ready_at) or (first is not None and first.granted_at <= worker.ready_at)
        return is_first and not self._table.is_plan_due(worker.started_at + HEAD_START_SECONDS)
