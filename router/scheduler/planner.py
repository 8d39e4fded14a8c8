"""Finds room for those who wait. It reads the table, changes nothing, and starts from scratch each time.

Waiters get room in this order: workers that are held up, loads, workers that get by meanwhile, preloads, and a guess.
Held-up workers are first because an answer that has begun can't be handed back, so a load could wait for it for ever.
"""

import math

from router.scheduler import refusals, victims
from router.scheduler.commands import Cause
from router.scheduler.forecast import Forecast
from router.scheduler.ledger import OVERSHOOT_SHARE
from router.scheduler.leftovers import Account, Leftovers
from router.scheduler.plan import Load, Plan
from router.scheduler.policies import Need
from router.scheduler.pressure import Pressure
from router.scheduler.records import Growth, Model, Purpose, Spare, Table, Waiter, Worker
from router.scheduler.spares import Spares
from router.scheduler.states import Priority, Reason, State
from router.units import format_size

# How far down the line a plan looks, which keeps its cost flat however long the line is.
LOOKAHEAD = 32
# A check of a model's files is good for this long. If it takes longer than this, others pass the model.
CHECK_SECONDS = 2.0
# A load of unknown size waits for another such load, but no longer than this.
UNKNOWN_SIZE_WAIT_SECONDS = 10.0
SLOW_DRAIN_SECONDS = 5.0
# Growth may fill the budget to the byte, and measured sizes drift. No model is evicted for this share of it.
DRIFT_SHARE = 0.01
# A worker's other requests may be stuck behind the one that waits for memory, without its having counted them. So it
# is also taken to be held up when none has ended for this long.
STANDSTILL_SECONDS = 30.0
# Time enough to hand requests back, and less than the 2 s after which a worker that makes way frees its weights.
HAND_BACK_SECONDS = 1.0


def make_plan(table: Table, pressure: Pressure, spares: Spares, forecast: Forecast) -> Plan:
    return _Planner(table, pressure, spares, forecast).run()


