"""Why a request can't be served, in words that say what to do."""

import math

from router.scheduler.commands import Refusal
from router.scheduler.records import Row
from router.scheduler.states import State
from router.scheduler.table import Table
from router.units import format_duration, format_size

SHUTTING_DOWN = Refusal(503, "shutting_down", "The router is shutting down. Try again shortly.", 5)


def removed(name: str) -> Refusal:
    return Refusal(404, "model_not_found", f"{name!r} is no longer in the registry.")


def unloaded_by_force(row: Row) -> Refusal:
    return Refusal(503, "unloaded", f"An operator unloaded {row.name!r} by force. Try again.")


def drain_timed_out(row: Row) -> Refusal:
    waited = format_duration(row.profile.drain_timeout_seconds)
    return Refusal(
        503, "drain_timeout", f"{row.name!r} had to go, and this request outlasted drain_timeout ({waited})."
    )


def queue_full(row: Row) -> Refusal:
    message = f"{row.profile.max_queue} requests already wait for {row.name!r}. Try again, or raise max_queue."
    return Refusal(429, "queue_full", message, row.profile.load_seconds)


def backing_off(row: Row, now: float) -> Refusal:
    left = row.backoff.until - now
    return Refusal(503, "backing_off", f"Next attempt in {format_duration(left)}. {row.error}", left)


def failed_to_start(row: Row, cause: str) -> Refusal:
    return Refusal(502, "load_failed", f"{row.name!r} failed to start: {cause}")


def queue_timed_out(table: Table, row: Row) -> Refusal:
    waited = format_duration(row.profile.queue_timeout_seconds)
    message = f"Waited {waited} (queue_timeout) for {row.name!r}: {waiting_for(table, row)}."
    return Refusal(503, "queue_timeout", message, row.profile.load_seconds)


def waiting_for(table: Table, row: Row) -> str:
    """What the requests in a model's queue are held up by."""
    if row.state in (State.DOWNLOADING, State.LOADING):
        return f"it is {row.state}"
    if row.state is State.READY:
        is_full = row.worker and len(row.worker.leases) >= row.profile.max_concurrency
        limit = "it is at max_concurrency" if is_full else "its last place is kept for work of a higher priority"
        return f"{limit}, and {_holder(table, row)}"
    if row.state is State.DRAINING:
        return f"it is draining, and {_holder(table, row)}"
    if row.backoff.until > table.now:
        return f"it is backing off for {format_duration(row.backoff.until - table.now)} more"
    blockers = row.waiter.blockers if row.waiter else ()
    holders = [other for other in blockers if other.worker] or list(table.resident.values())
    return "there is no room, as " + (
        ", and ".join(_holder(table, other) for other in holders[:3]) or "others are first"
    )


def _holder(table: Table, row: Row) -> str:
    if not row.worker or not row.worker.leases:
        return f"{row.name!r} is {row.state}"
    oldest = next(iter(row.worker.leases.values()))
    return f"{row.name!r} has been running {oldest.label} for {format_duration(table.now - oldest.granted_at)}"


def room_beside_pins(table: Table, row: Row) -> float:
    """The most that the budget could ever give this model.

    A pin's growth doesn't count, since that comes back. Nor does the estimate for one that is still loading.
    """
    room = table.limits.budget_bytes
    for pin in table.pins.values():
        if pin is not row:
            room -= (
                pin.worker.lasting_bytes if pin.worker and pin.state is not State.LOADING else pin.profile.least_bytes
            )
    return room


def can_never_fit(table: Table, row: Row, measured_bytes: int = 0) -> Refusal | None:
    """The 507 for a model that no eviction can make room for, if it is one."""
    limits, profile = table.limits, row.profile
    measured_bytes = max(measured_bytes, row.oversize_bytes)
    size = max(profile.least_bytes, measured_bytes)
    pins = [name for name in table.pins if name != row.name]
    if len(pins) >= limits.max_resident:
        problem = f"needs a place, but pinned models ({', '.join(pins)}) take all {limits.max_resident}"
        remedy = "Raise max_resident_models, or unpin a model"
    elif measured_bytes > profile.limit_bytes:
        problem = f"needs {format_size(size)} once loaded, but its memory_limit is {format_size(profile.limit_bytes)}"
        remedy = "Raise its memory_limit"
    elif size > (room := room_beside_pins(table, row)):
        problem = f"needs {format_size(size)}, but the budget is {format_size(limits.budget_bytes)}"
        remedy = "Raise memory_budget"
        if pins and math.isfinite(room):
            problem += f" and pinned models ({', '.join(pins)}) take {format_size(limits.budget_bytes - room)} of it"
            remedy += ", or unpin a model"
        if size > measured_bytes:
            remedy += ", or if that size is wrong, set the model's `memory`"
    else:
        return None
    return Refusal(507, "insufficient_memory", f"{row.name!r} {problem}. {remedy}.")
