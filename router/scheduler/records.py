"""The scheduler's state. Anyone may read it, and only the owner that is named here changes a piece of it."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from router.scheduler.commands import Allow, Cause
from router.scheduler.events import Limits, Profile
from router.scheduler.queue import Queue, Ticket
from router.scheduler.states import Priority, State

AGEING_STEP_SECONDS = 30.0
# A worker that has just gone idle is about to give back its growth, and gets this long to do so.
REST_SECONDS = 3.0


@dataclass(slots=True, eq=False)
class Growth:
    """A worker's request for a larger charge, from its first `Wants` until it rests. The ledger's."""

    resting_bytes: int  # its charge before that, without its cache
    wanted_bytes: int = 0
    least_bytes: int = 0
    waiting: int = 0  # its requests that wait for memory
    all_wait: bool = False  # those were all that it had when it asked
    waiting_since: float = 0.0
    has_made_way: bool = False  # it gave up memory for another, and can use none until it has its least
    emptied_at: float = math.inf  # from then on, making way has freed all that it will
    first_lease: int | None = None  # while it holds this one, it goes before older requests


@dataclass(slots=True, eq=False)
class Charge:
    """The memory that a process is counted as holding. The ledger's."""

    allowed_bytes: int  # its expected size at first, and then what it was granted
    measured_bytes: int = 0
    cached_bytes: int = 0  # what `Shed` would free of it
    shed_at: float = math.inf  # when it was sent a `Shed` that it has yet to answer
    growth: Growth | None = None
    told: Allow | None = None  # the last answer, so that only a change is sent

    @property
    def total_bytes(self) -> int:
        return max(self.allowed_bytes, self.measured_bytes)

    @property
    def firm_bytes(self) -> int:
        """Without its cache."""
        return max(self.allowed_bytes, self.measured_bytes) - self.cached_bytes

    @property
    def lasting_bytes(self) -> int:
        """Without its cache, and without the growth that it will give back when it rests."""
        return min(self.growth.resting_bytes, self.firm_bytes) if self.growth else self.firm_bytes


@dataclass(slots=True, eq=False)
class Work:
    """What a worker runs and has run. It belongs to `requests`."""

    last_used_at: float
    leases: dict[int, Ticket] = field(default_factory=dict)  # the longest held first
    running: list[int] = field(default_factory=lambda: [0] * len(Priority))  # leases, by priority
    last_ended_at: list[float] = field(default_factory=lambda: [-math.inf] * len(Priority))
    keep_alive_seconds: float | None = None


@dataclass(frozen=True)
class Departure:
    """A worker is on its way out. Unless that is final, it stays once nobody needs its room."""

    cause: Cause
    since: float
    final: bool


@dataclass(slots=True, eq=False)
class Worker:
    """The lifecycle's, apart from its charge and its work."""

    id: int
    revision: str
    started_at: float
    charge: Charge
    work: Work
    prefetched: bool = False  # and nobody has asked for it since
    ready_at: float = math.inf
    is_broken: bool = False  # it has hung or died
    departure: Departure | None = None

    @property
    def is_leaving_for_good(self) -> bool:
        return self.departure is not None and self.departure.final


@dataclass(slots=True, eq=False)
class Spare:
    """It belongs to `spares`, apart from its charge."""

    id: int
    charge: Charge
    only_for: str | None  # the one model that it was started for, if imports for all didn't fit
    warmed_for: set[str] = field(default_factory=set)
    is_warm: bool = False
    is_stopping: bool = False


class Purpose(Enum):
    LOAD = auto()  # for a request, a wish or a pin
    PRELOAD = auto()
    PREFETCH = auto()
    GROWTH = auto()  # of a worker that gets by meanwhile
    HELD_UP = auto()  # growth, without which a worker can do nothing


@dataclass(frozen=True, slots=True, eq=False)
class Waiter:
    """A model that needs room, to load or to grow."""

    model: "Model"
    purpose: Purpose
    priority: Priority
    since: float  # its standing rises from then
    fair_wait_from: float
    order: tuple[float, int] = (math.inf, 0)  # the smaller goes first


class Intent(Enum):
    """What the operator has said about loading a model, apart from requests and pins."""

    NONE = auto()
    PRELOAD = auto()
    WISH = auto()
    ONLY_IF_ASKED = auto()  # it was unloaded, or its prefetch failed, so it is not prefetched


@dataclass(frozen=True)
class Backoff:
    failures: int = 0
    until: float = -math.inf
    refuses: bool = False  # after a failed start, new requests aren't kept waiting until the next attempt

    def after_failure(self, now: float, refuses: bool = False) -> "Backoff":
        return Backoff(self.failures + 1, now + min(60.0, 2.0 ** min(self.failures, 16)), refuses)