class _Planner:
    def __init__(self, table: Table, pressure: Pressure, spares: Spares, forecast: Forecast) -> None:
        self._table, self._pressure, self._spares, self._forecast = table, pressure, spares, forecast
        plan = self._plan = Plan(table.now)
        workers = self._workers = table.live_workers()
        self._resting = {
            model for model, each in workers.items() if each.charge.growth and plan.awaits(table.rests_by(model, each))
        }
        self._sizes = {  # what each worker will need, and so what its eviction would free
            model: each.charge.lasting_bytes if model in self._resting else each.charge.firm_bytes
            for model, each in workers.items()
        }
        limits = table.limits
        self._account = Account(
            table.charged_bytes, sum(self._sizes.values()), limits.budget_bytes, pressure.limit_bytes()
        )
        self._slots_now = limits.max_resident - len(table.workers)
        self._slots_soon = limits.max_resident - len(workers)
        self._choose = victims.Chooser(table, forecast.demand, self._sizes)
        self._unclaimed = victims.evictable(table)
        self._leaving: set[Model] = set()  # the victims whose room is counted on
        self._kept_draining: set[Model] = set()  # others that are in a waiter's way
        self._held_up: dict[Model, Waiter] = {}
        self._unplaced: dict[Model, int] = {}  # the bytes that waiters lack, and may not claim yet
        self._promised_spares: list[Spare] = []
        self._system_is_short = False

    def run(self) -> Plan:
        table, plan, account = self._table, self._plan, self._account
        if self._pressure.asks_for_eviction:
            self._relieve_pressure()
        growers = self._growers()
        self._held_up = {each.model: each for each in growers if each.purpose is Purpose.HELD_UP}
        for waiter in list(self._held_up.values()):
            self._place_growth(waiter)
            account.budget_bytes = table.limits.budget_bytes  # if it was let past the budget, nobody else is
        if is_overgrown := self._is_over_budget(DRIFT_SHARE):
            self._return_to_budget()
        front = table.line[:LOOKAHEAD]
        for waiter in front:
            if waiter.purpose is Purpose.LOAD and not self._is_shut_out(waiter):
                self._place_load(waiter)
        for waiter in growers:
            if waiter.purpose is Purpose.GROWTH:
                self._place_growth(waiter)
        for waiter in front:
            if waiter.purpose is Purpose.PRELOAD:
                self._place_load(waiter)
        if guess := None if growers or self._pressure.is_active else self._forecast.guess():
            self._place_guess(guess)
        is_short = is_overgrown or account.held_bytes > account.budget_bytes or bool(table.line or growers)
        plan.is_contended = is_short or guess is not None
        self._review_drains(is_short)
        if not plan.has_moves:
            leftovers = Leftovers(table, self._pressure, plan, account)
            leftovers.keep_spares(self._spares, self._promised_spares, self._forecast.likeliest())
            staying = {model: each for model, each in self._workers.items() if model not in self._leaving}
            leftovers.share_among_caches(staying, self._unplaced)
        return plan

    # Loads

    def _is_shut_out(self, waiter: Waiter) -> bool:
        """Whether every slot is held by a worker that it can't evict. In a long line, that goes for nearly all."""
        # If pins hold every slot, the load is to be refused.
        if self._slots_soon >= 1 or len(self._table.pins) >= self._table.limits.max_resident:
            return False
        return not (self._unclaimed and self._candidates(waiter))

    def _place_load(self, waiter: Waiter) -> None:
        table, plan, model = self._table, self._plan, waiter.model
        if refusals.can_never_fit(table, model):
            plan.unfit.append(model)
            return
        if self._is_check_late(model) or (model.profile.expected_bytes is None and self._is_unknown_size_loading()):
            return
        # An expected size that is more than the model could ever get is cut down, and the model is tried.
        size_bytes = int(min(model.profile.expected_bytes or 0, table.most_bytes(model)))
        need = self._need(1, size_bytes)
        if waiter.purpose is Purpose.PRELOAD and not (
            need.is_nothing and self._is_clear_of_pressure(model, size_bytes)
        ):
            plan.dropped_preloads.append(model)  # it takes only room that is free, and doesn't wait for any
        elif need.is_nothing or self._make_room(waiter, need, self._candidates(waiter)):
            self._start_or_promise(waiter, size_bytes, may_start=need.is_nothing)
        else:
            self._unplaced[model] = size_bytes if need.size_bytes > 0 or self._slots_soon >= 1 else 0

    def _place_guess(self, waiter: Waiter) -> None:
        table, model = self._table, waiter.model
        size_bytes = model.profile.expected_bytes or 0
        if size_bytes > table.most_bytes(model) or refusals.can_never_fit(table, model):
            return
        need = self._need(1, size_bytes + self._unused_spare_bytes(model))
        chosen: list[Model] | None = []
        if not need.is_nothing:
            idle = self._candidates(waiter) if table.limits.prefetch == "swap" else []
            chosen = self._choose.in_order(self._forecast.wanted_after_guess(idle), need)
        if chosen is None or not self._is_clear_of_pressure(model, size_bytes - sum(self._sizes[m] for m in chosen)):
            return
        if self._evict(waiter, chosen, _cause(waiter, need)):
            self._start_or_promise(waiter, size_bytes, may_start=not chosen)

    def _start_or_promise(self, waiter: Waiter, size_bytes: int, may_start: bool) -> None:
        """Start the load if its room is free already, and otherwise keep that room and a spare for it."""
        plan, account, model = self._plan, self._account, waiter.model
        self._slots_soon -= 1
        account.needed_bytes += size_bytes
        spares = self._table.live_spares() if model.profile.uses_spare else []
        spare = next((each for each in spares if each not in self._promised_spares), None)
        added_bytes = size_bytes
        if spare:
            self._promised_spares.append(spare)
            added_bytes = max(size_bytes, spare.charge.measured_bytes) - spare.charge.total_bytes
        may_start &= model.worker is None and self._slots_now >= 1
        if may_start and self._take(waiter, added_bytes):
            plan.loads.append(Load(model, size_bytes, spare, waiter.purpose is Purpose.PREFETCH))
            self._slots_now -= 1
        elif spare and plan.warm_for is None:
            plan.warm_for = model

    def _unused_spare_bytes(self, model: Model) -> int:
        """What nobody has asked for doesn't crowd out a spare that it has no use for."""
        return 0 if model.profile.uses_spare else sum(spare.charge.total_bytes for spare in self._table.live_spares())

    def _is_clear_of_pressure(self, model: Model, size_bytes: int) -> bool:
        needed_bytes = self._account.needed_bytes + size_bytes + self._unused_spare_bytes(model)
        return not self._pressure.is_active and needed_bytes <= self._account.system_bytes

    def _is_unknown_size_loading(self) -> bool:
        loading = (worker for model, worker in self._workers.items() if model.state is State.LOADING)
        starts = [worker.started_at for worker in loading if worker.charge.allowed_bytes == 0]
        starts += [self._table.now for load in self._plan.loads if load.size_bytes == 0]
        return bool(starts) and self._plan.awaits(max(starts) + UNKNOWN_SIZE_WAIT_SECONDS)

    # Growth

    def _growers(self) -> list[Waiter]:
        """The workers whose charge is short of the least that they need, the oldest request first."""
        table, found = self._table, []
        for model, worker in self._workers.items():
            growth, work = worker.charge.growth, worker.work
            if growth is None or self._least_bytes(model) <= worker.charge.allowed_bytes:
                continue
            priority = next((each for each in Priority if work.running[each]), Priority.NORMAL)
            asked_at = min((ticket.arrived_at for ticket in work.leases.values()), default=table.now)
            place = -math.inf if growth.first_lease in work.leases else model.place_in_line(priority, asked_at)
            if self._plan.awaits(since := _held_up_from(worker, growth)):
                found.append(Waiter(model, Purpose.GROWTH, priority, math.inf, math.inf, (place, worker.id)))
            else:
                # It goes before the first in the line, so it borrows that one's priority rather than keep it waiting.
                priority = min([priority, *(first.priority for first in table.line[:1])])
                found.append(Waiter(model, Purpose.HELD_UP, priority, since, since, (place, worker.id)))
        return sorted(found, key=lambda waiter: waiter.order)

    def _least_bytes(self, model: Model) -> int:
        growth = self._workers[model].charge.growth
        return int(min(growth.least_bytes, self._table.most_bytes(model))) if growth else 0

    def _place_growth(self, waiter: Waiter) -> None:
        plan, model = self._plan, waiter.model
        if model in plan.making_way or any(model is stopped for stopped, _ in plan.stops):
            return
        least_bytes = self._least_bytes(model)
        added_bytes = least_bytes - self._workers[model].charge.total_bytes
        # A victim is promised nothing, but may use what is free meanwhile, as all of its charge is about to come back.
        if model not in self._leaving and least_bytes > self._sizes[model]:
            short_bytes = least_bytes - self._sizes[model]
            if not self._make_room_to_grow(waiter, short_bytes) and added_bytes > 0:
                self._unplaced[model] = short_bytes if waiter.purpose is Purpose.HELD_UP else 0
                return
            self._account.needed_bytes += short_bytes
            self._sizes[model] = least_bytes
            plan.promised.add(model)
        if added_bytes <= 0 or self._take(waiter, added_bytes):
            plan.grants[model] = least_bytes
            plan.promised.discard(model)
            self._held_up.pop(model, None)

    def _make_room_to_grow(self, waiter: Waiter, short_bytes: int) -> bool:
        """Returns whether the room is free or on its way."""
        table, plan, account = self._table, self._plan, self._account
        need = self._need(0, short_bytes)
        if need.size_bytes <= 0:
            return True
        # A worker that has set its answers aside and freed its weights can give no more, and may not be stopped.
        emptied = [model for model in self._held_up if self._is_emptied(model) and self._may_evict(waiter, model)]
        stuck_bytes = sum(self._sizes[model] - table.pinned_bytes(model) for model in emptied)
        if self._least_bytes(waiter.model) + stuck_bytes > table.bytes_beside_pins(waiter.model):
            if waiter.order[0] > -math.inf:
                plan.put_first += emptied  # they may fit beside this one's bare process, and can go once they are done
                return False
            # Neither fits beside the other's bare process. Only going over the budget by that much loses no answer.
            account.budget_bytes += stuck_bytes
            need = self._need(0, short_bytes)
        if need.size_bytes > 0:
            for model in emptied:
                self._keep_draining(waiter, model, _cause(waiter, need))
        others = [model for model in self._candidates(waiter) if model not in emptied]
        return need.size_bytes <= 0 or self._make_room(waiter, need, others)

    def _is_emptied(self, model: Model) -> bool:
        growth = self._workers[model].charge.growth
        return growth is not None and growth.emptied_at <= self._table.now and model not in self._leaving

    # Room

    def _need(self, slots: int, size_bytes: int) -> Need:
        account = self._account
        return Need(slots and slots - self._slots_soon, account.needed_bytes + size_bytes - account.budget_bytes)

    def _take(self, waiter: Waiter, added_bytes: int) -> bool:
        """Take this much, if no process holds it. It is counted as needed already.

        Other programs may hold memory that the budget counts as free. Then spares, caches and idle workers go, and
        once nothing more can, the budget alone decides.
        """
        account, table = self._account, self._table
        if account.held_bytes + added_bytes > account.budget_bytes:
            return False
        if added_bytes > 0 and (self._system_is_short or account.held_bytes + added_bytes > account.system_bytes):
            missing_bytes = account.needed_bytes - account.system_bytes
            chosen = self._choose.idle(self._candidates(waiter), missing_bytes) if missing_bytes > 0 else []
            if not self._evict(waiter, chosen, Cause(Reason.PRESSURE, _on_behalf_of(waiter))):
                return False
            spares = [spare for spare in table.spares.values() if spare not in self._promised_spares]
            is_stopping = len(self._workers) < len(table.workers)
            has_cache = any(
                worker.charge.cached_bytes for model, worker in self._workers.items() if model not in self._leaving
            )
            if chosen or spares or is_stopping or has_cache or self._resting or self._system_is_short:
                self._system_is_short = True
                return False
        account.held_bytes += added_bytes
        return True

    def _candidates(self, waiter: Waiter) -> list[Model]:
        return [model for model in self._unclaimed if self._may_evict(waiter, model)]

    def _may_evict(self, waiter: Waiter, victim: Model) -> bool:
        return not self._plan.awaits(victims.evictable_from(self._table, waiter, victim, self._held_up.get(victim)))

    def _make_room(self, waiter: Waiter, need: Need, candidates: list[Model]) -> bool:
        """Returns whether the room is now on its way."""
        table, plan, model = self._table, self._plan, waiter.model
        if table.draining_since.get(model, -math.inf) >= waiter.fair_wait_from:
            plan.draining_since[model] = table.draining_since[model]
        chosen = self._choose.cheapest(candidates, need)
        if chosen is None:
            self._take_back_growth_of_pins(waiter, need, candidates)
            return False
        plan.blockers[model] = chosen
        if plan.awaits(victims.claims_at(table, waiter, chosen, self._held_up)):
            # Workers that are busy with lower work need not be waited for, so see whether those would do.
            lower = [each for each in candidates if victims.outranks(waiter, each) or victims.is_idle(each)]
            chosen = self._choose.cheapest(lower, need) if lower else None
            if chosen is None or plan.awaits(victims.claims_at(table, waiter, chosen, self._held_up)):
                if model.checked_at < waiter.since:
                    self._require_check(waiter)  # now, so that a victim can be taken the moment that it is idle
                return False
        if slow := self._slow_among(waiter, chosen):
            # These drain on, while others are drained beside them or, if those can't suffice, left in peace.
            plan.blockers[model] = slow
            for victim in slow:
                self._keep_draining(waiter, victim, _cause(waiter, need))
            all_slow = self._slow_among(waiter, candidates)
            chosen = self._choose.cheapest([each for each in candidates if each not in all_slow], need)
        return chosen is not None and self._evict(waiter, chosen, _cause(waiter, need))

    def _slow_among(self, waiter: Waiter, models: list[Model]) -> list[Model]:
        """Those that are still at work that they had when the waiter's drain began, some seconds ago.

        Later work doesn't count. Otherwise each of two victims could be the slow one while the other serves, and the
        waiter would never have both.
        """
        busy = [model for model in models if not victims.is_idle(model)]
        if not busy:
            return []
        began_at = self._plan.draining_since.setdefault(waiter.model, self._table.now)
        if self._plan.awaits(began_at + SLOW_DRAIN_SECONDS):
            return []

        def is_slow(model: Model) -> bool:
            worker = self._workers[model]
            if worker.started_at > began_at:
                return False
            if model.state is State.LOADING or self._serves_backlog(waiter, model):
                return True
            return next(iter(worker.work.leases.values())).granted_at <= max(began_at, worker.ready_at)

        return list(filter(is_slow, busy))

    def _take_back_growth_of_pins(self, waiter: Waiter, need: Need, candidates: list[Model]) -> None:
        """A pinned worker is never evicted. If its growth is in the way, it drains, rests, and then serves again."""
        pinned = (each for each in self._table.pins.values() if each in self._workers and each not in self._unclaimed)
        growths = {pin: self._sizes[pin] - self._workers[pin].charge.lasting_bytes for pin in pinned}
        pins = [pin for pin, size in growths.items() if size > 0 and self._may_evict(waiter, pin)]
        freed_bytes = sum(growths[pin] for pin in pins) + sum(self._sizes[each] for each in candidates)
        if pins and len(candidates) >= need.slots and freed_bytes >= need.size_bytes:
            self._plan.blockers[waiter.model] = pins
            if not self._plan.awaits(victims.claims_at(self._table, waiter, pins, self._held_up)):
                cause = Cause(Reason.BUDGET, f"to give back its growth for {waiter.model.name}")
                for pin in pins:
                    self._keep_draining(waiter, pin, cause)

    def _relieve_pressure(self) -> None:
        idle, system = list(filter(victims.is_idle, self._unclaimed)), self._pressure.system
        if system and (chosen := self._choose.cheapest(idle, Need(1, 0))):
            self._evict(None, chosen, Cause(Reason.PRESSURE, f"with {format_size(system.available_bytes)} available"))
            self._plan.evicted_for_pressure = chosen[0]

    def _is_over_budget(self, tolerated_share: float) -> bool:
        """The share is tolerated only while some worker has growth, which it will give back."""
        needed_bytes, budget_bytes = self._account.needed_bytes, self._account.budget_bytes
        if needed_bytes <= budget_bytes:
            return False
        has_growth = any(worker.charge.growth for worker in self._workers.values())
        return not has_growth or needed_bytes > budget_bytes * (1 + tolerated_share)

    def _return_to_budget(self) -> None:
        account, cause = self._account, Cause(Reason.BUDGET, "as workers outgrew the budget")
        self._evict(None, self._choose.idle(self._unclaimed, account.needed_bytes - account.budget_bytes), cause)
        if self._is_over_budget(OVERSHOOT_SHARE):
            serving = [model for model in self._unclaimed if model.state is not State.LOADING]
            self._evict(None, self._choose.cheapest(serving, self._need(0, 0)) or [], cause)

    # Drains and stops

    def _evict(self, waiter: Waiter | None, chosen: list[Model], cause: Cause) -> bool:
        """Drain or stop the victims, and return whether their room can be counted on.

        Idle victims stay until the busy ones have drained, in case the waiter leaves first.
        """
        if not all(map(victims.is_idle, chosen)):
            for victim in chosen:
                self._drain(waiter, victim, cause)
        elif chosen and self._require_check(waiter):
            self._plan.stops += [(victim, cause) for victim in chosen]
        if chosen and waiter and self._is_check_late(waiter.model):
            return False
        for victim in chosen:
            self._unclaimed.remove(victim)
            self._leaving.add(victim)
            self._slots_soon += 1
            self._account.needed_bytes -= self._sizes[victim]
        return True

    def _keep_draining(self, waiter: Waiter, victim: Model, cause: Cause) -> None:
        self._kept_draining.add(victim)
        self._drain(waiter, victim, cause)

    def _drain(self, waiter: Waiter | None, victim: Model, cause: Cause) -> None:
        if waiter and waiter.purpose is Purpose.HELD_UP and victim in self._held_up:
            self._plan.making_way.add(victim)
        elif waiter and self._serves_backlog(waiter, victim):
            return
        if victim.state is State.READY and self._require_check(waiter):
            self._plan.drains.append((victim, cause))

    def _serves_backlog(self, waiter: Waiter, victim: Model) -> bool:
        return self._plan.awaits(victims.serves_backlog_until(self._table, waiter, victim))

    def _require_check(self, waiter: Waiter | None) -> bool:
        """Have the pool see that the waiter's model can still load. Returns whether it has just done so."""
        if waiter is None or waiter.purpose in (Purpose.GROWTH, Purpose.HELD_UP):
            return True
        model = waiter.model
        if model.check_began_at is None and model not in self._plan.checks:
            if model.checked_at >= max(waiter.since, self._table.now - CHECK_SECONDS):
                return True
            self._plan.checks.append(model)
        return False

    def _is_check_late(self, model: Model) -> bool:
        is_checking = model.check_began_at is not None and model not in self._workers
        return is_checking and not self._plan.awaits((model.check_began_at or 0) + CHECK_SECONDS)

    def _review_drains(self, is_short: bool) -> None:
        """A drain ends when no waiter wants it. A draining worker hands back the requests that wait for memory."""
        plan = self._plan
        # One that is about to rest is kept from new work meanwhile, if somebody is counting on that room.
        wanted = self._leaving | self._kept_draining | (self._resting if is_short else set())
        for model, worker in self._workers.items():
            if model.state is not State.DRAINING or worker.departure is None:
                continue
            if not (worker.departure.final or model in wanted):
                plan.needless_drains.append(model)
            elif (growth := worker.charge.growth) and growth.waiting:
                allowed_bytes = plan.grants.get(model, worker.charge.allowed_bytes)
                still_wait = growth.least_bytes > allowed_bytes or not growth.all_wait
                if still_wait and plan.awaits(max(worker.departure.since, growth.waiting_since) + HAND_BACK_SECONDS):
                    plan.handing_back.add(model)


def _held_up_from(worker: Worker, growth: Growth) -> float:
    work = worker.work
    if not (growth.waiting and work.leases):
        return math.inf
    if growth.all_wait:
        return growth.waiting_since  # requests that it was given since it asked will soon wait too
    return max(growth.waiting_since, *work.last_ended_at) + STANDSTILL_SECONDS * (growth.waiting < len(work.leases))


def _cause(waiter: Waiter, need: Need) -> Cause:
    return Cause(Reason.CAPACITY if need.slots > 0 else Reason.BUDGET, _on_behalf_of(waiter))


def _on_behalf_of(waiter: Waiter) -> str:
    model = waiter.model
    if waiter.purpose is Purpose.PREFETCH:
        return f"to prefetch {model.name}"
    if model.worker and waiter.purpose in (Purpose.GROWTH, Purpose.HELD_UP):
        # A worker doesn't say which of its requests is short, and it is the newest that waits.
        said, ticket = f"for {model.name} to grow", next(reversed(model.worker.work.leases.values()), None)
    else:
        said, ticket = f"for {model.name}", model.queue.oldest(model.queue.highest())
    return f"{said} (request {ticket.request_id})" if ticket and ticket.request_id else said
