"""What the journal says of a worker that has gone."""

from router.journal import Happening, What
from router.pool.store import SaveTotals
from router.pool.worker import Worker
from router.scheduler.commands import Stop
from router.scheduler.states import Reason
from router.units import format_duration, format_size


def epitaph(worker: Worker, stop: Stop, saved: SaveTotals, asked_at: float, signalled_at: float) -> Happening:
    """Between `asked_at` and `signalled_at` it was saving its prompts."""
    name, cause, size_bytes = worker.name, stop.cause, worker.measured_bytes
    if worker.ready_at is None and cause.reason in (Reason.FAILURE, Reason.LIMIT):
        timed_out = cause.reason is Reason.FAILURE and not worker.death
        return Happening(What.LOAD_FAILED, cause.detail + (worker.start_hint() if timed_out else ""), name)
    if cause.reason is Reason.FAILURE:
        return Happening(What.CRASHED, f"{name} failed: {cause.detail}", name, size_bytes=size_bytes)
    seconds = worker.clock.now() - signalled_at
    drain_seconds = asked_at - (worker.draining_since or asked_at)
    facts = []
    if drain_seconds >= 0.001:
        facts.append(f"drained in {format_duration(drain_seconds)}")
    elif worker.ready_at is not None:
        facts.append(f"idle {format_duration(stop.idle_seconds)}")
    if saved.entries:
        prompts = f"{saved.entries} prompt{'s' * (saved.entries != 1)}"
        amount = f"{saved.tokens:,} tokens, {format_size(saved.size_bytes)}"
        facts.append(f"saved {prompts} ({amount}) in {format_duration(signalled_at - asked_at)}")
    facts.append(f"freed {format_size(size_bytes)} in {format_duration(seconds)}")
    what = What.STOPPED if cause.reason is Reason.SHUTDOWN else What.EVICTED
    message = f"{what} {name} ({cause.reason}): {', '.join(facts)} {cause.detail}".strip()
    return Happening(what, message, name, cause.reason, size_bytes, seconds, drain_seconds)
