"""A worker that asks for a larger charge gets free room, then that of idle workers, and last that of busy ones."""

import math

from router.scheduler import refusals, victims
from router.scheduler.commands import Allow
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
        # The first in the line may not evict it, so it borrows that one's priority rather than keep it waiting.
        for first in table.line.front(1):
            if waiter.is_held_up and waiter.order < first.order:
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
    if row not in plan.claimed:
        _promise(table, plan, waiter, target_bytes)
    # A victim is promised nothing, but may use what is free meanwhile, as all of its charge is about to come back.
    reach_bytes = target_bytes if row in plan.claimed else plan.sizes[row]
    added_bytes = int(min(reach_bytes - worker.charged_bytes, plan.now.size_bytes))
    if added_bytes > 0 and plan.system_has_room(waiter, added_bytes):
        plan.now.size_bytes -= added_bytes
        worker.allowed_bytes = worker.charged_bytes + added_bytes
        waiter.since = waiter.fair_wait_from = worker.growth.waiting_since = table.now
        table.replan = True
    else:
        worker.allowed_bytes = min(target_bytes, worker.charged_bytes)  # what it has been measured at is its own


def _promise(table: Table, plan: Plan, waiter: Waiter, target_bytes: int) -> None:
    row = waiter.row
    short_bytes = max(0, target_bytes - plan.sizes[row])
    if short_bytes > max(0, plan.soon.size_bytes):
        need = Need(0, short_bytes - plan.soon.size_bytes)
        if not (waiter.is_held_up and plan.make_room(waiter, need)):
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
            make_way=row.state is State.DRAINING and growth is not None and growth.waiting > 0,
        )
        if allow != worker.told:
            worker.told = allow
            table.commands.append(allow)


def _most_bytes(table: Table, row: Row) -> float:
    return min(row.profile.limit_bytes, refusals.room_beside_pins(table, row))


def _target_bytes(table: Table, row: Row, worker: WorkerRecord) -> int:
    assert worker.growth
    return int(max(worker.allowed_bytes, min(worker.growth.wanted_bytes, _most_bytes(table, row))))
