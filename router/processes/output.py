"""What processes print: a bounded buffer, and a bounded share of the router's log."""

import itertools
import logging
import re
import time
from collections import deque

log = logging.getLogger("router.worker")

LINES_KEPT = 1000
LONGEST_LINE_BYTES = 2000
LOGGED_LINES_PER_SECOND = 200
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def readable(line: bytes) -> str:
    return _ESCAPES.sub("", line.decode(errors="replace"))


class Output:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: deque[bytes] = deque(maxlen=LINES_KEPT)
        self.count = 0
        self._second = 0
        self._seen_this_second = 0

    def add(self, lines: list[bytes]) -> None:
        kept = [line[:LONGEST_LINE_BYTES] for line in lines[-LINES_KEPT:]]
        self._lines += kept
        self.count += len(kept)
        if (second := int(time.monotonic())) != self._second:
            self._second, self._seen_this_second = second, 0
        allowance = LOGGED_LINES_PER_SECOND - self._seen_this_second
        self._seen_this_second += len(kept)
        for line in kept[: max(0, allowance)]:
            log.info("%s", readable(line), extra={"model": self._name})
        if 0 <= allowance < len(kept):
            log.info("(too much output; the rest of this second's is left out)", extra={"model": self._name})

    def since(self, count: int) -> list[str]:
        """The lines added after `self.count` was `count`, as far as they are still kept."""
        skipped = max(0, len(self._lines) - (self.count - count))
        return [readable(line) for line in itertools.islice(self._lines, skipped, None)]
