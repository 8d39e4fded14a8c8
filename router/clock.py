"""The time that deadlines are measured in."""

import time

# The monitor reads the clock every second, so a longer gap means that the router wasn't running.
LONGEST_GAP_SECONDS = 5.0


class Clock:
    """Stands still while the machine sleeps or the router is suspended, so that no worker is blamed for that time."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._skipped = 0.0

    def now(self) -> float:
        current = time.monotonic()
        if current - self._last > LONGEST_GAP_SECONDS:
            self._skipped += current - self._last
        self._last = current
        return current - self._skipped
