"""A model's states, a request's priorities, and why a worker is evicted."""

from enum import IntEnum, StrEnum


class State(StrEnum):
    UNLOADED = "unloaded"
    DOWNLOADING = "downloading"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    FAILED = "failed"


TRANSITIONS = {
    State.UNLOADED: {State.DOWNLOADING, State.LOADING, State.FAILED},
    State.DOWNLOADING: {State.UNLOADED, State.FAILED},
    State.LOADING: {State.READY, State.STOPPING},
    State.READY: {State.DRAINING, State.STOPPING},
    State.DRAINING: {State.READY, State.STOPPING},
    State.STOPPING: {State.UNLOADED, State.FAILED},
    State.FAILED: {State.UNLOADED, State.DOWNLOADING, State.LOADING},
}


class IllegalTransition(Exception):
    pass


class Reason(StrEnum):
    CAPACITY = "capacity"
    BUDGET = "budget"
    PRESSURE = "pressure"
    IDLE = "idle"
    LIMIT = "limit"
    MANUAL = "manual"
    RELOAD = "reload"
    # These two stop a worker without being evictions.
    FAILURE = "failure"
    SHUTDOWN = "shutdown"


class Priority(IntEnum):
    """The smaller value goes first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


PRIORITIES = {priority.name.lower(): priority for priority in Priority}
ABOVE = {priority: [other for other in Priority if other < priority] for priority in Priority}
