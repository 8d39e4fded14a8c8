"""Which workers may be evicted, and which of them the policy gets to choose from."""

from collections.abc import Iterable

from router.scheduler.policies import POLICIES
from router.scheduler.policies.base import Candidate, Need
from router.scheduler.states import State
from router.scheduler.table import Row, Table

IDLE, DRAINING, BUSY, LOADING = range(4)


def evictable(table: Table) -> list[Row]:
    """A pinned worker counts only when it is leaving anyway."""
    rows = (row for row in table.resident.values() if row.state is not State.STOPPING)
    return [row for row in rows if row.name not in table.pins or (row.worker and row.worker.doomed)]


def tier(row: Row) -> int:
    if row.state is State.LOADING:
        return LOADING
    if not (row.worker and row.worker.leases):
        return IDLE
    return DRAINING if row.state is State.DRAINING else BUSY


def is_busy_since(row: Row, time: float) -> bool:
    """Whether it is still at work that it had then: its load, those who waited for that, or a request."""
    worker = row.worker
    if worker is None or worker.started_at > time:
        return False
    oldest = next(iter(worker.leases.values()), None)
    return oldest.since <= time or oldest.id <= worker.owed_through if oldest else row.state is State.LOADING


def charged_bytes(rows: Iterable[Row]) -> int:
    return sum(row.worker.charged_bytes for row in rows if row.worker)


def choose(table: Table, rows: list[Row], need: Need, worst_tier: int = LOADING) -> list[Row] | None:
    """Victims from the lowest tiers that suffice, or None if all of them don't.

    Those already draining come before other busy ones. Otherwise the choice could hop from one busy worker to
    another, and none would ever finish its drain.
    """
    for highest in range(worst_tier + 1):
        pool = [row for row in rows if tier(row) <= highest]
        if len(pool) >= need.slots and charged_bytes(pool) >= need.size_bytes:
            victims = POLICIES[table.limits.policy]([_candidate(table, row) for row in pool], need)
            return [table.rows[victim.name] for victim in victims]
    return None


def choose_idle(table: Table, rows: list[Row], size_bytes: float) -> list[Row]:
    """Idle victims that free this much, or all of them if they can't."""
    return choose(table, rows, Need(0, size_bytes), IDLE) or [row for row in rows if tier(row) == IDLE]


def _candidate(table: Table, row: Row) -> Candidate:
    assert row.worker
    return Candidate(
        name=row.name,
        charged_bytes=row.worker.charged_bytes,
        busy=tier(row) != IDLE,
        last_used_at=row.worker.last_used_at,
        load_seconds=row.profile.load_seconds,
        recent_use=table.demand.estimate(row.use),
    )
