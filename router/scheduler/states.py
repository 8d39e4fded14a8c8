"""A model's states, and why a worker is evicted."""

from enum import StrEnum


class State(StrEnum):
    UNLOADED = "unloaded"
    DOWNLOADING = "downloading"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    FAILED = "failed"


TRANSITIONS = {
    State.UNLOADED: {State.DOWNLOADING, State.LOADING},
    State.DOWNLOADING: {State.UNLOADED, State.FAILED},
    State.LOADING: {State.READY, State.STOPPING},
    State.READY: {State.DRAINING, State.STOPPING},
    State.DRAINING: {State.READY, State.STOPPING},
    State.STOPPING: {State.UNLOADED, State.FAILED},
    State.FAILED: {State.UNLOADED, State.DOWNLOADING, State.LOADING},
}


PRIORITIES = ("high", "normal", "low")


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
