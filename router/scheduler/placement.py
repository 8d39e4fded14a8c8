"""Finding room: one walk down the line of waiters, planned from scratch each time."""

from router.scheduler import checks, growth, refusals, victims
from router.scheduler.commands import Cause
from router.scheduler.policies.base import Need
from router.scheduler.prefetch import Prefetch
from router.scheduler.pressure import Pressure
from router.scheduler.records import Intent, Purpose, Row, SpareRecord, Waiter
from router.scheduler.room import Plan, cause_for
from router.scheduler.spares import Spares
from router.scheduler.states import Reason, State
from router.scheduler.table import Table

# How far down the line a pass looks, which keeps its cost flat however long the line is.
LOOKAHEAD = 32
# A load of unknown size waits for another such load, but no longer than this.
UNKNOWN_SIZE_WAIT_SECONDS = 10.0


class Placement:
    def __init__(
        self, table: Table, pressure: Pressure, spares: Spares, prefetch: Prefetch, called_off: set[Row]
    ) -> None:
        self._table, self._pressure, self._spares, self._prefetch = table, pressure, spares, prefetch
        self._called_off = called_off  # in this pass; once for each worker, so that the pass is sure to end
        growth.forget_unshed_caches(table)
        self.plan = Plan(table, pressure)
        self._promised_spares: list[SpareRecord] = []

    def run(self) -> bool:
        """Returns whether any request's arrival or end may change the plan."""
        table, plan = self._table, self.plan
        growers = growth.waiters(table)
        overgrown = plan.soon.size_bytes < 0
        if overgrown:
            self._shed_excess()
        front = table.line.front(LOOKAHEAD)
        for waiter in sorted(growers + front, key=_walking_order) if growers else front:
            if waiter.purpose is Purpose.GROWTH:
                growth.place(table, plan, waiter)
            elif not self._is_shut_out(waiter):
                self._place_load(waiter)
        guess = None if growers or self._pressure.active else self._prefetch.waiter()
        if guess:
            self._place_guess(guess)
        is_contended = overgrown or plan.now.size_bytes < 0 or bool(table.line or growers)
        # One that is about to rest is kept from new work meanwhile, as somebody is counting on that room.
        self._call_off_drains(plan.claimed.union(plan.resting) if is_contended else plan.claimed)
        spare_waits = self._spares.balance(plan, self._promised_spares, self._prefetch.likeliest())
        left_bytes = plan.soon.size_bytes - self._spares.reserved_bytes(plan, self._promised_spares)
        growth.balance_caches(table, plan, left_bytes, self._pressure.unclaimed_bytes())
        return is_contended or spare_waits or (guess is not None and table.limits.prefetch == "swap")

    def _is_shut_out(self, waiter: Waiter) -> bool:
        """Whether every place is held by a worker that it can't evict. In a long line, that goes for nearly all."""
        table, plan = self._table, self.plan
        # A preload is to be dropped then, and a load refused if pins hold every place.
        if plan.soon.slots >= 1 or waiter.purpose is Purpose.PRELOAD or len(table.pins) >= table.limits.max_resident:
            return False
        return not (plan.unclaimed and plan.candidates(waiter))

    def _call_off_drains(self, needed: set[Row]) -> None:
        for row, worker in self._table.workers():
            is_needless = row.state is State.DRAINING and not worker.is_leaving_for_good and row not in needed
            if is_needless and row not in self._called_off:
                self._called_off.add(row)
                self._table.call_off_drain(row, worker)

    def _shed_excess(self) -> None:
        table, plan = self._table, self.plan
        cause = Cause(Reason.BUDGET, "as workers outgrew the budget")
        is_estimated = any(worker.growth for _, worker in table.workers())
        tolerated_bytes = table.limits.budget_bytes * growth.OVERSHOOT_SHARE if is_estimated else 0
        plan.evict(None, victims.choose_idle(table, plan.unclaimed, plan.sizes, -plan.soon.size_bytes), cause)
        if -plan.soon.size_bytes > tolerated_bytes:
            serving = [row for row in plan.unclaimed if row.state is not State.LOADING]
            plan.evict(None, victims.choose(table, serving, plan.sizes, Need(0, -plan.soon.size_bytes)) or [], cause)

    def _place_load(self, waiter: Waiter) -> None:
        table, plan, row = self._table, self.plan, waiter.row
        if refusals.can_never_fit(table, row):
            table.touch(row)  # the pins or the limits have changed since it joined the line
            return
        is_unknown = row.profile.expected_bytes is None
        if checks.is_overdue(table, waiter) or (is_unknown and self._is_other_unknown_loading()):
            return
        size = self._size_bytes(row)
        need = Need(1 - plan.soon.slots, size - plan.soon.size_bytes)
        if waiter.purpose is Purpose.PRELOAD and not (need.is_nothing and self._is_clear_of_pressure(row, size)):
            row.intent = Intent.NONE  # it takes only room that is free, and doesn't wait for any
            table.touch(row)
        elif need.is_nothing or plan.make_room(waiter, need):
            self._start_or_promise(waiter, size, can_start=need.is_nothing)

    def _place_guess(self, waiter: Waiter) -> None:
        table, plan, row = self._table, self.plan, waiter.row
        size = row.profile.expected_bytes or 0
        # A guess doesn't crowd out a spare that it has no use for.
        spares = [] if row.profile.uses_spare else table.live_spares()
        need = Need(1 - plan.soon.slots, size + sum(spare.charged_bytes for spare in spares) - plan.soon.size_bytes)
        chosen = [] if need.is_nothing else self._prefetch.choose_victims(plan, need)
        if chosen is None or size > self._size_bytes(row) or refusals.can_never_fit(table, row):
            return
        freed_bytes = sum(each.worker.measured_bytes for each in chosen if each.worker)
        if not self._is_clear_of_pressure(row, size - freed_bytes):
            return
        if plan.evict(waiter, chosen, cause_for(waiter, Reason.CAPACITY if need.slots > 0 else Reason.BUDGET)):
            self._start_or_promise(waiter, size, can_start=not chosen)
        if row.worker:
            self._prefetch.guess = None

    def _start_or_promise(self, waiter: Waiter, size: int, can_start: bool) -> None:
        """Start the load if its room is free already, and otherwise keep that room and a spare for it."""
        table, plan, row = self._table, self.plan, waiter.row
        plan.soon.slots -= 1
        plan.soon.size_bytes -= size
        spare = self._spares.pick(self._promised_spares) if row.profile.uses_spare else None
        added_bytes = max(size, spare.measured_bytes) - spare.charged_bytes if spare else size
        can_start &= row.worker is None and plan.now.slots >= 1 and plan.now.size_bytes >= added_bytes
        if can_start and waiter.purpose is Purpose.LOAD and row.profile.expected_bytes is not None:
            can_start = plan.system_has_room(waiter, added_bytes, spare)
        if can_start:
            worker = table.start(row, size, spare, prefetch=waiter.purpose is Purpose.PREFETCH)
            if row.profile.uses_spare:
                self._spares.note_start(worker, spare)
            plan.now.slots -= 1
            plan.now.size_bytes -= added_bytes
        elif spare:
            self._promised_spares.append(spare)
            self._spares.warm(spare, row)

    def _size_bytes(self, row: Row) -> int:
        """An expected size that is more than the model could ever get is cut down, and the model is tried."""
        profile = row.profile
        return int(min(profile.expected_bytes or 0, refusals.room_beside_pins(self._table, row), profile.limit_bytes))

    def _is_clear_of_pressure(self, row: Row, size_bytes: int) -> bool:
        spare = self._spares.pick(self._promised_spares) if row.profile.uses_spare else None
        return size_bytes - (spare.measured_bytes if spare else 0) <= self._pressure.unclaimed_bytes()

    def _is_other_unknown_loading(self) -> bool:
        loading = (worker for row, worker in self._table.workers() if row.state is State.LOADING)
        starts = [worker.started_at for worker in loading if worker.allowed_bytes == 0]
        return bool(starts) and not self._table.is_plan_due(max(starts) + UNKNOWN_SIZE_WAIT_SECONDS)


def _walking_order(waiter: Waiter) -> tuple[int, tuple[float, int]]:
    """A worker that is held up or leaving grows first. One that is getting by grows after loads."""
    worker = waiter.row.worker
    if waiter.purpose is Purpose.GROWTH and worker:
        group = 0 if waiter.is_held_up or worker.is_leaving_for_good else 2
    else:
        group = 1 if waiter.purpose is Purpose.LOAD else 3
    return group, waiter.order
