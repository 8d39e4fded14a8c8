"""How long a waiter lets busy workers go on before it drains them."""

from router.scheduler import victims
from router.scheduler.records import Purpose, Row, Waiter
from router.scheduler.states import State
from router.scheduler.table import Table

SHORTEST_FAIR_WAIT_SECONDS = 2.0
# A worker is briefly held up whenever one batch has ended and the next is yet to begin.
SHORTEST_GROWTH_WAIT_SECONDS = 1.0
# Against another backlog, a worker serves for this many times its load. Four would make loading a fifth of the time,
# and the fifth pays for the exit before it.
LOADS_PER_BACKLOG = 5


def claims_at(table: Table, waiter: Waiter, busy: list[Row]) -> float:
    """From then on, the room of these victims is kept for the waiter."""
    seconds = 0.0 if all(victims.outranks(waiter, victim) for victim in busy) else _fair_wait(table, waiter, busy)
    if waiter.purpose is Purpose.GROWTH:
        seconds = max(seconds, SHORTEST_GROWTH_WAIT_SECONDS)
    return waiter.fair_wait_from + seconds


def serves_backlog(table: Table, waiter: Waiter, victim: Row) -> bool:
    """Whether a victim that was loaded a moment ago may go on with its queue, to make that load worth its while."""
    worker = victim.worker
    if worker is None or victim.state is not State.READY or not victim.queue or victims.outranks(waiter, victim):
        return False
    if waiter.purpose is Purpose.GROWTH and worker.held_up_waiter:
        return False  # it serves nobody, and can't until one of the two gives way
    seconds, profile = _fair_wait(table, waiter, [victim]), waiter.row.profile
    if len(waiter.row.queue) > profile.max_concurrency:
        worthwhile = LOADS_PER_BACKLOG * (worker.ready_at - worker.started_at)
        seconds = max(seconds, min(worthwhile, profile.queue_timeout_seconds / 2))
    return not table.is_plan_due(worker.ready_at + seconds)


def is_busy_since(table: Table, waiter: Waiter, victim: Row, time: float) -> bool:
    """Whether it is still at work that it had then: a request, or its load and those who waited for that."""
    worker = victim.worker
    if worker is None or worker.started_at > time or victims.is_idle(victim):
        return False
    if victim.state is State.LOADING or serves_backlog(table, waiter, victim):
        return True
    return next(iter(worker.leases.values())).granted_at <= max(time, worker.ready_at)


def _fair_wait(table: Table, waiter: Waiter, busy: list[Row]) -> float:
    seconds, profile = table.limits.fair_wait_seconds, waiter.row.profile
    if seconds is None:
        both_loads = profile.load_seconds + max(victim.profile.load_seconds for victim in busy)
        seconds = max(SHORTEST_FAIR_WAIT_SECONDS, both_loads)
    return min(seconds, profile.queue_timeout_seconds / 2)
