"""Whether a new request may wait for its model."""

from router.scheduler import refusals
from router.scheduler.commands import Refusal, Reject
from router.scheduler.events import Arrived
from router.scheduler.queue import Ticket
from router.scheduler.records import Intent, Row
from router.scheduler.states import PRIORITIES, Priority, State
from router.scheduler.table import Table


def admit(table: Table, arrival: Arrived) -> Ticket | None:
    row = table.rows.get(arrival.model)
    priority = PRIORITIES[arrival.priority or (row.profile.priority if row else "normal")]
    if refusal := _refusal(table, arrival, row, priority):
        table.commands.append(Reject(arrival.ticket, refusal))
        return None
    assert row
    arrived_at = table.now - arrival.waited_seconds
    ticket = Ticket(
        arrival.ticket, row.name, arrival.label, priority, arrival.key, arrived_at, arrival.keep_alive_seconds
    )
    table.tickets[ticket.id] = ticket, row
    table.demand.count(row.use)
    note_asked_for(table, row)
    worker = row.worker if row.state is State.READY else None
    # With nobody waiting and more than one place free, the queue has nothing to decide.
    if worker and (arrival.uncapped or (not row.queue and len(worker.leases) + 1 < row.profile.max_concurrency)):
        table.grant(ticket, worker)
    else:
        row.queue.add(ticket)
        table.touch_requests(row)
    return ticket


def note_asked_for(table: Table, row: Row) -> None:
    """A request or a wish undoes an operator's unload, and proves a guess right."""
    if row.intent is Intent.ONLY_IF_ASKED:
        row.intent = Intent.NONE
    if row.profile.pinned and row.name not in table.pins and not refusals.can_never_fit(table, row):
        table.pins[row.name] = row
    table.settle_guess(row, used=True)


def _refusal(table: Table, arrival: Arrived, row: Row | None, priority: Priority) -> Refusal | None:
    if table.shutdown_at is not None:
        return refusals.SHUTTING_DOWN
    if row is None or row.removed:
        return refusals.removed(arrival.model)
    if row.backoff.refuses and row.backoff.until > table.now:
        return refusals.backing_off(row, table.now)
    was_admitted_before = arrival.waited_seconds > 0
    if len(row.queue) < row.profile.max_queue or was_admitted_before or (arrival.uncapped and row.state is State.READY):
        return None
    # Lower work doesn't count, or a batch that fills the queue would shut out the person who is waiting.
    ahead = sum(row.queue.count(each) for each in Priority if each <= priority)
    # Even with no queue allowed, those that can run at once, or right after the load, are let in.
    running = len(row.worker.leases) if row.worker and row.state is State.READY else 0
    can_run = not ahead and running < row.profile.max_concurrency
    return None if ahead < row.profile.max_queue or can_run else refusals.queue_full(row)
