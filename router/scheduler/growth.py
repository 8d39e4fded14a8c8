"""A worker that asks for a larger charge gets free room, then that of idle workers, and last that of busy ones."""

import math

from router.scheduler import refusals, victims
from router.scheduler.commands import Allow, Shed
from router.scheduler.line import place_in_line
from router.scheduler.policies.base import Need
from router.scheduler.records import Growth, Purpose, Row, Waiter, WorkerRecord
from router.scheduler.room import Plan, cause_for
from router.scheduler.states import Priority, Reason, State
from router.scheduler.table import Table

# A worker that asks before it grows works from estimates. They may be off by this share of the budget.
OVERSHOOT_SHARE = 0.1
# A worker's other requests may be stuck behind the one that waits for memory, without its having counted them. So it
# is also taken to be held up when none has ended for this long.
STANDSTILL_SECONDS = 30.0
HAND_BACK_SECONDS = 1.0
SHED_SECONDS = 5.0


def waiters(table: Table) -> list[Waiter]:
    """The workers whose charge is short of what they want."""
    found = []
    for row, worker in table.workers():
        if (growth := worker.growth) is None or row.state is State.STOPPING:
            continue
        if _target_bytes(table, row, worker) <= worker.allowed_bytes:
            growth.waiter = None
            continue
        waiter = growth.waiter = growth.waiter or Waiter(row, Purpose.GROWTH, Priority.LOW, math.inf, math.inf)
        waiter.priority = next((each for each in Priority if worker.running[each]), Priority.NORMAL)
        waiter.is_held_up = _is_held_up(table, worker, growth)
        waiter.since = waiter.fair_wait_from = min(waiter.since, table.now) if waiter.is_held_up else math.inf
        asked_at = min((ticket.arrived_at for ticket in worker.leases.values()), default=table.now)
        waiter.order = place_in_line(waiter, asked_at, worker.id)
        # It goes before the first in the line, so it borrows that one's priority rather than keep it waiting.
        for first in table.line.front(1):
            if waiter.is_held_up:
                waiter.priority = min(waiter.priority, first.priority)
        found.append(waiter)
    return found


def _is_held_up(table: Table, worker: WorkerRecord, growth: Growth) -> bool:
    if not (growth.waiting and worker.leases):
        return False
    # Requests that it was given since it last asked will soon wait too.
    if growth.waiting >= min(len(worker.leases), growth.leases):
        return True
    return table.is_plan_due(max(growth.waiting_since, *worker.last_ended_at) + STANDSTILL_SECONDS)


def place(table: Table, plan: Plan, waiter: Waiter) -> None:
    row, worker = waiter.row, waiter.row.worker
    if worker is None or worker.growth is None or row.state is State.STOPPING:
        return
    target_bytes = _target_bytes(table, row, worker)
    if row in plan.making_way:
        return
    if row not in plan.claimed:
        _promise(table, plan, waiter, target_bytes)
    # A victim is promised nothing, but may use what is free meanwhile, as all of its charge is about to come back.
    reach_bytes = target_bytes if row in plan.claimed else min(target_bytes, plan.sizes[row])
    added_bytes = int(min(reach_bytes - worker.charged_bytes, plan.now.size_bytes))
    if added_bytes > 0 and plan.system_has_room(waiter, added_bytes):
        plan.now.size_bytes -= added_bytes
        worker.allowed_bytes = worker.charged_bytes + added_bytes
        if row not in plan.claimed and not plan.making_way:
            waiter.since = waiter.fair_wait_from = worker.growth.waiting_since = table.now
        table.replan = True
    else:
        worker.allowed_bytes = min(target_bytes, worker.charged_bytes)  # what it has been measured at is its own


