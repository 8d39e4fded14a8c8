"""The owner of the system's readings: how much other programs leave, and whether a worker has to go for them.

Spares and caches go first. After that it is one worker at a time: evict, measure, and decide again.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from router.memory.readings import Level, SystemMemory
from router.scheduler import victims
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Notice
from router.scheduler.records import Table, Worker
from router.scheduler.states import State
from router.units import format_size

# Relief goes on to this share of the machine below the threshold, so that use near it doesn't flap.
MARGIN_SHARE = 0.05
# The system's signal comes and goes, and lags. A warning counts once it has lasted this long, and after an eviction
# the signal is given this long to follow.
SIGNAL_SECONDS = 10.0
# A Mac with a large model wired can stay at the warning for good. It is in trouble only if swap grows this much within
# SIGNAL_SECONDS, over this many readings, and still grows.
SWAPPING_BYTES, SWAPPING_READINGS = 256 * 10**6, 3
FIRST_PAUSE_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 900.0


@dataclass(frozen=True)
class _Eviction:
    worker: Worker
    used_bytes: int  # by the whole system, before it


class Pressure:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self.system: SystemMemory | None = None
        self.is_active = False  # from the first sign of pressure until it has gone, and use is below the margin
        self.is_signalled = False  # the system itself says so
        self.is_critical = False
        self.asks_for_eviction = False  # until the plan that follows a reading
        self._others_bytes = 0
        self._signalled_since = math.inf
        self._evicted_at = -math.inf
        self._swap: deque[tuple[float, int]] = deque()
        self._eviction: _Eviction | None = None
        self._pause_seconds = self._paused_until = 0.0

    @property
    def margin_bytes(self) -> float:
        threshold = self._table.limits.pressure_threshold_bytes
        return min(threshold / 4, self.system.total_bytes * MARGIN_SHARE) if self.system else 0

    def limit_bytes(self) -> float:
        """What the charges may add up to, if the system is to stay below its threshold."""
        table = self._table
        if self.system is None or math.isinf(table.limits.pressure_threshold_bytes):
            return math.inf
        # A worker that is neither loading nor growing leaves the rest of its charge unused.
        settled = (each.charge for model, each in table.live_workers().items() if model.state is not State.LOADING)
        unused_bytes = sum(charge.total_bytes - charge.measured_bytes for charge in settled if not charge.growth)
        return table.limits.pressure_threshold_bytes - self._others_bytes + unused_bytes

    def record(self, system: SystemMemory) -> None:
        table, threshold = self._table, self._table.limits.pressure_threshold_bytes
        self.system, self._others_bytes = system, system.used_bytes - table.measured_bytes
        level = system.level if math.isfinite(threshold) else Level.NORMAL
        self._signalled_since = min(self._signalled_since, table.now) if level > Level.NORMAL else math.inf
        self.is_critical = level is Level.CRITICAL
        self.is_signalled = self.is_critical or table.now - self._signalled_since >= SIGNAL_SECONDS
        self._swap.append((table.now, system.swap_bytes))
        while self._swap[0][0] < table.now - SIGNAL_SECONDS:
            self._swap.popleft()
        is_in_trouble = self.is_critical or (self.is_signalled and self._is_swapping())
        is_over = system.used_bytes > threshold or (is_in_trouble and table.now >= self._evicted_at + SIGNAL_SECONDS)
        is_near = system.used_bytes > threshold - self.margin_bytes
        self.is_active = is_over or self.is_signalled or (self.is_active and (is_near or level > Level.NORMAL))
        if is_over or (is_near and self._eviction):
            self._consider_eviction(system, is_over)
        elif not is_in_trouble:
            self._eviction = None
            # The eviction may be what cleared it, so the pause is remembered in case the model is loaded again.
            if table.now >= self._paused_until + self._pause_seconds:
                self._pause_seconds = 0.0

    def note_plan(self, evicted: Worker | None) -> None:
        self.asks_for_eviction = False
        if evicted and self.system:
            self._eviction, self._evicted_at = _Eviction(evicted, self.system.used_bytes), self._table.now

    def _is_swapping(self) -> bool:
        sizes = [size for _, size in self._swap]
        rises = [later > earlier for earlier, later in pairwise(sizes)]
        return sizes[-1] - sizes[0] >= SWAPPING_BYTES and sum(rises) >= SWAPPING_READINGS and rises[-1]

    def _consider_eviction(self, system: SystemMemory, is_over: bool) -> None:
        table, last = self._table, self._eviction
        if last and last.worker in table.workers.values():
            return
        if table.now < self._paused_until or (not self.is_critical and self._is_relief_coming(system)):
            return
        self._eviction = None
        idle = [table.workers[model] for model in victims.evictable(table) if victims.is_idle(model)]
        if idle and not (last and self._was_futile(last, system, idle)):
            self.asks_for_eviction = True
        elif is_over:
            self._pause(system)

    def _is_relief_coming(self, system: SystemMemory) -> bool:
        """Whether spares or caches are still to go, or workers that are about to rest will free enough."""
        table, workers = self._table, self._table.live_workers()
        resting = (each.charge for model, each in workers.items() if table.rests_by(model, each) > table.now)
        returning_bytes = sum(max(0, charge.measured_bytes - charge.lasting_bytes) for charge in resting)
        is_enough = 0 < system.used_bytes - table.limits.pressure_threshold_bytes <= returning_bytes
        return is_enough or bool(table.spares) or any(each.charge.cached_bytes for each in workers.values())

    def _was_futile(self, last: _Eviction, system: SystemMemory, idle: list[Worker]) -> bool:
        fell = last.used_bytes - system.used_bytes >= last.worker.charge.measured_bytes / 2
        could_free = sum(worker.charge.measured_bytes for worker in idle)
        return not fell or system.used_bytes - could_free > self._table.limits.pressure_threshold_bytes

    def _pause(self, system: SystemMemory) -> None:
        if not self._pause_seconds:
            use = f"{format_size(system.used_bytes)} of {format_size(system.total_bytes)} in use"
            message = f"evicting idle workers doesn't relieve the memory pressure ({use}); backing off"
            self._agenda.commands.append(Notice(message))
        self._pause_seconds = min(LONGEST_PAUSE_SECONDS, self._pause_seconds * 2 or FIRST_PAUSE_SECONDS)
        self._paused_until = self._table.now + self._pause_seconds