@dataclass(slots=True, eq=False)
class Model:
    """It has one worker at most, so a replacement always waits for the old one's exit."""

    # The lifecycle's:
    name: str
    profile: Profile
    state: State = State.UNLOADED
    worker: Worker | None = None
    intent: Intent = Intent.NONE
    removed: bool = False  # it has left the registry, and is kept until its worker has gone
    check_began_at: float | None = None  # while a `Check` is unanswered
    checked_at: float = -math.inf
    backoff: Backoff = Backoff()
    error: str | None = None
    oversize_bytes: int = 0  # what it measured at readiness, if that was too much
    # Those of `requests`:
    queue: Queue = field(default_factory=Queue)
    waiter: Waiter | None = None  # while it is in the line
    headway_at: float = -math.inf  # when its queue last came nearer to being served
    # The forecast's:
    visits: float = 0.0
    last_visit: int = 0
    # The agenda's:
    wake_at: float = math.inf

    @property
    def ageing_step_seconds(self) -> float:
        """How long it takes to rise by one priority. Low work reaches the top within half of its timeout."""
        return min(AGEING_STEP_SECONDS, self.profile.queue_timeout_seconds / 4)

    @property
    def idle_ttl_seconds(self) -> float:
        if self.profile.pinned:
            return math.inf
        keep_alive = self.worker.work.keep_alive_seconds if self.worker else None
        return self.profile.idle_ttl_seconds if keep_alive is None else keep_alive

    def has_work(self, priority: Priority) -> bool:
        return bool((self.worker and self.worker.work.running[priority]) or self.queue.count(priority))

    def place_in_line(self, priority: Priority, asked_at: float) -> float:
        """The time at which its standing is high, so that ageing never has to reorder the line."""
        return asked_at + priority * self.ageing_step_seconds


@dataclass(slots=True, eq=False)
class Table:
    # The core's:
    limits: Limits
    now: float = 0.0
    shutdown_at: float | None = None  # the deadline, once a shutdown has begun
    blockers: dict[Model, list[Model]] = field(default_factory=dict)  # as in the last plan
    draining_since: dict[Model, float] = field(default_factory=dict)  # as in the last plan
    # The lifecycle's:
    models: dict[str, Model] = field(default_factory=dict)
    workers: dict[Model, Worker] = field(default_factory=dict)
    pins: dict[str, Model] = field(default_factory=dict)  # without those that an operator has unloaded
    last_evicted: Model | None = None  # the last that went to make room
    # Those of `requests`:
    tickets: dict[int, tuple[Ticket, Model]] = field(default_factory=dict)
    line: list[Waiter] = field(default_factory=list)  # in order
    # Those of `spares`:
    spares: dict[int, Spare] = field(default_factory=dict)

    @property
    def charged_bytes(self) -> int:
        return sum(process.charge.total_bytes for process in self.processes())

    @property
    def measured_bytes(self) -> int:
        return sum(process.charge.measured_bytes for process in self.processes())

    def processes(self) -> list[Worker | Spare]:
        return [*self.workers.values(), *self.spares.values()]

    def live_workers(self) -> dict[Model, Worker]:
        return {model: worker for model, worker in self.workers.items() if model.state is not State.STOPPING}

    def live_spares(self) -> list[Spare]:
        return [spare for spare in self.spares.values() if not spare.is_stopping]

    def rests_by(self, model: Model, worker: Worker) -> float:
        """When an idle worker will have given back its growth. Nothing is evicted for that room before then."""
        is_idle = not worker.work.leases and model.state in (State.READY, State.DRAINING)
        has_grown = is_idle and worker.charge.lasting_bytes < worker.charge.firm_bytes
        return worker.work.last_used_at + REST_SECONDS if has_grown else -math.inf

    def pinned_bytes(self, model: Model) -> int:
        """What its pin keeps of the budget for good. The estimate for one that loads doesn't count."""
        if model.name not in self.pins:
            return 0
        worker = None if model.state is State.LOADING else model.worker
        return worker.charge.lasting_bytes if worker else model.profile.least_bytes

    def bytes_beside_pins(self, model: Model) -> float:
        """What the other pinned models leave of the budget."""
        left_bytes = self.limits.budget_bytes
        for pin in self.pins.values():
            if pin is not model:
                left_bytes -= self.pinned_bytes(pin)
        return left_bytes

    def most_bytes(self, model: Model) -> float:
        """The most that this model could ever get."""
        return min(model.profile.limit_bytes, self.bytes_beside_pins(model))
