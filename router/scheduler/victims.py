"""Which workers a waiter may evict, and which of those go."""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum

from router.scheduler.policies import POLICIES
from router.scheduler.policies.base import Candidate, Need, take_in_order
from router.scheduler.records import Purpose, Row, Waiter, WorkerRecord
from router.scheduler.states import ABOVE, PRIORITIES, Priority, State
from router.scheduler.table import Table

# Low work leaves a model alone for this long after higher work used it, which covers a pause in a conversation.
JUST_USED_SECONDS = 20.0


class Tier(IntEnum):
    """How much it costs to take a worker's room, the least first."""

    PREFETCHED = 0
    IDLE = 1
    DRAINING = 2
    BUSY = 3
    LOADING = 4


def tier(row: Row) -> Tier:
    assert row.worker
    if row.worker.prefetched:
        return Tier.PREFETCHED
    if row.state is State.LOADING:
        return Tier.LOADING
    if not row.worker.leases:
        return Tier.IDLE
    return Tier.DRAINING if row.state is State.DRAINING else Tier.BUSY


def is_idle(row: Row) -> bool:
    return tier(row) <= Tier.IDLE


def evictable(table: Table) -> list[Row]:
    """A pinned worker counts only when it is leaving anyway."""
    workers = ((row, worker) for row, worker in table.workers() if row.state is not State.STOPPING)
    return [row for row, worker in workers if row.name not in table.pins or worker.is_leaving_for_good]


def may_evict(table: Table, waiter: Waiter, victim: Row) -> bool:
    """The one test that every drain and stop for a waiter has to pass."""
    worker = victim.worker
    assert worker
    if victim is waiter.row or not _purpose_allows(table, waiter, victim):
        return False
    # Of two that need each other's room, the earlier wins. Otherwise each would make the other start again.
    rival = worker.held_up_waiter
    if rival and waiter.purpose is Purpose.GROWTH and rival.order < waiter.order:
        return False
    if worker.is_leaving_for_good:
        return True
    # Their order allows for priority, and neither works until the later has given way. It stops being held up as soon
    # as it begins to, which must not end its drain.
    if waiter.purpose is Purpose.GROWTH and (rival or (victim.state is State.DRAINING and victim in waiter.blockers)):
        return True
    return _has_outwaited_higher_work(table, waiter, victim, worker)


def _purpose_allows(table: Table, waiter: Waiter, victim: Row) -> bool:
    if waiter.purpose is Purpose.LOAD:
        return True
    is_unwanted = is_idle(victim) and not victim.queue
    if waiter.purpose is Purpose.GROWTH:
        return is_unwanted or waiter.is_held_up
    return waiter.purpose is Purpose.PREFETCH and table.limits.prefetch == "swap" and is_unwanted


def _has_outwaited_higher_work(table: Table, waiter: Waiter, victim: Row, worker: WorkerRecord) -> bool:
    """Higher work keeps its model until the waiter's standing has risen to match it."""
    for higher in ABOVE[waiter.priority]:
        matches_at = waiter.since + (waiter.priority - higher) * waiter.row.ageing_step_seconds
        if not victim.has_work(higher):
            was_just_used_until = worker.last_ended_at[higher] + JUST_USED_SECONDS
            matches_at = min(matches_at, was_just_used_until) if waiter.priority is Priority.LOW else -math.inf
        if not table.is_plan_due(matches_at):
            return False
    return True


def outranks(waiter: Waiter, victim: Row) -> bool:
    """Whether the victim has work, and all of it is of a lower priority than the waiter's."""
    for priority in PRIORITIES.values():
        if victim.has_work(priority):
            return waiter.priority < priority
    return False


def choose(table: Table, rows: Sequence[Row], sizes: Mapping[Row, int], need: Need) -> list[Row] | None:
    """Victims from the lowest tiers that suffice, or None if all of them don't.

    Those already draining come before other busy ones. Otherwise the choice could hop from one busy worker to
    another, and none would ever finish its drain.
    """
    if len(rows) < need.slots:
        return None
    tiers = {row: tier(row) for row in rows}
    for highest in sorted({Tier.PREFETCHED, *tiers.values()}):
        pool = [row for row in rows if tiers[row] <= highest]
        if len(pool) >= need.slots and sum(sizes[row] for row in pool) >= need.size_bytes:
            guesses = [candidate(table, row, sizes) for row in pool if tiers[row] is Tier.PREFETCHED]
            others = [candidate(table, row, sizes) for row in pool if tiers[row] is not Tier.PREFETCHED]
            # The policy chooses as if the guesses had never been loaded, so a guess costs no other model its place.
            rest = Need(need.slots - len(guesses), need.size_bytes - sum(each.charged_bytes for each in guesses))
            chosen = [] if rest.is_nothing else POLICIES[table.limits.policy](others, rest)
            if guesses:
                chosen = take_in_order(chosen + guesses, need)
            return [table.rows[victim.name] for victim in chosen]
    return None


def choose_idle(table: Table, rows: Sequence[Row], sizes: Mapping[Row, int], size_bytes: float) -> list[Row]:
    """Idle victims that free this much, or all of them if they can't."""
    idle = list(filter(is_idle, rows))
    chosen = choose(table, idle, sizes, Need(0, size_bytes))
    return idle if chosen is None else chosen


def candidate(table: Table, row: Row, sizes: Mapping[Row, int]) -> Candidate:
    assert row.worker
    return Candidate(
        name=row.name,
        charged_bytes=sizes[row],
        busy=not is_idle(row),
        last_used_at=row.worker.last_used_at,
        load_seconds=row.profile.load_seconds,
        recent_use=table.demand.estimate(row.use),
    )