def _promise(table: Table, plan: Plan, waiter: Waiter, target_bytes: int) -> None:
    row = waiter.row
    short_bytes = max(0, target_bytes - plan.sizes[row])
    if short_bytes > max(0, plan.soon.size_bytes):
        need = Need(0, short_bytes - plan.soon.size_bytes)
        if waiter.is_held_up and plan.make_room(waiter, need):
            plan.making_way.update(other for other in waiter.blockers if other.worker and other.worker.held_up_waiter)
        else:
            plan.making_way.update(
                o for o in waiter.blockers if o in plan.claimed and o.worker and o.worker.held_up_waiter
            )
            # Part of what it wants is of use too, since it can work in smaller steps.
            unwanted = [other for other in plan.candidates(waiter) if not other.queue]
            chosen = victims.choose_idle(table, unwanted, plan.sizes, need.size_bytes)
            plan.evict(waiter, chosen, cause_for(waiter, Reason.BUDGET))
    promised_bytes = int(max(0, min(short_bytes, plan.soon.size_bytes)))
    plan.soon.size_bytes -= promised_bytes
    plan.sizes[row] += promised_bytes


def tell_workers(table: Table, plan: Plan) -> None:
    for row, worker in table.workers():
        growth = worker.growth
        if row.state is State.STOPPING or (row.state is State.LOADING and growth is None):
            continue
        most_bytes = _most_bytes(table, row)
        allow = Allow(
            worker.id,
            worker.allowed_bytes,
            max(int(most_bytes), worker.allowed_bytes) if math.isfinite(most_bytes) else None,
            coming=plan.sizes[row] > worker.charged_bytes,
            make_way=_is_to_make_way(table, plan, row, worker),
        )
        if allow != worker.told:
            worker.told = allow
            table.commands.append(allow)


def _is_to_make_way(table: Table, plan: Plan, row: Row, worker: WorkerRecord) -> bool:
    """For anything but another worker's growth it is asked only briefly, since its begun answers have to finish."""
    growth = worker.growth
    if not (growth and growth.waiting and worker.departure):
        return False
    if row in plan.making_way:
        return True
    if growth.least_bytes <= worker.allowed_bytes and growth.waiting >= len(worker.leases):
        return False
    return not table.is_plan_due(max(worker.departure.since, growth.waiting_since) + HAND_BACK_SECONDS)


def forget_unshed_caches(table: Table) -> None:
    for _, worker in table.workers():
        if worker.cached_bytes and table.is_plan_due(worker.shed_at + SHED_SECONDS):
            worker.cached_bytes = 0


def balance_caches(table: Table, plan: Plan, left_bytes: float, system_bytes: float) -> None:
    """Caches share `left_bytes`, which nobody else wants. `system_bytes` is what is free below the threshold."""
    staying = [
        (row, worker)
        for row, worker in table.workers()
        if row in plan.sizes and (row not in plan.claimed or row.name in table.pins)
    ]
    left_bytes -= sum(worker.cached_bytes for _, worker in staying)
    excess = max(-left_bytes, -system_bytes, plan.system_shed_bytes)
    for row, worker in sorted(staying, key=lambda each: each[1].last_used_at):
        size = int(min(worker.cached_bytes, max(excess, worker.charged_bytes - _most_bytes(table, row))))
        if size > 0:
            excess -= size
            if math.isinf(worker.shed_at):
                worker.shed_at = table.now
                table.is_plan_due(table.now + SHED_SECONDS)
                table.commands.append(Shed(worker.id, size))
    for row, worker in staying:
        if worker.growth and worker.leases and math.isinf(worker.shed_at) and row not in plan.making_way:
            wanted = min(worker.growth.wanted_bytes, _most_bytes(table, row)) - worker.charged_bytes
            added = int(max(0, min(wanted, left_bytes, plan.now.size_bytes, system_bytes)))
            if added:
                worker.allowed_bytes = worker.charged_bytes + added
                left_bytes, system_bytes = left_bytes - added, system_bytes - added
                plan.now.size_bytes -= added


def _most_bytes(table: Table, row: Row) -> float:
    return min(row.profile.limit_bytes, refusals.room_beside_pins(table, row))


def _target_bytes(table: Table, row: Row, worker: WorkerRecord) -> int:
    assert worker.growth
    return int(max(worker.allowed_bytes, min(worker.growth.least_bytes, _most_bytes(table, row))))
