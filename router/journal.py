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


@dataclass(frozen=True)
class TokensUsed:
    """One request to a built-in worker has ended."""

    model: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    generation_seconds: float


@dataclass(frozen=True)
class StoreUsed:
    model: str
    event: str  # "save", "hit" or "miss"


@dataclass(frozen=True)
class GuessSettled:
    """A prefetched model has had its first request, or has gone without one."""

    model: str
    used: bool


Report = TokensUsed | StoreUsed | GuessSettled


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Happening] = deque(maxlen=HAPPENINGS_KEPT)
        self.listeners: list[Callable[[Happening], None]] = []

    def record(self, happening: Happening) -> None:
        self.recent.append(happening)
        level = logging.WARNING if happening.type in _WARNINGS else logging.INFO
        log.log(level, "%s", happening.message, extra={"happening": happening})
        for listener in self.listeners:
            with tasks.logging_errors("telling of a happening"):
                listener(happening)
