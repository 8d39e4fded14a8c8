"""One model's own affairs: whom it serves next, which of its deadlines have passed, and whether it needs room."""

from router.scheduler import refusals
from router.scheduler.commands import Cause, Fetch
from router.scheduler.states import Reason, State
from router.scheduler.table import Row, Table, Worker
from router.units import format_duration


def tend(table: Table, row: Row) -> None:
    if worker := row.worker:
        if row.queue:
            _serve(table, row, worker)
        _watch(table, row, worker)
    if row.queue:
        _time_out(table, row)
    if row.state is not State.READY:
        _seek_room(table, row)


def idle_ttl_seconds(row: Row, worker: Worker) -> float:
    if row.profile.pinned:
        return float("inf")
    return row.profile.idle_ttl_seconds if worker.keep_alive_seconds is None else worker.keep_alive_seconds


def _serve(table: Table, row: Row, worker: Worker) -> None:
    while row.queue and len(worker.leases) < row.profile.max_concurrency:
        ticket = next(iter(row.queue.values()))
        if not (row.state is State.READY or (row.state is State.DRAINING and ticket.id <= worker.owed_through)):
            break
        table.grant(ticket, worker)


def _watch(table: Table, row: Row, worker: Worker) -> None:
    profile = row.profile
    if row.state is State.READY:
        if not worker.leases and table.is_due(row, worker.last_used_at + idle_ttl_seconds(row, worker)):
            table.stop(row, Cause(Reason.IDLE))
    elif row.state is State.LOADING:
        if worker.doomed and worker.cause and not row.queue:
            table.stop(row, worker.cause)
        elif table.is_due(row, worker.started_at + profile.load_timeout_seconds):
            cause = f"it wasn't ready within load_timeout ({format_duration(profile.load_timeout_seconds)})."
            table.fail_start(row, refusals.failed_to_start(row, cause))
    elif row.state is State.DRAINING and worker.cause:
        if not worker.leases:
            # A drain for room is ended by placement, which knows whether the room is still wanted.
            if worker.doomed:
                table.stop(row, worker.cause)
        elif table.shutdown_at is not None and table.is_due(row, table.shutdown_at):
            table.stop(row, worker.cause, cut=refusals.SHUTTING_DOWN)
        elif table.is_due(row, worker.draining_since + profile.drain_timeout_seconds):
            table.stop(row, worker.cause, cut=refusals.drain_timed_out(row))


def _time_out(table: Table, row: Row) -> None:
    if row.state in (State.DOWNLOADING, State.LOADING):
        return
    timeout = row.profile.queue_timeout_seconds
    while row.queue:
        ticket = next(iter(row.queue.values()))
        if not table.is_due(row, max(ticket.since, row.timeouts_from) + timeout):
            break
        table.reject(ticket, refusals.queue_timed_out(table, row))
        # Its victims have been held back in vain, so they get a spell of service. Only once in each timeout,
        # or a run of expiring waiters would keep those behind them from ever getting a drain.
        if row.in_line_since + timeout <= table.now:
            row.in_line_since = table.now
            table.replan = True


def _seek_room(table: Table, row: Row) -> None:
    wanted = bool(row.queue) or row.preloading or row.name in table.pins
    in_line = False
    if wanted and row.state in (State.UNLOADED, State.FAILED, State.STOPPING):
        if refusal := refusals.can_never_fit(table, row):
            row.error = refusal.message
            if row.queue or row.preloading:
                table.reject_all(row, refusal)
        elif table.is_due(row, row.retry_at):
            in_line = row.profile.fetched
            if not in_line and row.worker is None:
                row.refusing = False
                table.commands.append(Fetch(row.name))
                table.move(row, State.DOWNLOADING)
    if in_line and row.name not in table.line:
        oldest = next(iter(row.queue.values()), None)
        row.in_line_since = max(oldest.since, row.timeouts_from) if oldest else table.now
        table.line[row.name] = row
        table.replan = True
    elif not in_line and row.name in table.line:
        del table.line[row.name]
        row.blockers = ()
        table.replan = True
    if row.removed and row.state in (State.UNLOADED, State.FAILED) and table.rows.get(row.name) is row:
        del table.rows[row.name]
