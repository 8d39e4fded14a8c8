"""Brings one model's state into line with what has been recorded about it and its worker."""

import math

from router.scheduler import admission, refusals, tending
from router.scheduler.commands import Cause, Refusal
from router.scheduler.events import Checked, Fetched, Unload
from router.scheduler.growth import OVERSHOOT_SHARE
from router.scheduler.records import Backoff, Condition, Intent, Row, WorkerRecord
from router.scheduler.states import Reason, State
from router.scheduler.table import Table
from router.units import format_duration, format_size

# A worker that lasted this long wasn't part of a crash loop.
STABLE_SECONDS = 60.0


def advance(table: Table, row: Row) -> None:
    if row.news:
        _act_on_news(table, row)
    if table.shutdown_at is not None:
        table.reject_all(row, refusals.SHUTTING_DOWN)
        _retire(table, row, Cause(Reason.SHUTDOWN))
    elif row.removed:
        table.reject_all(row, refusals.removed(row.name))
        _retire(table, row, Cause(Reason.RELOAD, "as it left the registry"))
    elif row.worker and row.worker.revision != row.profile.revision:
        _retire(table, row, Cause(Reason.RELOAD, "as its entry changed"))
    if row.intent is Intent.WISH:
        admission.note_asked_for(table, row)
    if worker := row.worker:
        if row.state is State.LOADING:
            _follow_load(table, row, worker)
        elif row.state is not State.STOPPING:
            _follow_run(table, row, worker)
        elif worker.condition is Condition.GONE:
            _release(table, row, worker)
        if row.state is State.READY and row.intent in (Intent.WISH, Intent.PRELOAD):
            row.intent, worker.last_used_at = Intent.NONE, table.now
    if row.worker is None and row.state is not State.DOWNLOADING:
        _settle(table, row)


def _act_on_news(table: Table, row: Row) -> None:
    news, row.news = row.news, None
    match news:
        case Fetched(error=error, unknown=unknown):
            row.timeouts_from, row.checked_at = table.now, -math.inf if error else table.now
            if error:
                status, code = (404, "model_not_found") if unknown else (502, "load_failed")
                _fail_start(table, row, Refusal(status, code, error))
            _settle(table, row)
        case Checked(error=error):
            row.check_began_at, row.checked_at = None, -math.inf if error else table.now
            table.replan = True
            if error and row.waiter:
                _fail_start(table, row, Refusal(502, "load_failed", error))
            elif error and row.intent is Intent.NONE:
                row.intent = Intent.ONLY_IF_ASKED  # the check was for a prefetch
        case Unload(force=force):
            table.pins.pop(row.name, None)
            row.intent = Intent.ONLY_IF_ASKED
            if force:
                refusal = refusals.unloaded_by_force(row)
                table.reject_all(row, refusal)
                table.stop(row, Cause(Reason.MANUAL, "by force"), cut=refusal, at_once=True)
            table.drain(row, Cause(Reason.MANUAL), final=True)


def _retire(table: Table, row: Row, cause: Cause) -> None:
    """The worker is to take no request at all from now on."""
    if row.state is State.LOADING:
        table.stop(row, cause)
    else:
        table.drain(row, cause, final=True)


def _follow_load(table: Table, row: Row, worker: WorkerRecord) -> None:
    timeout = row.profile.load_timeout_seconds
    if worker.condition is Condition.DEAD:
        _fail_load(table, row, worker, worker.trouble)
    elif worker.departure and not row.queue:
        table.stop(row, worker.departure.cause)
    elif worker.ready_at <= table.now:
        _open(table, row, worker)
    elif table.is_due(row, worker.started_at + timeout):
        _fail_load(table, row, worker, f"it wasn't ready within load_timeout ({format_duration(timeout)}).")


def _open(table: Table, row: Row, worker: WorkerRecord) -> None:
    if refusal := refusals.can_never_fit(table, row, worker.measured_bytes):
        row.oversize_bytes, row.error = worker.measured_bytes, refusal.message
        table.reject_all(row, refusal)
        table.stop(row, Cause(Reason.LIMIT, refusal.message))
        return
    worker.condition, row.error = Condition.UP, None
    worker.last_used_at = row.timeouts_from = table.now
    table.move(row, State.READY)
    # The first of those who waited are served whatever comes next, so that no load is in vain.
    tending.serve(table, row, worker)
    if worker.departure:
        table.move(row, State.DRAINING)


def _follow_run(table: Table, row: Row, worker: WorkerRecord) -> None:
    # A worker that asks before it grows is allowed an error in its estimate, which it makes good when it rests.
    budget = table.limits.budget_bytes * (1 + OVERSHOOT_SHARE if worker.growth else 1)
    # What it was granted before a reload lowered a limit is no fault of its own, and comes back then too.
    granted_bytes = worker.allowed_bytes if worker.growth and worker.allowed_bytes > worker.lasting_bytes else 0
    if worker.condition is not Condition.UP:
        cause = Cause(Reason.FAILURE, worker.trouble)
        _replace(table, row, worker, cause)
        if worker.condition is Condition.DEAD:
            table.stop(row, cause)
    elif worker.measured_bytes - worker.cached_bytes > max(granted_bytes, min(row.profile.limit_bytes, budget)):
        limit = min(row.profile.limit_bytes, table.limits.budget_bytes)
        which = "its memory_limit" if limit == row.profile.limit_bytes else "the whole budget"
        detail = f"as it grew to {format_size(worker.measured_bytes)}, past {which} of {format_size(limit)}"
        _replace(table, row, worker, Cause(Reason.LIMIT, detail))


def _replace(table: Table, row: Row, worker: WorkerRecord, cause: Cause) -> None:
    """Drain a worker that went wrong after it had started. Its waiters wait out the backoff."""
    if worker.is_leaving_for_good:
        return
    if worker.prefetched:
        row.intent = Intent.ONLY_IF_ASKED
    else:
        earlier = Backoff() if table.now - worker.started_at >= STABLE_SECONDS else row.backoff
        row.backoff = earlier.after_failure(table.now)
    row.error = cause.detail
    table.drain(row, cause, final=True)


def _fail_load(table: Table, row: Row, worker: WorkerRecord, trouble: str) -> None:
    refusal = refusals.failed_to_start(row, trouble)
    if worker.prefetched:
        row.intent, row.error = Intent.ONLY_IF_ASKED, refusal.message  # a backoff would delay a real request
    else:
        _fail_start(table, row, refusal)
    table.stop(row, Cause(Reason.FAILURE, refusal.message))


def _fail_start(table: Table, row: Row, refusal: Refusal) -> None:
    row.backoff, row.error = row.backoff.after_failure(table.now, refuses=True), refusal.message
    table.reject_all(row, refusal)


def _release(table: Table, row: Row, worker: WorkerRecord) -> None:
    assert worker.departure
    row.worker = None
    del table.resident[worker.id]
    if worker.departure.cause.reason not in (Reason.FAILURE, Reason.LIMIT) and row.backoff.until <= table.now:
        row.backoff, row.error = Backoff(), None


def _settle(table: Table, row: Row) -> None:
    """A model with no worker and no download has failed if its error still stands."""
    state = State.FAILED if row.error else State.UNLOADED
    if row.state is not state:
        table.move(row, state)
