"""What became of each call: one line in the log, and a place among the recent ones. No text of a prompt or answer."""

import itertools
import json
import logging
import random
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
ID_PATTERN = r"[A-Za-z0-9_.:/+=@-]{1,128}"
KEPT_FOR_A_KEY = 100
# For each key, and for those who have none: so many failures are logged at once, and then one a second.
FAILURES_AT_ONCE = 200
LONGEST_TEXT = 200

_ID = re.compile(ID_PATTERN)
_PLAIN = re.compile(r"[A-Za-z0-9_.:/+@-]+")
_TIMES = ("queue", "download", "load", "first_byte", "total", "audio")


def request_id(offered: str = "") -> str:
    return offered if offered and _ID.fullmatch(offered) else f"{random.getrandbits(64):016x}"


@dataclass(slots=True)
class Record:
    request_id: str
    route: str
    status: int
    code: str | None = None
    key: str | None = None  # its name
    model: str | None = None
    alias: str | None = None
    queue_seconds: float | None = None
    download_seconds: float | None = None
    load_seconds: float | None = None
    first_byte_seconds: float | None = None
    total_seconds: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    audio_seconds: float | None = None
    serial: int = field(default_factory=itertools.count(1).__next__)
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        line = f"request {self.request_id} status={self.status}"
        for name in ("code", "key", "model", "alias", "route"):
            if text := getattr(self, name):
                line += f" {name}={text if _PLAIN.fullmatch(text) else json.dumps(text)}"
        for name in _TIMES:
            if (seconds := getattr(self, f"{name}_seconds")) is not None:
                line += f" {name}={seconds:.3f}s"
        if self.prompt_tokens is not None:
            line += f" prompt={self.prompt_tokens} cached={self.cached_tokens} generated={self.generated_tokens}"
        return line


@dataclass
class _OfKey:
    recent: deque[Record] = field(default_factory=lambda: deque(maxlen=KEPT_FOR_A_KEY))
    failures_left: float = FAILURES_AT_ONCE
    counted_at: float = 0.0
    unlogged: int = 0


class Records:
    """Each key has its own share, so one that floods the router hides nothing of another's."""

    def __init__(self) -> None:
        self._by_key: dict[str, _OfKey] = {}

    def add(self, record: Record, key_id: str, *, is_listed: bool = True) -> None:
        own = self._by_key.get(key_id) or self._by_key.setdefault(key_id, _OfKey())
        record.route = record.route[:LONGEST_TEXT]
        if is_listed:
            own.recent.append(record)
        if record.status >= 400:
            now = time.monotonic()
            own.failures_left, own.counted_at = min(FAILURES_AT_ONCE, own.failures_left + now - own.counted_at), now
            if own.failures_left < 1:
                own.unlogged += 1
                return
            own.failures_left -= 1
            if own.unlogged:
                log.warning("%d failed requests of that key's, or of those with none, got no line", own.unlogged)
                own.unlogged = 0
        log.info("%s", record, extra={"fields": record})

    def since(self, serial: int) -> Iterator[tuple[str, Record]]:
        """With the id of each one's key, the oldest first."""
        found = [
            (key_id, record)
            for key_id, own in self._by_key.items()
            for record in itertools.takewhile(lambda each: each.serial > serial, reversed(own.recent))
        ]
        return iter(sorted(found, key=lambda pair: pair[1].serial))
