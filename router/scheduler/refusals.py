"""Why a request can't be served, in words that say what to do."""

import math

from router.scheduler import victims
from router.scheduler.commands import Refusal
from router.scheduler.records import Model, Table
from router.scheduler.states import State
from router.units import format_duration, format_size

SHUTTING_DOWN = Refusal(503, "shutting_down", "The router is shutting down. Try again shortly.", 5)


def removed(name: str) -> Refusal:
    return Refusal(404, "model_not_found", f"{name!r} is no longer in the registry.")


def unloaded_by_force(model: Model) -> Refusal:
    return Refusal(503, "unloaded", f"An operator unloaded {model.name!r} by force. Try again.")


def drain_timed_out(model: Model) -> Refusal:
    waited = format_duration(model.profile.drain_timeout_seconds)
    return Refusal(
        503, "drain_timeout", f"{model.name!r} had to go, and this request outlasted drain_timeout ({waited})."
    )


def queue_full(model: Model) -> Refusal:
    message = f"{model.profile.max_queue} requests already wait for {model.name!r}. Try again, or raise max_queue."
    return Refusal(429, "queue_full", message, model.profile.load_seconds)


def backing_off(model: Model, now: float) -> Refusal:
    left = model.backoff.until - now
    return Refusal(503, "backing_off", f"Next attempt in {format_duration(left)}. {model.error}", left)


def failed_to_start(model: Model, cause: str) -> Refusal:
    return Refusal(502, "load_failed", f"{model.name!r} failed to start: {cause}")


def queue_timed_out(table: Table, model: Model) -> Refusal:
    waited = format_duration(model.profile.queue_timeout_seconds)
    message = f"Waited {waited} (queue_timeout) for {model.name!r}: {waiting_for(table, model)}."
    return Refusal(503, "queue_timeout", message, model.profile.load_seconds)


def waiting_for(table: Table, model: Model) -> str:
    """What the requests in a model's queue are held up by."""
    if model.state in (State.DOWNLOADING, State.LOADING):
        return f"it is {model.state}"
    if model.state is State.READY:
        is_full = model.worker and len(model.worker.work.leases) >= model.profile.max_concurrency
        limit = "it is at max_concurrency" if is_full else "its last place is kept for work of a higher priority"
        return f"{limit}, and {_holder(table, model)}"
    if model.state is State.DRAINING:
        return f"it is draining, and {_holder(table, model)}"
    if model.backoff.until > table.now:
        return f"it is backing off for {format_duration(model.backoff.until - table.now)} more"
    blockers = table.blockers.get(model, ())
    holders = [other for other in blockers if other.worker] or list(table.workers)
    return "there is no room, as " + (
        ", and ".join(_kept(table, model, other) or _holder(table, other) for other in holders[:3])
        or "others are first"
    )


def _kept(table: Table, model: Model, other: Model) -> str | None:
    """Why an idle worker doesn't make way at once."""
    if not (model.waiter and other.state is State.READY and victims.is_idle(other) and other.name not in table.pins):
        return None
    if not 0 < (seconds := victims.evictable_from(table, model.waiter, other, None) - table.now) < math.inf:
        return None
    return f"{other.name!r} is kept {format_duration(seconds)} more for the work of a higher priority that just used it"


def _holder(table: Table, model: Model) -> str:
    if not model.worker or not model.worker.work.leases:
        return f"{model.name!r} is {model.state}"
    oldest = next(iter(model.worker.work.leases.values()))
    return f"{model.name!r} has been running {oldest.label} for {format_duration(table.now - oldest.granted_at)}"


def can_never_fit(table: Table, model: Model, measured_bytes: int = 0) -> Refusal | None:
    """The 507 for a model that no eviction can make room for, if it is one."""
    limits, profile = table.limits, model.profile
    measured_bytes = max(measured_bytes, model.oversize_bytes)
    size = max(profile.least_bytes, measured_bytes)
    pins = [name for name in table.pins if name != model.name]
    if len(pins) >= limits.max_resident:
        problem = f"needs a place, but pinned models ({', '.join(pins)}) take all {limits.max_resident}"
        remedy = "Raise max_resident_models, or unpin a model"
    elif measured_bytes > profile.limit_bytes:
        problem = f"needs {format_size(size)} once loaded, but its memory_limit is {format_size(profile.limit_bytes)}"
        remedy = "Raise its memory_limit"
    elif size > (left := table.bytes_beside_pins(model)):
        problem = f"needs {format_size(size)}, but the budget is {format_size(limits.budget_bytes)}"
        remedy = "Raise memory_budget"
        if pins and math.isfinite(left):
            problem += f" and pinned models ({', '.join(pins)}) take {format_size(limits.budget_bytes - left)} of it"
            remedy += ", or unpin a model"
        if size > measured_bytes:
            remedy += ", or if that size is wrong, set the model's `memory`"
    else:
        return None
    return Refusal(507, "insufficient_memory", f"{model.name!r} {problem}. {remedy}.")
