"""What the scheduler keeps about each model, each worker, and each waiter for room."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from router.scheduler.commands import Allow, Cause
from router.scheduler.demand import Use
from router.scheduler.events import Checked, Fetched, Profile, Unload
from router.scheduler.queue import Queue, Ticket
from router.scheduler.states import Priority, State

AGEING_STEP_SECONDS = 30.0


class Condition(Enum):
    """What the pool last said of a process."""

    STARTING = auto()
    UP = auto()  # a worker is ready, or a spare has done its imports
    HUNG = auto()
    DEAD = auto()
    GONE = auto()


class Intent(Enum):
    """What the operator has said about loading a model, apart from requests and pins."""

    NONE = auto()
    PRELOAD = auto()
    WISH = auto()
    ONLY_IF_ASKED = auto()  # it was unloaded, or its prefetch failed, so it is not prefetched


class Purpose(Enum):
    LOAD = auto()  # for a request, a wish or a pin
    GROWTH = auto()
    PRELOAD = auto()
    PREFETCH = auto()


@dataclass(frozen=True)
class Departure:
    """A worker is on its way out. Unless that is final, it stays once nobody needs its room."""

    cause: Cause
    since: float
    final: bool


@dataclass(frozen=True)
class Backoff:
    failures: int = 0
    until: float = -math.inf
    refuses: bool = False  # after a failed start, new requests aren't kept waiting until the next attempt

    def after_failure(self, now: float, refuses: bool = False) -> "Backoff":
        return Backoff(self.failures + 1, now + min(60.0, 2.0 ** min(self.failures, 16)), refuses)


@dataclass(slots=True, eq=False)
class Waiter:
    """A model that needs room, to load or to grow."""

    row: "Row"
    purpose: Purpose
    priority: Priority
    since: float  # its standing rises from then; for a worker that grows, only while it is held up
    fair_wait_from: float
    order: tuple[float, int] = (math.inf, 0)  # the smaller goes first
    drains_from: float = -math.inf  # when its victims began to drain; stale if before `fair_wait_from`
    blockers: tuple["Row", ...] = ()  # the workers whose room it was last found to need
    is_held_up: bool = False  # it is a worker that can do nothing until it has grown


@dataclass(slots=True, eq=False)
class Growth:
    """A worker's request for a larger charge, from its first `Wants` until it rests."""

    resting_bytes: int  # what it was allowed before that, to which it will return
    wanted_bytes: int = 0
    least_bytes: int = 0
    waiting: int = 0  # requests that are held up for lack of memory
    waiting_since: float = 0.0  # or since it was last granted more
    leases: int = 0  # how many it held when it last asked
    waiter: Waiter | None = None  # while its charge is short of what it wants


@dataclass(slots=True, eq=False)
class ProcessRecord:
    """What workers and spares have in common."""

    id: int
    allowed_bytes: int  # its expected size at first, and then what it was granted
    measured_bytes: int = 0
    condition: Condition = Condition.STARTING
    trouble: str = ""  # why it hangs or died
    departure: Departure | None = None

    @property
    def charged_bytes(self) -> int:
        return max(self.allowed_bytes, self.measured_bytes)


@dataclass(slots=True, eq=False)
class SpareRecord(ProcessRecord):
    only_for: str | None = None  # the one model that it was started for, if it had no room to import for all
    warmed_for: set[str] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class WorkerRecord(ProcessRecord):
    revision: str = ""
    started_at: float = 0.0
    ready_at: float = math.inf
    last_used_at: float = 0.0
    keep_alive_seconds: float | None = None
    leases: dict[int, Ticket] = field(default_factory=dict)  # the longest held first
    running: list[int] = field(default_factory=lambda: [0] * len(Priority))  # leases, by priority
    last_ended_at: list[float] = field(default_factory=lambda: [-math.inf] * len(Priority))
    prefetched: bool = False  # and nobody has asked for it since
    growth: Growth | None = None
    told: Allow | None = None  # the last answer, so that only a change is sent
    cached_bytes: int = 0  # of its charge, what `Shed` would free
    shed_at: float = math.inf  # when it was sent a `Shed` that it hasn't answered

    @property
    def firm_bytes(self) -> int:
        return self.charged_bytes - self.cached_bytes

    @property
    def lasting_bytes(self) -> int:
        """Its charge, without its cache and the growth that it will give back when it rests."""
        return min(self.growth.resting_bytes, self.firm_bytes) if self.growth else self.firm_bytes

    @property
    def held_up_waiter(self) -> Waiter | None:
        waiter = self.growth.waiter if self.growth else None
        return waiter if waiter and waiter.is_held_up else None

    @property
    def is_leaving_for_good(self) -> bool:
        return self.departure is not None and self.departure.final


@dataclass(slots=True, eq=False)
class Row:
    """A model. It has one worker at most, so a replacement always waits for the old one's exit."""

    profile: Profile
    state: State = State.UNLOADED
    worker: WorkerRecord | None = None
    queue: Queue = field(default_factory=Queue)
    waiter: Waiter | None = None  # while it is in the line
    intent: Intent = Intent.NONE
    removed: bool = False  # it has left the registry, and is kept until its worker has gone
    news: Fetched | Checked | Unload | None = None  # recorded by an event, for the pass to act on
    check_began_at: float | None = None  # while a `Check` is unanswered
    checked_at: float = -math.inf
    timeouts_from: float = -math.inf  # its own download and load don't count as waiting for room
    backoff: Backoff = Backoff()
    error: str | None = None
    oversize_bytes: int = 0  # what it measured at readiness, if that was too much
    use: Use = field(default_factory=Use)
    wake_at: float = math.inf

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def ageing_step_seconds(self) -> float:
        """How long it takes to rise by one priority. Low work reaches the top within half of its timeout."""
        return min(AGEING_STEP_SECONDS, self.profile.queue_timeout_seconds / 4)

    @property
    def idle_ttl_seconds(self) -> float:
        if self.profile.pinned:
            return math.inf
        keep_alive = self.worker.keep_alive_seconds if self.worker else None
        return self.profile.idle_ttl_seconds if keep_alive is None else keep_alive

    def has_work(self, priority: Priority) -> bool:
        return bool((self.worker and self.worker.running[priority]) or self.queue.count(priority))
