"""Which workers a waiter may evict, how long it lets them go on first, and which of them go. These only ask."""

import math
from collections.abc import Container, Mapping, Sequence
from enum import IntEnum

from router.scheduler.forecast import Demand
from router.scheduler.policies import POLICIES, Candidate, Need, take_in_order
from router.scheduler.records import Model, Purpose, Table, Waiter
from router.scheduler.states import ABOVE, PRIORITIES, Priority, State

# Low work leaves a model alone for this long after higher work used it, which covers a pause in a conversation.
JUST_USED_SECONDS = 20.0
SHORTEST_FAIR_WAIT_SECONDS = 2.0
# A worker is briefly held up whenever one batch has ended and the next is yet to begin.
SHORTEST_GROWTH_WAIT_SECONDS = 1.0
# Against another backlog, a worker serves for this many times its load. Four would make loading a fifth of the time,
# and the fifth pays for the exit before it.
LOADS_PER_BACKLOG = 5


class Tier(IntEnum):
    """How much it costs to take a worker's room, the least first."""

    PREFETCHED = 0
    IDLE = 1
    DRAINING = 2
    BUSY = 3
    LOADING = 4


def tier(model: Model) -> Tier:
    assert model.worker
    if model.worker.prefetched:
        return Tier.PREFETCHED
    if model.state is State.LOADING:
        return Tier.LOADING
    if not model.worker.work.leases:
        return Tier.IDLE
    return Tier.DRAINING if model.state is State.DRAINING else Tier.BUSY


def is_idle(model: Model) -> bool:
    return tier(model) <= Tier.IDLE


def evictable(table: Table) -> list[Model]:
    """A pinned worker counts only when it is leaving anyway."""
    workers = table.live_workers().items()
    return [model for model, worker in workers if model.name not in table.pins or worker.is_leaving_for_good]


def evictable_from(table: Table, waiter: Waiter, victim: Model, rival: Waiter | None) -> float:
    """The one test for every drain and stop for a waiter. `rival` is the victim's own wait, if it is held up."""
    if victim is waiter.model:
        return math.inf
    if waiter.purpose is Purpose.HELD_UP:
        # Of two that need each other's room, the earlier wins. Their order has allowed for priority.
        if rival:
            return -math.inf if waiter.order < rival.order else math.inf
        # The later is no longer held up once it has begun to give way, and that must not end its drain.
        if victim.state is State.DRAINING and victim in table.blockers.get(waiter.model, ()):
            return -math.inf
    elif waiter.purpose is not Purpose.LOAD and (victim.queue or not is_idle(victim)):
        return math.inf
    return _outwaits_higher_work_at(waiter, victim)


def _outwaits_higher_work_at(waiter: Waiter, victim: Model) -> float:
    """Higher work keeps its model until the waiter's standing has risen to match it."""
    worker, priority, latest = victim.worker, waiter.priority, -math.inf
    assert worker
    for higher in () if worker.is_leaving_for_good else ABOVE[priority]:
        matches_at = waiter.since + (priority - higher) * waiter.model.ageing_step_seconds
        if victim.has_work(higher):
            return max(latest, matches_at)  # it matches the rest sooner
        if priority is Priority.LOW:
            latest = max(latest, min(matches_at, worker.work.last_ended_at[higher] + JUST_USED_SECONDS))
    return latest


def outranks(waiter: Waiter, victim: Model) -> bool:
    """Whether the victim has work, and all of it is of a lower priority than the waiter's."""
    for priority in PRIORITIES.values():
        if victim.has_work(priority):
            return waiter.priority < priority
    return False


def claims_at(table: Table, waiter: Waiter, chosen: list[Model], held_up: Container[Model]) -> float:
    """From then on, the room of these victims is kept for the waiter."""
    busy = [victim for victim in chosen if not is_idle(victim)]
    if not busy:
        return -math.inf
    is_held_up = waiter.purpose is Purpose.HELD_UP
    # Two workers that wait for each other would both stand still through `fair_wait`.
    is_due = all(outranks(waiter, victim) or (is_held_up and victim in held_up) for victim in busy)
    seconds = 0.0 if is_due else _fair_wait(table, waiter, busy)
    return waiter.fair_wait_from + max(seconds, SHORTEST_GROWTH_WAIT_SECONDS * is_held_up)


