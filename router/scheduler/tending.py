"""One model's own affairs: whom it serves next, which of its deadlines have passed, and whether it needs room."""

from router.scheduler import refusals
from router.scheduler.commands import Cause, Fetch
from router.scheduler.records import Intent, Purpose, Row, Waiter, WorkerRecord
from router.scheduler.states import PRIORITIES, Priority, Reason, State
from router.scheduler.table import Table

_NEEDS_A_WORKER = (State.UNLOADED, State.FAILED, State.STOPPING)


def tend(table: Table, row: Row) -> None:
    worker = row.worker
    if worker and row.state is State.READY:
        if row.queue:
            serve(table, row, worker)
        if not worker.leases and table.is_due(row, worker.last_used_at + row.idle_ttl_seconds):
            table.stop(row, Cause(Reason.IDLE))
    elif worker and row.state is State.DRAINING:
        _end_drain(table, row, worker)
    if row.queue and row.state not in (State.DOWNLOADING, State.LOADING):
        _time_out(table, row)
    if row.state in _NEEDS_A_WORKER:
        _stand_in_line(table, row, _purpose_of_load(table, row))
        if row.removed and row.worker is None and row.check_began_at is None and table.rows.get(row.name) is row:
            del table.rows[row.name]


def serve(table: Table, row: Row, worker: WorkerRecord) -> None:
    while row.queue and len(worker.leases) < row.profile.max_concurrency:
        lowest = Priority.NORMAL if _is_place_kept_from_low(table, row, worker) else Priority.LOW
        if (ticket := row.queue.take(table.now, row.ageing_step_seconds, lowest)) is None:
            break
        table.grant(ticket, worker)


def _is_place_kept_from_low(table: Table, row: Row, worker: WorkerRecord) -> bool:
    """Low work leaves the last place free. Once it has aged it may take that too, but it never holds them all."""
    is_last_place = len(worker.leases) + 1 >= row.profile.max_concurrency > 1
    if not is_last_place or (oldest := row.queue.oldest(Priority.LOW)) is None:
        return False
    if worker.running[Priority.LOW] == len(worker.leases):
        return True
    return not table.is_due(row, oldest.arrived_at + row.ageing_step_seconds)


def _end_drain(table: Table, row: Row, worker: WorkerRecord) -> None:
    departure = worker.departure
    assert departure
    if not worker.leases:
        # A drain for room is ended by placement, which knows whether the room is still wanted.
        if departure.final:
            table.stop(row, departure.cause)
    elif table.shutdown_at is not None and table.is_due(row, table.shutdown_at):
        table.stop(row, departure.cause, cut=refusals.SHUTTING_DOWN, at_once=True)
    elif row.name in table.pins and not departure.final:
        return  # a pin drains only to give back its growth, and is never stopped for that
    elif table.is_due(row, max(departure.since, worker.ready_at) + row.profile.drain_timeout_seconds):
        table.stop(row, departure.cause, cut=refusals.drain_timed_out(row))


def _time_out(table: Table, row: Row) -> None:
    timeout = row.profile.queue_timeout_seconds
    while (ticket := row.queue.oldest()) and table.is_due(row, max(ticket.arrived_at, row.timeouts_from) + timeout):
        table.reject(row, ticket, refusals.queue_timed_out(table, row))
        # The drain that this request caused led nowhere, so it is called off and `fair_wait` starts again. That
        # happens once in each timeout at most, or a run of expiring requests would never let a drain finish.
        if row.waiter and row.waiter.fair_wait_from + timeout <= table.now:
            row.waiter.fair_wait_from = table.now
            table.replan = True


def _purpose_of_load(table: Table, row: Row) -> Purpose | None:
    """Why the model needs room now, if it does. One that lacks its files is sent to fetch them first."""
    if row.queue or row.intent is Intent.WISH or row.name in table.pins:
        purpose = Purpose.LOAD
    elif row.intent is Intent.PRELOAD:
        purpose = Purpose.PRELOAD
    else:
        return None
    if refusal := refusals.can_never_fit(table, row):
        table.reject_all(row, refusal)
    elif table.is_due(row, row.backoff.until):
        if row.profile.fetched:
            return purpose
        if row.worker is None:
            table.commands.append(Fetch(row.name))
            table.move(row, State.DOWNLOADING)
    return None


def _stand_in_line(table: Table, row: Row, purpose: Purpose | None) -> None:
    if row.waiter and row.waiter.purpose is not purpose:
        table.line.leave(row.waiter)
        table.replan = True
    if purpose is None:
        return
    priority = row.queue.highest()
    if priority is None:
        priority = PRIORITIES[row.profile.priority]
    if row.waiter is None:
        oldest = row.queue.oldest()
        waits_from = max(oldest.arrived_at, row.timeouts_from) if oldest else table.now
        table.line.join(Waiter(row, purpose, priority, since=table.now, fair_wait_from=waits_from))
        table.replan = True
    elif row.waiter.priority is not priority:
        table.line.change_priority(row.waiter, priority)
        table.replan = True
