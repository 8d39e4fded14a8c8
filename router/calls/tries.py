"""How long a request that no worker has begun goes on being tried. It looks at no clock."""

import math

from router.errors import ApiError
from router.units import format_duration

MOST_WORKERS_TRIED = 3
# A worker may hand requests back for a moment after its drain was called off. A longer pause would let others overtake.
HANDED_BACK_PAUSE_SECONDS = 0.05


class Tries:
    def __init__(self) -> None:
        self._lost_workers: set[int] = set()
        self._handed_back_since = math.inf

    def may_follow(self, worker_id: int) -> bool:
        """This worker is lost. The request may be the reason, so only a few get it."""
        self._lost_workers.add(worker_id)
        return len(self._lost_workers) < MOST_WORKERS_TRIED

    def note_headway(self) -> None:
        """An earlier request has been answered. Only so many are earlier, so no request is tried without end."""
        self._handed_back_since = math.inf

    def note_hand_back(self, name: str, lost_worker: int | None, timeout_seconds: float, now: float) -> None:
        """Raises ApiError if that was the last try. A worker that only makes room for another model isn't lost."""
        self._handed_back_since = min(self._handed_back_since, now)
        if now - self._handed_back_since >= timeout_seconds:
            message = f"Waited {format_duration(timeout_seconds)} (queue_timeout) for {name!r}: it is short of memory."
            raise ApiError(503, "queue_timeout", message) from None
        if lost_worker is not None and not self.may_follow(lost_worker):
            problem = f"{name!r} had no memory for this request, however often it was tried."
            raise ApiError(503, "handed_back", f"{problem} Send less at once, or raise memory_budget.") from None
