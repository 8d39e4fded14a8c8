"""What has happened, told once to the log, the metrics and the status page.

A `Report` is only counted, since those come too often to be logged or kept.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from router import tasks

log = logging.getLogger("router")

HAPPENINGS_KEPT = 500


class What(StrEnum):
    DOWNLOADED = "downloaded"
    LOADING = "loading"
    PREFETCHING = "prefetching"
    LOADED = "loaded"
    LOAD_FAILED = "load_failed"
    EVICTED = "evicted"
    CRASHED = "crashed"
    STOPPED = "stopped"
    KILLED = "killed"
    RELOADED = "reloaded"
    RELOAD_FAILED = "reload_failed"
    NOTICE = "notice"


_WARNINGS = {What.LOAD_FAILED, What.CRASHED, What.KILLED, What.RELOAD_FAILED, What.NOTICE}


@dataclass(frozen=True)
class Happening:
    type: What
    message: str
    model: str | None = None
    reason: str | None = None
    size_bytes: int | None = None
    seconds: float | None = None
    drain_seconds: float | None = None
    id: int = field(default_factory=itertools.count(1).__next__)
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    generation_seconds: float = 0.0
    audio_seconds: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(frozen=True)
class Used:
    """What a request to a model has used. A built-in worker tells it even after the client has left."""

    model: str
    key_id: str
    call: int
    usage: Usage


@dataclass(frozen=True)
class StoreUsed:
    model: str
    event: str  # "save", "hit" or "miss"


@dataclass(frozen=True)
class GuessSettled:
    """A prefetched model has had its first request, or has gone without one."""

    model: str
    used: bool


Report = Used | StoreUsed | GuessSettled


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Happening] = deque(maxlen=HAPPENINGS_KEPT)
        self.listeners: list[Callable[[Happening], None]] = []

    def record(self, happening: Happening) -> None:
        self.recent.append(happening)
        level = logging.WARNING if happening.type in _WARNINGS else logging.INFO
        log.log(level, "%s", happening.message, extra={"fields": happening})
        for listener in self.listeners:
            with tasks.logging_errors("telling of a happening"):
                listener(happening)
