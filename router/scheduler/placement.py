"""Finding room: one walk down the line of waiting models, planned from scratch each time.

Two amounts of room are kept. `now` is what no process holds, and a load starts only from that. `soon` adds what
stopping workers and chosen victims will give back and takes off what was promised to those ahead, so that nobody
evicts for room that is already on its way, and nobody takes the room of one who has waited longer.
"""

from dataclasses import dataclass
from itertools import islice

from router.scheduler import refusals, victims
from router.scheduler.commands import Cause
from router.scheduler.policies.base import Need
from router.scheduler.pressure import Pressure
from router.scheduler.spares import Spares
from router.scheduler.states import Reason, State
from router.scheduler.table import Row, Table, Worker

# How far down the line a pass looks, which keeps its cost flat however long the line is.
LOOKAHEAD = 32
SHORTEST_FAIR_WAIT_SECONDS = 2.0
SLOW_DRAIN_SECONDS = 5.0
UNKNOWN_SIZE_TURN_SECONDS = 10.0


@dataclass
class Room:
    slots: float
    size_bytes: float


class Placement:
    def __init__(self, table: Table, pressure: Pressure, spares: Spares) -> None:
        self._table, self._pressure, self._spares = table, pressure, spares
        limits = table.limits
        staying = [row for row in table.resident.values() if row.state is not State.STOPPING]
        self._now = Room(limits.max_resident - len(table.resident), limits.budget_bytes - table.charged_bytes)
        # Spares are left out of this one, since they never cause an eviction.
        self._soon = Room(limits.max_resident - len(staying), limits.budget_bytes - victims.charged_bytes(staying))
        self._unclaimed = victims.evictable(table)
        self._claimed: set[Row] = set()
        self._promised_spares: list[Worker] = []
        self._system_is_short = False

    def run(self) -> bool:
        """Returns whether room is contended, so that any request's arrival or end may change the plan."""
        table = self._table
        overgrown = self._soon.size_bytes < 0
        if overgrown:
            self._shed_growth()
        for row in list(islice(table.line.values(), LOOKAHEAD)):
            if self._soon.slots + len(self._unclaimed) < 1:
                break
            self._place(row)
        for row in table.resident.values():
            if row.state is State.DRAINING and row.worker and not row.worker.doomed and row not in self._claimed:
                row.worker.cause = None
                table.move(row, State.READY)
        self._spares.balance(self._now.size_bytes, self._soon.size_bytes, self._promised_spares)
        return overgrown or bool(table.line)

    def _shed_growth(self) -> None:
        cause = Cause(Reason.BUDGET, "as workers outgrew the budget")
        self._evict(victims.choose_idle(self._table, self._unclaimed, -self._soon.size_bytes), cause)
        if self._soon.size_bytes < 0:
            busy = victims.choose(self._table, self._unclaimed, Need(0, -self._soon.size_bytes), victims.BUSY)
            self._evict(busy or [], cause)

    def _place(self, row: Row) -> None:
        table = self._table
        if refusals.can_never_fit(table, row):
            table.touch(row)  # a pin has grown since it joined the line
            return
        if row.profile.expected_bytes is None and not self._is_turn_of_unknown():
            return
        profile = row.profile
        size = int(min(profile.expected_bytes or 0, refusals.room_beside_pins(table, row), profile.limit_bytes))
        need = Need(1 - self._soon.slots, size - self._soon.size_bytes)
        fits = need.met_by([])
        if not fits and not self._make_room(row, need):
            return
        self._soon.slots -= 1
        self._soon.size_bytes -= size
        spare = self._spares.pick(self._promised_spares) if profile.uses_spare else None
        added_bytes = max(size, spare.measured_bytes) - spare.charged_bytes if spare else size
        has_room = fits and row.worker is None and self._now.slots >= 1 and self._now.size_bytes >= added_bytes
        if has_room and self._system_has_room(row, added_bytes, spare):
            table.start(row, size, spare)
            if spare:
                self._spares.taken(spare)
            self._now.slots -= 1
            self._now.size_bytes -= added_bytes
        elif spare:
            self._promised_spares.append(spare)
            self._spares.warm(spare, row)

    def _make_room(self, row: Row, need: Need) -> bool:
        table = self._table
        if not row.queue and row.name not in table.pins:
            row.preloading = False  # a preload is only a wish
            table.touch(row)
            return False
        chosen = victims.choose(table, self._unclaimed, need)
        if chosen is None:
            return False  # the room is promised to those ahead
        row.blockers = tuple(chosen)
        cause = Cause(Reason.CAPACITY if need.slots > 0 else Reason.BUDGET, f"for {row.name}")
        if busy := [victim for victim in chosen if victims.tier(victim) != victims.IDLE]:
            if not table.is_plan_due(row.in_line_since + self._fair_wait_seconds(row, busy)):
                return False
            if (chosen := self._avoid_slow(row, chosen, need, cause)) is None:
                return False
        self._evict(chosen, cause)
        return True

    def _avoid_slow(self, row: Row, chosen: list[Row], need: Need, cause: Cause) -> list[Row] | None:
        """Slow victims drain on, while others are drained beside them or, if those can't suffice, left in peace.

        Only work from before the first drain counts as slow. Otherwise two victims could take turns at being the
        slow one, and the waiter would never have both.
        """
        table = self._table
        if row.drains_from < row.in_line_since:
            row.drains_from = table.now
        slow = [victim for victim in chosen if victims.is_busy_since(victim, row.drains_from)]
        if not slow or not table.is_plan_due(row.drains_from + SLOW_DRAIN_SECONDS):
            return chosen
        row.blockers = tuple(slow)
        for victim in slow:
            self._claimed.add(victim)
            table.drain(victim, cause)
        quick = [other for other in self._unclaimed if not victims.is_busy_since(other, row.drains_from)]
        return victims.choose(table, quick, need)

    def _evict(self, chosen: list[Row], cause: Cause) -> None:
        """Idle victims stay until the busy ones have drained, in case the waiter leaves first."""
        all_idle = all(victims.tier(victim) == victims.IDLE for victim in chosen)
        for victim in chosen:
            self._unclaimed.remove(victim)
            self._claimed.add(victim)
            if all_idle:
                self._table.stop(victim, cause)
            else:
                self._table.drain(victim, cause)
        self._soon.slots += len(chosen)
        self._soon.size_bytes += victims.charged_bytes(chosen)

    def _fair_wait_seconds(self, row: Row, busy: list[Row]) -> float:
        wait = self._table.limits.fair_wait_seconds
        if wait is None:
            both_loads = row.profile.load_seconds + max(victim.profile.load_seconds for victim in busy)
            wait = max(SHORTEST_FAIR_WAIT_SECONDS, both_loads)
        return min(wait, row.profile.queue_timeout_seconds / 2)

    def _is_turn_of_unknown(self) -> bool:
        loading = (row.worker for row in self._table.resident.values() if row.state is State.LOADING)
        starts = [worker.started_at for worker in loading if worker and worker.unknown_size]
        return not starts or self._table.is_plan_due(max(starts) + UNKNOWN_SIZE_TURN_SECONDS)

    def _system_has_room(self, row: Row, added_bytes: int, spare: Worker | None) -> bool:
        """Other programs may hold memory that the budget counts as free. True also when nothing more can go."""
        table = self._table
        if self._system_is_short:
            return False
        missing = added_bytes - self._pressure.room_bytes()
        if missing <= 0 or row.profile.expected_bytes is None:
            return True
        for other in table.live_spares():
            if other is not spare:
                table.stop_spare(other, Reason.PRESSURE)
        missing -= sum(worker.measured_bytes for worker in self._stopping())
        if missing > 0:
            cause = Cause(Reason.PRESSURE, f"for {row.name}")
            self._evict(victims.choose_idle(table, self._unclaimed, missing), cause)
        self._system_is_short = bool(self._stopping())
        return not self._system_is_short

    def _stopping(self) -> list[Worker]:
        rows = self._table.resident.values()
        workers = [row.worker for row in rows if row.worker and row.state is State.STOPPING]
        return workers + [spare for spare in self._table.spares.values() if spare.cause]
