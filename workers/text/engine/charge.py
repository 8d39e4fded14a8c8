"""The engine's side of the worker's charge: how much room there is, asking for more, and holding MLX to it."""

import math
import time

import mlx.core as mx

from workers.runtime import limits
from workers.runtime.allowance import Allowance, Verdict
from workers.text.engine.backend import Backend
from workers.text.engine.planner import Plan, Room, Wait, Want

# The charge is asked for in steps of this size, so that most tokens need no question.
STEP_BYTES = 16 * 2**20
# MLX may keep freed buffers for reuse: this much, or this share of the weights, and more if the charge has room.
POOL_BYTES = 16 * 2**20
POOL_SHARE = 1 / 32
ANSWER_SECONDS = 0.25  # how long work pauses for the router's answer to a new question
POLL_SECONDS = 0.02
TRIM_SECONDS = 0.25
GIVE_BACK_SECONDS = 2.0


class Charge:
    """Sizes here are of the whole process, as the operating system sees it."""

    def __init__(self, memory: Allowance, backend: Backend) -> None:
        self._memory, self._backend = memory, backend
        self._pool_bytes = min(limits.CACHE_LIMIT_BYTES, max(POOL_BYTES, POOL_SHARE * backend.weights_bytes))
        self._held_bytes = self._resting_bytes = float(memory.held_bytes())
        self._asked: tuple[float, float, int] = (0, 0, 0)
        self._used_bytes = self._recent_bytes = 0.0
        self._trimmed_at = self._reviewed_at = 0.0
        self._make_way_since = math.inf
        self.limit_bytes = math.inf  # for MLX's arrays, during the present step

    def room(self) -> Room:
        memory, cached_bytes = self._memory, self._memory.count_cached()
        held_bytes = memory.held_bytes() - mx.get_cache_memory()
        self._held_bytes = held_bytes + self._pool_bytes
        if self._backend.has_weights:
            # A request's own thread may have held something while the size at rest was taken.
            self._resting_bytes = min(self._resting_bytes, held_bytes - cached_bytes)
        self._make_way_since = min(self._make_way_since, time.monotonic()) if memory.make_way else math.inf
        return Room(
            charge_bytes=memory.charge_bytes,
            free_bytes=memory.charge_bytes - self._held_bytes,
            cached_bytes=cached_bytes,
            most_bytes=memory.most_bytes - self._resting_bytes - self._pool_bytes,
            is_coming=memory.is_coming,
            is_at_most=memory.has_most,
            has_weights=self._backend.has_weights,
            make_way_since=self._make_way_since,
            hold_refused_since=memory.hold_refused_since,
        )

    def prepare(self, plan: Plan, room: Room) -> bool:
        """Ask for what the plan wants, and hold MLX to its step. False if the room has changed since it was made."""
        if plan.want is not None and not self._ask(plan.want, room, isinstance(plan.step, Wait)):
            return False
        if plan.size_bytes:
            self._used_bytes = self._held_bytes + plan.size_bytes
            if not self._memory.use(self._used_bytes):
                return False
            self._recent_bytes = max(self._recent_bytes, self._used_bytes)
            spare_bytes = min(self._memory.charge_bytes - self._used_bytes, limits.CACHE_LIMIT_BYTES)
            mx.set_cache_limit(int(min(limits.CACHE_LIMIT_BYTES, self._pool_bytes + spare_bytes)))
            # Above this limit MLX stops running ahead, and lets each operation free its inputs before the next.
            self.limit_bytes = mx.get_active_memory() + plan.size_bytes + spare_bytes
            mx.set_memory_limit(int(self.limit_bytes))
            limits.wire_charge()
        self._review()
        return True

    def wait(self) -> None:
        self._used_bytes = 0
        self._memory.use(0)
        self._memory.wait(POLL_SECONDS)

    def trim(self) -> None:
        limits.trim()
        self._trimmed_at = time.monotonic()

    def give_back(self, size_bytes: float) -> None:
        """The worker holds this much less, and the router is to hear of it."""
        self._used_bytes, self._asked = max(0, self._used_bytes - size_bytes), (0, 0, 0)
        self._memory.give_back(max(self._used_bytes, self._memory.held_bytes()))

    def rest(self) -> None:
        self._used_bytes = self._recent_bytes = 0
        self._asked = (0, 0, 0)
        self._memory.rest()
        if self._backend.has_weights:
            self._resting_bytes = self._memory.held_bytes() - self._memory.count_cached()
        self._trimmed_at = time.monotonic()

    def _ask(self, want: Want, room: Room, is_idle: bool) -> bool:
        memory = self._memory

        def total(size_bytes: float, step_bytes: int) -> float:
            return min(memory.most_bytes, math.ceil((self._held_bytes + size_bytes) / step_bytes) * step_bytes)

        least_bytes = total(want.least_bytes - room.cached_bytes, STEP_BYTES // 4) if want.least_bytes else 0
        if is_idle and want.waiting and memory.make_way:
            # What it would be granted beyond its size is the very room that another model waits for.
            if memory.held_bytes() + STEP_BYTES < memory.charge_bytes:
                self.trim()
                memory.give_back(memory.held_bytes())
            memory.ask(0, want.waiting, least_bytes=least_bytes)
            return True
        size_bytes = total(want.size_bytes, STEP_BYTES) if want.size_bytes > room.free_bytes else 0
        is_new = size_bytes > self._asked[0] or least_bytes > max(self._asked[1], memory.charge_bytes)
        if is_new and time.monotonic() - self._trimmed_at > TRIM_SECONDS:
            self.trim()  # no model is evicted for the sake of what malloc has yet to give back
            return False
        # A request that is held up is only counted once the router has said no.
        self._asked = (size_bytes, least_bytes, min(want.waiting, self._asked[2]) if is_new else want.waiting)
        if memory.ask(size_bytes, self._asked[2], least_bytes=least_bytes) is not Verdict.GRANTED and is_new:
            memory.await_answer(ANSWER_SECONDS)
        return not is_new

    def _review(self) -> None:
        """A worker that is never idle gives back what an earlier burst took."""
        if time.monotonic() - self._reviewed_at < GIVE_BACK_SECONDS:
            return
        if not self._asked[0] and self._recent_bytes + 4 * STEP_BYTES < self._memory.charge_bytes < math.inf:
            self.trim()
            self._memory.give_back(max(self._recent_bytes, self._held_bytes) + STEP_BYTES)
        self._recent_bytes, self._reviewed_at = self._used_bytes, time.monotonic()
