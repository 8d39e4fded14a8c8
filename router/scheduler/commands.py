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
class Start:
    """Load a model, in the spare of this id if there is one, or else in a new process."""

    worker: int
    model: str
    expected_bytes: int


@dataclass(frozen=True)
class StartSpare:
    worker: int


@dataclass(frozen=True)
class Warm:
    """This model is next: the spare can import for it while it waits for room."""

    worker: int
    model: str


@dataclass(frozen=True)
class Stop:
    worker: int
    cause: Cause
    idle_seconds: float = 0.0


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


Command = Grant | Reject | Cut | Fetch | Start | StartSpare | Warm | Stop | Changed | Notice | WakeAt
