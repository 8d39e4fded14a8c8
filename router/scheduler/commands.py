"""What the scheduler asks for."""

from dataclasses import dataclass

from router.scheduler.states import Reason, State


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str
    message: str
    retry_after_seconds: float | None = None


@dataclass(frozen=True)
class Cause:
    reason: Reason
    detail: str = ""


@dataclass(slots=True)
class Grant:
    ticket: int
    worker: int


@dataclass(frozen=True)
class Reject:
    ticket: int
    refusal: Refusal


@dataclass(frozen=True)
class Cut:
    """End a request that holds a lease."""

    ticket: int
    refusal: Refusal


@dataclass(frozen=True)
class Fetch:
    model: str


@dataclass(frozen=True)
class Check:
    """Something is about to be evicted for this model: see that it can still load, and answer with `Checked`."""

    model: str


@dataclass(frozen=True)
class Start:
    """Load a model, in the spare of this id if there is one, or else in a new process."""

    worker: int
    model: str
    expected_bytes: int
    prefetch: bool = False  # nobody has asked for it yet


@dataclass(frozen=True)
class StartSpare:
    worker: int
    model: str | None = None  # if room is short, it imports for this model alone


@dataclass(frozen=True)
class Warm:
    """This model is next, or is likely to be: the spare imports for it first."""

    worker: int
    model: str


@dataclass(frozen=True)
class Stop:
    worker: int
    cause: Cause
    idle_seconds: float = 0.0
    save_prompts: bool = False


@dataclass(frozen=True)
class Allow:
    """The answer to each `Wants` and `Rests`, sent again whenever it changes."""

    worker: int
    size_bytes: int  # what it may hold
    most_bytes: int | None  # the most that it could ever get; None for no limit
    coming: bool = False  # room is being freed for it
    make_way: bool = False  # it is to hand back or set aside the requests that wait for memory


@dataclass(frozen=True)
class Shed:
    """The worker is to free this much of its cache, and to answer with a lower `Wants` or `Rests`."""

    worker: int
    size_bytes: int


@dataclass(frozen=True)
class Guessed:
    """A prefetched model got its first request, or was stopped without one."""

    model: str
    used: bool


@dataclass(frozen=True)
class Changed:
    model: str
    state: State


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class WakeAt:
    """Send a `Tick` at this time, in place of any that was asked for before."""

    time: float


Command = (
    Grant
    | Reject
    | Cut
    | Fetch
    | Check
    | Start
    | StartSpare
    | Warm
    | Stop
    | Allow
    | Shed
    | Guessed
    | Changed
    | Notice
    | WakeAt
)
