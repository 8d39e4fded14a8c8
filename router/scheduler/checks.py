"""No worker is drained or stopped for a model until the pool has seen that the model can still load."""

from router.scheduler.commands import Check
from router.scheduler.records import Purpose, Waiter
from router.scheduler.table import Table

# A check of a model's files is good for this long. If it takes longer than this, others pass the model.
FRESH_SECONDS = 2.0


def ensure(table: Table, waiter: Waiter | None) -> bool:
    """Whether the waiter's model was just found able to load. If not, the pool is asked, and answers with `Checked`."""
    if waiter is None or waiter.purpose is Purpose.GROWTH:
        return True
    row = waiter.row
    if row.check_began_at is None:
        if row.checked_at >= max(waiter.since, table.now - FRESH_SECONDS):
            return True
        row.check_began_at = table.now
        table.commands.append(Check(row.name))
    return False


def is_overdue(table: Table, waiter: Waiter) -> bool:
    began_at = waiter.row.check_began_at
    return began_at is not None and waiter.purpose is not Purpose.GROWTH and table.is_plan_due(began_at + FRESH_SECONDS)
