"""Whether the worker's charge covers the engine's next piece of work, and getting it to."""

import math
import time

import mlx.core as mx

from workers.runtime import limits
from workers.runtime.allowance import Allowance, Verdict
from workers.text.engine.prompts import PromptCache

# The charge is asked for in steps of this size, so that most tokens need no question.
STEP_BYTES = 16 * 2**20
# MLX may keep freed buffers for reuse: this much, or this share of the weights, and more if the charge has room.
POOL_BYTES = 16 * 2**20
POOL_SHARE = 1 / 32
ANSWER_SECONDS = 0.25  # how long work pauses for the router's answer to a new question
TRIM_SECONDS = 0.25
GIVE_BACK_SECONDS = 2.0


class Headroom:
    """Sizes here are on top of what the process holds now, as the operating system sees it."""

    def __init__(self, memory: Allowance, prompts: PromptCache, weights_bytes: int) -> None:
        self._memory, self._prompts = memory, prompts
        self._pool_bytes = min(limits.CACHE_LIMIT_BYTES, max(POOL_BYTES, POOL_SHARE * weights_bytes))
        self._wants: dict[str, tuple[float, int]] = {}  # for each purpose, a total and the requests that it holds up
        self._planned_bytes = self._recent_bytes = 0.0
        self._trimmed_at = self._reviewed_at = 0.0
        self._resting_bytes = memory.held_bytes()
        self.limit_bytes = math.inf  # for MLX's arrays, during the step that was last found to be covered
        self.is_refused = False
        self.stalled_requests = 0  # all of them, while none can move

    @property
    def most_bytes(self) -> float:
        """What one request could have, if the worker got all that it can and did nothing else."""
        # A request's own thread may have held something while the size at rest was taken.
        self._resting_bytes = min(self._resting_bytes, self._memory.held_bytes() - self._prompts.size_bytes)
        return self._memory.most_bytes - self._resting_bytes - self._pool_bytes

    @property
    def free_bytes(self) -> float:
        """What it could have on top of all that it holds now."""
        return self._memory.most_bytes - self._total_bytes(0)

    def covers(self, extra_bytes: float) -> bool:
        """If so, MLX is held to that."""
        total_bytes = self._total_bytes(extra_bytes)
        if (spare_bytes := self._memory.charge_bytes - total_bytes) < 0:
            return False
        self._planned_bytes, self._recent_bytes = total_bytes, max(self._recent_bytes, total_bytes)
        mx.set_cache_limit(int(min(limits.CACHE_LIMIT_BYTES, self._pool_bytes + spare_bytes)))
        # Above this limit MLX stops running ahead, and lets each operation free its inputs before it starts the next.
        self.limit_bytes = mx.get_active_memory() + extra_bytes + min(spare_bytes, limits.CACHE_LIMIT_BYTES)
        mx.set_memory_limit(int(self.limit_bytes))
        return True

    def obtain(self, purpose: str, extra_bytes: float, waiting: int = 0, spared: object = None) -> bool:
        """Ask for what the charge doesn't cover. If that is refused, give up cached prompts other than `spared`."""
        if not self.ask(purpose, extra_bytes, waiting):
            while self.is_refused and not self.covers(extra_bytes) and self._prompts.give_up_one(spared):
                self.trim()
            if not self.covers(extra_bytes):
                return False
        self.withdraw(purpose)
        return True

    def ask(self, purpose: str, extra_bytes: float, waiting: int = 0) -> bool:
        """The question stands until it is granted or withdrawn."""
        if not self.covers(extra_bytes):
            if time.monotonic() - self._trimmed_at > TRIM_SECONDS:
                self.trim()  # no model is evicted for the sake of what malloc has yet to give back
            # A request that is held up is only counted once the router has said no.
            was_waiting = purpose in self._wants
            self._wants[purpose] = (self._total_bytes(extra_bytes), waiting if was_waiting else 0)
            self._tell()
            self._memory.await_answer(ANSWER_SECONDS)
            self.is_refused = self._tell() is not Verdict.COMING
            if not self.covers(extra_bytes):
                return False
        self.withdraw(purpose)
        return True

    def withdraw(self, purpose: str) -> None:
        self._wants.pop(purpose, None)
        self._tell()

    def trim(self) -> None:
        limits.trim()
        self._trimmed_at = time.monotonic()

    def review(self) -> None:
        """A worker that is never idle gives back what an earlier burst took."""
        if time.monotonic() - self._reviewed_at < GIVE_BACK_SECONDS:
            return
        if not self._wants and self._recent_bytes + 4 * STEP_BYTES < self._memory.charge_bytes < math.inf:
            self.trim()
            self._memory.give_back(max(self._recent_bytes, self._total_bytes(0)) + STEP_BYTES)
        self._recent_bytes, self._reviewed_at = self._planned_bytes, time.monotonic()

    def rest(self) -> None:
        self._wants.clear()
        self._planned_bytes = self._recent_bytes = self.stalled_requests = 0
        self._memory.rest()
        self._resting_bytes = self._memory.held_bytes() - self._prompts.size_bytes
        self._trimmed_at = time.monotonic()

    def _total_bytes(self, extra_bytes: float) -> float:
        return float(self._memory.held_bytes() - mx.get_cache_memory() + self._pool_bytes + extra_bytes)

    def _tell(self) -> Verdict:
        if not self._wants:
            return self._memory.ask(min(self._planned_bytes, self._memory.charge_bytes))
        total_bytes = math.ceil(max(total for total, _ in self._wants.values()) / STEP_BYTES) * STEP_BYTES
        waiting = self.stalled_requests or sum(count for _, count in self._wants.values())
        return self._memory.ask(min(total_bytes, self._memory.most_bytes), waiting)
