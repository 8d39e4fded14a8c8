"""The owner of charges: what each process holds, what it has asked for, and what it is told in return."""

import math
from collections.abc import Mapping

from router.scheduler import events
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Allow, Notice, Shed
from router.scheduler.plan import Plan
from router.scheduler.records import Charge, Growth, Model, Table, Worker
from router.scheduler.states import State
from router.units import format_size

# A worker that asks before it grows works from estimates. They may be off by this share of the budget.
OVERSHOOT_SHARE = 0.1
# A worker takes about 3 s at most to write what it sheds. After this long, its cache counts as firm.
SHED_SECONDS = 5.0
# A worker that makes way frees its answers' state, and 2 s later its weights. It is taken to have freed all that it
# will once its charge has stood still for the first of these, or for the second if it never fell.
EMPTYING_SECONDS, LONGEST_EMPTYING_SECONDS = 8.0, 60.0


class Ledger:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda

    def wants(self, model: Model, worker: Worker, event: events.Wants) -> None:
        charge, now = worker.charge, self._table.now
        growth = charge.growth or Growth((charge.allowed_bytes or charge.total_bytes) - charge.cached_bytes)
        # A socket's lease may be taken just after its worker has asked.
        all_wait = event.waiting >= max(1, len(worker.work.leases))
        if not growth.waiting or all_wait > growth.all_wait:
            growth.waiting_since = now
        growth.wanted_bytes, growth.least_bytes = event.size_bytes, event.least_bytes
        growth.waiting, growth.all_wait = event.waiting, all_wait
        if event.size_bytes < charge.allowed_bytes:
            charge.measured_bytes = min(charge.measured_bytes, event.size_bytes)
            growth.has_made_way |= charge.told is not None and charge.told.make_way
            if growth.emptied_at < math.inf:
                growth.emptied_at = now + EMPTYING_SECONDS
        growth.has_made_way &= all_wait and event.least_bytes > min(event.size_bytes, charge.allowed_bytes)
        charge.growth, size_bytes = growth, min(event.size_bytes, charge.total_bytes)
        # It turns its own cache into room for its work, so only the rest can go to others.
        self._lower(model, charge, size_bytes, min(event.cached_bytes, size_bytes - event.least_bytes))

    def rests(self, model: Model, worker: Worker, event: events.Rests) -> None:
        worker.charge.growth, worker.charge.measured_bytes = None, event.size_bytes
        self._lower(model, worker.charge, event.size_bytes, event.cached_bytes)

    def measure(self, sizes: Mapping[int, int]) -> None:
        """A stopping process keeps its charge until its whole tree has exited, whatever it has let go of."""
        table = self._table
        live = {*table.live_workers().values(), *table.live_spares()}
        for process in table.processes():
            size, charge = sizes.get(process.id, process.charge.measured_bytes), process.charge
            charge.measured_bytes = size if process in live else max(size, charge.measured_bytes)

    def give_up_on_late_sheds(self) -> None:
        for worker in self._table.workers.values():
            if worker.charge.shed_at + SHED_SECONDS <= self._table.now:
                worker.charge.cached_bytes = 0

    def settle(self, plan: Plan) -> None:
        """Enter what a plan grants and takes back, and tell each worker whose answer has changed."""
        table, agenda = self._table, self._agenda
        for model, worker in table.live_workers().items():
            charge = worker.charge
            if model in plan.sheds and math.isinf(charge.shed_at):
                charge.shed_at = table.now
                agenda.commands.append(Shed(worker.id, plan.sheds[model]))
            if charge.cached_bytes:
                agenda.replan_at = min(agenda.replan_at, charge.shed_at + SHED_SECONDS)
            if charge.growth:
                self._follow_growth(model, charge, charge.growth, plan)
            elif model.state is State.LOADING:
                continue
            most_bytes = max(table.most_bytes(model), charge.allowed_bytes)
            allow = Allow(
                worker.id,
                charge.allowed_bytes,
                int(most_bytes) if math.isfinite(most_bytes) else None,
                coming=model in plan.promised,
                make_way=model in plan.making_way or model in plan.handing_back,
            )
            if allow != charge.told:
                charge.told = allow
                agenda.commands.append(allow)

    def put_first(self, worker: Worker) -> None:
        assert worker.charge.growth
        worker.charge.growth.first_lease = next(iter(worker.work.leases))

    def _follow_growth(self, model: Model, charge: Charge, growth: Growth, plan: Plan) -> None:
        table, agenda = self._table, self._agenda
        if model in plan.grants:
            was_within = table.charged_bytes <= table.limits.budget_bytes
            charge.allowed_bytes, growth.emptied_at = plan.grants[model], math.inf
            if charge.allowed_bytes >= growth.least_bytes:
                growth.waiting_since, growth.has_made_way = table.now, False
            if was_within and (over_bytes := table.charged_bytes - table.limits.budget_bytes) > 0:
                message = f"{model.name} goes {format_size(over_bytes)} over the budget to finish an answer"
                agenda.commands.append(Notice(f"{message}, since an answer that was set aside keeps its process"))
        elif growth.emptied_at > table.now:
            seconds = EMPTYING_SECONDS if growth.has_made_way else LONGEST_EMPTYING_SECONDS
            growth.emptied_at = min(growth.emptied_at, table.now + seconds) if model in plan.making_way else math.inf
            agenda.replan_at = min(agenda.replan_at, growth.emptied_at)

    def _lower(self, model: Model, charge: Charge, size_bytes: int, cached_bytes: int) -> None:
        """The worker needs no more of its charge than this. A declared size stays reserved for it all the same."""
        declared_bytes = (model.profile.expected_bytes or 0) if model.profile.declared else 0
        is_lower = size_bytes < charge.allowed_bytes
        charge.allowed_bytes = max(size_bytes, min(declared_bytes, charge.allowed_bytes))
        charge.cached_bytes = max(0, min(cached_bytes, charge.allowed_bytes - declared_bytes))
        if is_lower or not charge.cached_bytes:
            charge.shed_at = math.inf
        charge.told = None
