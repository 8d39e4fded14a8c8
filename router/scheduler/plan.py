"""What the planner decides. Nothing happens until the core hands it to the owners."""

import math
from dataclasses import dataclass, field

from router.scheduler.commands import Cause
from router.scheduler.records import Model, Spare
from router.scheduler.states import Reason


@dataclass(frozen=True)
class Load:
    model: Model
    size_bytes: int
    spare: Spare | None
    is_guess: bool


@dataclass(slots=True, eq=False)
class Plan:
    now: float
    # Moves. Each may change what is best, so a plan that has any is followed by another.
    checks: list[Model] = field(default_factory=list)
    drains: list[tuple[Model, Cause]] = field(default_factory=list)
    needless_drains: list[Model] = field(default_factory=list)
    stops: list[tuple[Model, Cause]] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    unfit: list[Model] = field(default_factory=list)  # the pins or the limits changed after they joined the line
    dropped_preloads: list[Model] = field(default_factory=list)
    put_first: list[Model] = field(default_factory=list)
    spare_stops: list[tuple[Spare, Reason]] = field(default_factory=list)
    spare_starts: list[str | None] = field(default_factory=list)  # each for one model, or for all
    # What workers are told, once a plan has no moves left.
    grants: dict[Model, int] = field(default_factory=dict)  # the new allowance
    sheds: dict[Model, int] = field(default_factory=dict)
    promised: set[Model] = field(default_factory=set)  # room is being freed for their growth
    making_way: set[Model] = field(default_factory=set)  # for another's growth, with all that they hold
    handing_back: set[Model] = field(default_factory=set)  # the requests that they haven't begun
    warm_for: Model | None = None  # what the first spare is to import for
    # For later plans and for the status.
    evicted_for_pressure: Model | None = None
    blockers: dict[Model, list[Model]] = field(default_factory=dict)  # whose room each waiter needs
    draining_since: dict[Model, float] = field(default_factory=dict)  # when each waiter's victims began to drain
    is_contended: bool = False  # any request's arrival or end may change the plan
    good_until: float = math.inf

    @property
    def has_moves(self) -> bool:
        for_workers = self.checks or self.drains or self.needless_drains or self.stops or self.put_first
        for_loads = self.loads or self.unfit or self.dropped_preloads
        return bool(for_workers or for_loads or self.spare_stops or self.spare_starts)

    def awaits(self, time: float) -> bool:
        """Have the plan made again at `time`. Returns False if that time has come."""
        if self.now < time < self.good_until:
            self.good_until = time
        return time > self.now
