"""The log of requests that were refused or cut: a line for each model and cause, however many requests there are."""

import logging
import math
from collections import Counter

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0
# The journal has these failures already, and their model's name may be one that a client made up.
_LOGGED_ELSEWHERE = ("load_failed", "model_not_found")
_MOST_LINES = 100


class TurnedAway:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._logged_at = -math.inf

    def count(self, model: str, stage: str, code: str) -> None:
        """`stage` is "new", "queued" or "running"."""
        if code not in _LOGGED_ELSEWHERE:
            is_listed = (model, stage, code) in self._counts or len(self._counts) < _MOST_LINES
            self._counts[model if is_listed else "other models", stage, code] += 1

    def log(self, now: float) -> None:
        if self._counts and now - self._logged_at >= INTERVAL_SECONDS:
            self._logged_at = now
            self.flush()

    def flush(self) -> None:
        counts, self._counts = self._counts, Counter()
        for (model, stage, code), count in counts.items():
            verb = "cut" if stage == "running" else "turned away"
            log.warning("%s %d %s request%s for %s (%s)", verb, count, stage, "s" * (count != 1), model, code)
