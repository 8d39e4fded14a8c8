"""What the scheduler is told."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from router.memory.readings import SystemMemory


@dataclass(frozen=True)
class Limits:
    max_resident: float = math.inf
    budget_bytes: float = math.inf
    pressure_threshold_bytes: float = math.inf
    policy: str = "lru"
    fair_wait_seconds: float | None = None  # None: the two load times added
    spares: int = 0
    prefetch: str = "free"  # "free", "swap" or "off"


@dataclass(frozen=True)
class Profile:
    """All that the scheduler knows about a model before it runs."""

    name: str
    revision: str = ""  # a worker of another revision is replaced
    fetched: bool = True
    expected_bytes: int | None = None
    least_bytes: int = 0  # it surely needs this much, whereas `expected_bytes` may be a guess or a peak
    declared: bool = False
    limit_bytes: float = math.inf
    load_seconds: float = 1.0
    pinned: bool = False
    preload: bool = False
    uses_spare: bool = False
    idle_ttl_seconds: float = math.inf
    max_concurrency: float = math.inf
    max_queue: int = 1024
    queue_timeout_seconds: float = 600.0
    load_timeout_seconds: float = 300.0
    drain_timeout_seconds: float = math.inf
    priority: str = "normal"  # of a request that states none


@dataclass(frozen=True)
class Configured:
    profiles: tuple[Profile, ...] = ()  # new or changed
    removed: tuple[str, ...] = ()
    limits: Limits | None = None


# The two events of every request aren't frozen, which would double the cost of making them.
@dataclass(slots=True)
class Arrived:
    ticket: int  # larger than every earlier one
    model: str
    label: str = "a request"
    keep_alive_seconds: float | None = None
    uncapped: bool = False  # not held back by max_concurrency
    priority: str | None = None  # "high", "normal" or "low"; None takes the model's
    key: str = ""  # tells one client from another, and is never shown
    waited_seconds: float = 0.0  # for a request that is queued again, so that it keeps its standing
    request_id: str = ""  # for the log


@dataclass(slots=True)
class Left:
    """The request has ended, whether it was waiting or held a lease."""

    ticket: int


@dataclass(frozen=True)
class Fetched:
    model: str
    error: str | None = None
    status: int = 502  # of the refusal for that error
    code: str = "load_failed"


@dataclass(frozen=True)
class Checked:
    """The answer to `Check`. With an error, the model's waiters are refused and nothing is evicted."""

    model: str
    error: str | None = None


@dataclass(frozen=True)
class Warmed:
    """A spare has done its imports."""

    worker: int


@dataclass(frozen=True)
class Ready:
    worker: int
    measured_bytes: int = 0


@dataclass(frozen=True)
class Wants:
    """A worker would like to be charged this much in all. It replaces its last `Wants` or `Rests`."""

    worker: int
    size_bytes: int
    least_bytes: int  # what it can't go on without
    waiting: int = 0  # how many of its requests are held up for lack of memory
    cached_bytes: int = 0  # the part of its size that it would free on `Shed`


@dataclass(frozen=True)
class Rests:
    """A worker is idle at this size, and gives up the rest of its charge."""

    worker: int
    size_bytes: int
    cached_bytes: int = 0


@dataclass(frozen=True)
class Died:
    """The worker failed to start, or crashed. What is left of its tree is still to be stopped."""

    worker: int
    cause: str


@dataclass(frozen=True)
class Hung:
    """The worker lives but no longer answers."""

    worker: int
    cause: str


@dataclass(frozen=True)
class Exited:
    """The worker's whole tree has gone, after a `Stop`."""

    worker: int


@dataclass(frozen=True)
class Sampled:
    worker_bytes: Mapping[int, int]
    system: SystemMemory | None = None


@dataclass(frozen=True)
class Wish:
    """An operator wants the model loaded. That stands until it is, until the load fails, or until `Unload`."""

    model: str


@dataclass(frozen=True)
class Unload:
    model: str
    force: bool = False


@dataclass(frozen=True)
class Shutdown:
    """No new request is admitted. Those that wait or run have this long."""

    timeout_seconds: float


@dataclass(frozen=True)
class Tick:
    pass


ProcessEvent = Warmed | Ready | Wants | Rests | Died | Hung | Exited
Event = Configured | Arrived | Left | Fetched | Checked | ProcessEvent | Sampled | Wish | Unload | Shutdown | Tick
