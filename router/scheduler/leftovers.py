"""The planner's last step: what no waiter needs goes to the spares first, and then to the workers' caches."""

import math
from dataclasses import dataclass

from router.scheduler.plan import Plan
from router.scheduler.pressure import Pressure
from router.scheduler.records import Model, Spare, Table, Worker
from router.scheduler.spares import Spares
from router.scheduler.states import Reason


@dataclass(slots=True)
class Account:
    """One plan's count of the charges.

    `held_bytes` is what processes hold now, and a load or a grant has to fit beside that. `needed_bytes` is what will
    be held once victims have gone and waiters have their room, without spares and caches. So nobody evicts for room
    that is on its way or that only a spare or a cache holds, and nobody takes the room of one who has waited longer.
    """

    held_bytes: float
    needed_bytes: float
    budget_bytes: float
    system_bytes: float  # the limit that other programs set

    @property
    def limit_bytes(self) -> float:
        return min(self.budget_bytes, self.system_bytes)


class Leftovers:
    def __init__(self, table: Table, pressure: Pressure, plan: Plan, account: Account) -> None:
        self._table, self._pressure, self._plan, self._account = table, pressure, plan, account
        # Nothing that is optional grows into the margin below the threshold, and under pressure it leaves it.
        self._calm_bytes = min(account.budget_bytes, account.system_bytes - pressure.margin_bytes)
        limit_bytes = self._calm_bytes if pressure.is_active else account.limit_bytes
        self._limit_bytes = -math.inf if pressure.is_signalled else limit_bytes

    def keep_spares(self, spares: Spares, promised: list[Spare], likeliest: Model | None) -> None:
        """Drop the spares whose room is wanted, or start one. A promised spare is counted in its model's room."""
        table, plan, account = self._table, self._plan, self._account
        wanted = table.limits.spares if table.shutdown_at is None else 0
        for index, spare in enumerate(table.live_spares()):
            if spare in promised and account.held_bytes <= account.budget_bytes and not self._pressure.is_active:
                continue
            account.needed_bytes += spare.charge.total_bytes
            if index >= wanted:
                plan.spare_stops.append((spare, Reason.RELOAD if table.shutdown_at is None else Reason.SHUTDOWN))
            elif account.needed_bytes > self._limit_bytes:
                is_for_budget = account.needed_bytes > account.budget_bytes
                plan.spare_stops.append((spare, Reason.BUDGET if is_for_budget else Reason.PRESSURE))
        likeliest = likeliest if likeliest and likeliest.profile.uses_spare else None
        plan.warm_for = plan.warm_for or likeliest
        if len(table.spares) >= wanted or self._pressure.is_active:
            return
        # A spare for every model may not fit where one for the next model alone does.
        left_bytes = account.limit_bytes - account.needed_bytes
        only_for = likeliest.name if likeliest and spares.expected_bytes(None) > left_bytes else None
        size_bytes = spares.expected_bytes(only_for)
        if size_bytes > left_bytes or plan.awaits(spares.backoff.until):
            return
        account.needed_bytes += size_bytes
        if not table.line and plan.awaits(spares.head_start_ends_at()):
            plan.is_contended = True
        elif account.held_bytes + size_bytes <= account.limit_bytes:
            plan.spare_starts.append(only_for)

    def share_among_caches(self, staying: dict[Model, Worker], unplaced: dict[Model, int]) -> None:
        """Shed what doesn't fit, or grant what workers would like. `unplaced` is what waiters will be claiming."""
        table, plan, account = self._table, self._plan, self._account
        account.needed_bytes += sum(worker.charge.cached_bytes for worker in staying.values())
        for model, worker in sorted(staying.items(), key=lambda each: each[1].work.last_used_at):
            charge = worker.charge
            over_bytes = max(account.needed_bytes - self._limit_bytes, charge.total_bytes - table.most_bytes(model))
            if charge.cached_bytes and over_bytes > 0:
                plan.sheds[model] = math.ceil(min(charge.cached_bytes, over_bytes))
                account.needed_bytes -= plan.sheds[model]
        if plan.sheds or self._pressure.is_active:
            return
        for model, worker in staying.items():
            charge = worker.charge
            if not charge.growth or charge.growth.has_made_way or charge.shed_at < math.inf:
                continue
            if model in plan.making_way or model in plan.promised:
                continue
            has_bytes = max(charge.total_bytes, plan.grants.get(model, 0))
            kept_bytes = max((size for other, size in unplaced.items() if other is not model), default=0)
            free_bytes = self._calm_bytes - max(account.held_bytes, account.needed_bytes + kept_bytes)
            wanted_bytes = min(charge.growth.wanted_bytes, table.most_bytes(model))
            if (added_bytes := int(min(wanted_bytes - has_bytes, free_bytes))) > 0:
                plan.grants[model] = has_bytes + added_bytes
                account.held_bytes += added_bytes
                account.needed_bytes += added_bytes
