"""One pass's account of the room, and the ways in which a waiter gets more of it.

Two amounts are kept. `now` is what no process holds, and a load or a grant comes only from that. `soon` adds what
stopping workers and chosen victims will give back and takes off what was promised to those ahead, so that nobody
evicts for room that is already on its way, and nobody takes the room of one who has waited longer.
"""

from dataclasses import dataclass

from router.scheduler import checks, patience, victims
from router.scheduler.commands import Cause
from router.scheduler.policies.base import Need
from router.scheduler.pressure import Pressure
from router.scheduler.records import Purpose, Row, SpareRecord, Waiter
from router.scheduler.states import Reason, State
from router.scheduler.table import Table

SLOW_DRAIN_SECONDS = 5.0


@dataclass
class Room:
    slots: float
    size_bytes: float


class Plan:
    def __init__(self, table: Table, pressure: Pressure) -> None:
        self._table, self._pressure = table, pressure
        self.resting = table.resting()
        self.sizes = {  # what each worker that isn't stopping will soon be charged
            row: worker.lasting_bytes if row in self.resting else worker.firm_bytes
            for row, worker in table.workers()
            if row.state is not State.STOPPING
        }
        limits = table.limits
        self.now = Room(limits.max_resident - len(table.resident), limits.budget_bytes - table.charged_bytes)
        # Spares and caches are left out of this one, since they never cause an eviction.
        self.soon = Room(limits.max_resident - len(self.sizes), limits.budget_bytes - sum(self.sizes.values()))
        self.unclaimed = victims.evictable(table)  # those that no waiter has chosen yet
        self.claimed: set[Row] = set()
        self.making_way: set[Row] = set()  # held up, like the older worker that needs their room
        self._system_is_short = False
        self.system_shed_bytes = 0.0  # what caches are to free, as the system lacks it

    def candidates(self, waiter: Waiter) -> list[Row]:
        return [row for row in self.unclaimed if victims.may_evict(self._table, waiter, row)]

    def make_room(self, waiter: Waiter, need: Need) -> bool:
        """Returns whether the room is now on its way."""
        table, candidates = self._table, self.candidates(waiter)
        chosen = victims.choose(table, candidates, self.sizes, need)
        if chosen is None:
            self._take_back_growth_of_pins(waiter, need, candidates)
            return False
        waiter.blockers = tuple(chosen)
        if not self._is_time_to_drain(waiter, chosen):
            # Workers that are busy with lower work need not be waited for, so see whether those would do.
            lower = [row for row in candidates if victims.outranks(waiter, row) or victims.is_idle(row)]
            chosen = victims.choose(table, lower, self.sizes, need) if lower else None
            if chosen is None or not self._is_time_to_drain(waiter, chosen):
                if waiter.row.checked_at < waiter.since:
                    checks.ensure(table, waiter)  # now, so that a victim can be taken the moment that it is idle
                return False
        cause = cause_for(waiter, Reason.CAPACITY if need.slots > 0 else Reason.BUDGET)
        chosen = self._avoid_slow(waiter, chosen, need, cause)
        return chosen is not None and self.evict(waiter, chosen, cause)

    def evict(self, waiter: Waiter | None, chosen: list[Row], cause: Cause) -> bool:
        """Drain or stop the victims, and return whether their room can be counted on.

        Idle victims stay until the busy ones have drained, in case the waiter leaves first.
        """
        table = self._table
        if chosen and all(map(victims.is_idle, chosen)):
            if checks.ensure(table, waiter):
                for victim in chosen:
                    table.stop(victim, cause)
        else:
            for victim in chosen:
                self._drain(waiter, victim, cause)
        if waiter and checks.is_overdue(table, waiter):
            return False
        for victim in chosen:
            self.unclaimed.remove(victim)
            self.claimed.add(victim)
            self.soon.slots += 1
            self.soon.size_bytes += self.sizes[victim]
        return True

    def system_has_room(self, waiter: Waiter, added_bytes: float, spare: SpareRecord | None = None) -> bool:
        """Other programs may hold memory that the budget counts as free. True also when nothing more can go."""
        table = self._table
        if self._system_is_short:
            return False
        missing = added_bytes - self._pressure.room_bytes()
        if missing <= 0:
            return True
        missing -= sum(worker.firm_bytes - worker.lasting_bytes for worker in self.resting.values())
        cached = sum(worker.cached_bytes for row, worker in table.workers() if row in self.sizes)
        self.system_shed_bytes = max(0, min(missing, cached))
        missing -= self.system_shed_bytes
        for other in table.live_spares():
            if other is not spare and missing > 0:
                table.stop_spare(other, Reason.PRESSURE)
        missing -= sum(process.measured_bytes for process in table.stopping())
        chosen = victims.choose_idle(table, self.candidates(waiter), self.sizes, missing) if missing > 0 else []
        is_evicting = self.evict(waiter, chosen, cause_for(waiter, Reason.PRESSURE)) and bool(chosen)
        self._system_is_short = is_evicting or bool(table.stopping() or self.resting or self.system_shed_bytes)
        return not (self._system_is_short or chosen)

    def _is_time_to_drain(self, waiter: Waiter, chosen: list[Row]) -> bool:
        busy = [victim for victim in chosen if not victims.is_idle(victim)]
        return not busy or self._table.is_plan_due(patience.claims_at(self._table, waiter, busy))

    def _drain(self, waiter: Waiter | None, victim: Row, cause: Cause) -> None:
        if victim.state is not State.READY or (waiter and patience.serves_backlog(self._table, waiter, victim)):
            return
        if checks.ensure(self._table, waiter):
            self._table.drain(victim, cause)

    def _avoid_slow(self, waiter: Waiter, chosen: list[Row], need: Need, cause: Cause) -> list[Row] | None:
        """Slow victims drain on, while others are drained beside them or, if those can't suffice, left in peace.

        Only work from before the first drain counts as slow. Otherwise each of two victims could be the slow one
        while the other serves, and the waiter would never have both.
        """
        table = self._table
        if all(map(victims.is_idle, chosen)):
            return chosen
        if waiter.drains_from < waiter.fair_wait_from:
            waiter.drains_from = table.now

        def is_slow(victim: Row) -> bool:
            return patience.is_busy_since(table, waiter, victim, waiter.drains_from)

        slow = list(filter(is_slow, chosen))
        if not slow or not table.is_plan_due(waiter.drains_from + SLOW_DRAIN_SECONDS):
            return chosen
        waiter.blockers = tuple(slow)
        for victim in slow:
            self.claimed.add(victim)
            self._drain(waiter, victim, cause)
        return victims.choose(table, [row for row in self.candidates(waiter) if not is_slow(row)], self.sizes, need)

    def _take_back_growth_of_pins(self, waiter: Waiter, need: Need, candidates: list[Row]) -> None:
        """A pinned worker is never evicted. If its growth is in the way, it drains, rests, and then serves again."""
        table = self._table
        grown = {
            row: self.sizes[row] - row.worker.lasting_bytes
            for row in table.pins.values()
            if row.worker and self.sizes.get(row, 0) > row.worker.lasting_bytes and row not in self.unclaimed
        }
        pins = [row for row in grown if victims.may_evict(table, waiter, row)]
        freed_bytes = sum(grown[row] for row in pins) + sum(self.sizes[row] for row in candidates)
        if pins and len(candidates) >= need.slots and freed_bytes >= need.size_bytes:
            waiter.blockers = tuple(pins)
            if self._is_time_to_drain(waiter, pins):
                for pin in pins:
                    self.claimed.add(pin)
                    self._drain(waiter, pin, Cause(Reason.BUDGET, f"to give back its growth for {waiter.row.name}"))


def cause_for(waiter: Waiter, reason: Reason) -> Cause:
    name = waiter.row.name
    details = {Purpose.GROWTH: f"for {name} to grow", Purpose.PREFETCH: f"to prefetch {name}"}
    return Cause(reason, details.get(waiter.purpose, f"for {name}"))