def serves_backlog_until(table: Table, waiter: Waiter, victim: Model) -> float:
    """A victim that was loaded a moment ago goes on with its queue, to make that load worth its while."""
    worker = victim.worker
    if worker is None or victim.state is not State.READY or not victim.queue or outranks(waiter, victim):
        return -math.inf
    seconds, profile = _fair_wait(table, waiter, [victim]), waiter.model.profile
    if len(waiter.model.queue) > profile.max_concurrency:
        worthwhile = LOADS_PER_BACKLOG * (worker.ready_at - worker.started_at)
        seconds = max(seconds, min(worthwhile, profile.queue_timeout_seconds / 2))
    return worker.ready_at + seconds


def _fair_wait(table: Table, waiter: Waiter, busy: list[Model]) -> float:
    seconds, profile = table.limits.fair_wait_seconds, waiter.model.profile
    if seconds is None:
        both_loads = profile.load_seconds + max(victim.profile.load_seconds for victim in busy)
        seconds = max(SHORTEST_FAIR_WAIT_SECONDS, both_loads)
    return min(seconds, profile.queue_timeout_seconds / 2)


class Chooser:
    """Chooses among victims, given what each would free."""

    def __init__(self, table: Table, demand: Demand, sizes: Mapping[Model, int]) -> None:
        self._table, self._demand, self._sizes = table, demand, sizes
        self._choices: dict[tuple[object, ...], list[Model] | None] = {}

    def cheapest(self, models: Sequence[Model], need: Need) -> list[Model] | None:
        """Victims from the lowest tiers that suffice, or None if all of them don't.

        Those already draining come before other busy ones. Otherwise the choice could hop from one busy worker to
        another, and none would ever finish its drain.
        """
        # The waiters of a long line ask the same question one after another.
        question = (need.slots, max(0, need.size_bytes), *models, *map(self._sizes.get, models))
        if question not in self._choices:
            self._choices[question] = self._cheapest(models, need)
        return self._choices[question]

    def _cheapest(self, models: Sequence[Model], need: Need) -> list[Model] | None:
        tiers = {model: tier(model) for model in models}
        for highest in sorted({Tier.PREFETCHED, *tiers.values()}):
            among = [model for model in models if tiers[model] <= highest]
            if len(among) >= need.slots and sum(self._sizes[model] for model in among) >= need.size_bytes:
                guesses = [self._candidate(model) for model in among if tiers[model] is Tier.PREFETCHED]
                others = [self._candidate(model) for model in among if tiers[model] is not Tier.PREFETCHED]
                # The policy chooses as if the guesses had never been loaded, so a guess costs no other model its place.
                rest = Need(need.slots - len(guesses), need.size_bytes - sum(each.charged_bytes for each in guesses))
                chosen = [] if rest.is_nothing else POLICIES[self._table.limits.policy](others, rest)
                return self._models(take_in_order(chosen + guesses, need) if guesses else chosen)
        return None

    def idle(self, models: Sequence[Model], size_bytes: float) -> list[Model]:
        """Idle victims that free this much, or all of them if they can't."""
        idle = list(filter(is_idle, models))
        chosen = self.cheapest(idle, Need(0, size_bytes))
        return idle if chosen is None else chosen

    def in_order(self, models: Sequence[Model], need: Need) -> list[Model] | None:
        candidates = list(map(self._candidate, models))
        return self._models(take_in_order(candidates, need)) if need.met_by(candidates) else None

    def _models(self, candidates: list[Candidate]) -> list[Model]:
        return [self._table.models[each.name] for each in candidates]

    def _candidate(self, model: Model) -> Candidate:
        return Candidate(
            name=model.name,
            charged_bytes=self._sizes[model],
            busy=not is_idle(model),
            last_used_at=self._table.workers[model].work.last_used_at,
            load_seconds=model.profile.load_seconds,
            recent_use=self._demand.estimate(model),
        )
