"""Memory taken by other programs: evict one worker, measure, and decide again."""

import math
from dataclasses import dataclass

from router.memory.readings import SystemMemory
from router.scheduler import victims
from router.scheduler.commands import Cause, Notice
from router.scheduler.policies.base import Need
from router.scheduler.records import ProcessRecord, Row
from router.scheduler.states import Reason, State
from router.scheduler.table import Table
from router.units import format_size

# Relief goes on to this share of the machine below the threshold, so that use near it doesn't flap.
LOWER_MARK_SHARE = 0.05
WARNING_SECONDS = 10.0
FIRST_PAUSE_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 900.0


@dataclass(frozen=True)
class _Attempt:
    worker: ProcessRecord
    used_bytes: int
    is_spare: bool = False


class Pressure:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.system: SystemMemory | None = None
        self.active = False  # from passing the threshold until use is below the lower mark
        self._unread: SystemMemory | None = None  # a reading that no pass has acted on yet
        self._workers_held_bytes = 0
        self._warned_since = math.inf
        self._attempt: _Attempt | None = None
        self._pause_seconds = 0.0
        self._paused_until = 0.0

    def room_bytes(self) -> float:
        """What may be taken below the threshold, allowing for workers that came and went since the last reading."""
        threshold = self._table.limits.pressure_threshold_bytes
        if self.system is None or math.isinf(threshold):
            return math.inf
        rising = (worker for row, worker in self._table.workers() if row.state is State.LOADING or worker.growth)
        to_come = sum(worker.charged_bytes - worker.measured_bytes for worker in rising)
        return threshold - (self.system.used_bytes - self._workers_held_bytes + self._measured_bytes() + to_come)

    def unclaimed_bytes(self) -> float:
        """What may be taken for something that nobody has asked for: a spare, a preload or a prefetch."""
        return -math.inf if self.active else self.room_bytes()

    def record(self, system: SystemMemory) -> None:
        self.system = self._unread = system
        self._workers_held_bytes = self._measured_bytes()

    def relieve(self) -> None:
        table, system, self._unread = self._table, self._unread, None
        if system is None:
            return
        threshold = table.limits.pressure_threshold_bytes
        warned = system.warned and math.isfinite(threshold)
        self._warned_since = min(self._warned_since, table.now) if warned else math.inf
        lower_mark = threshold - min(threshold / 4, system.total_bytes * LOWER_MARK_SHARE)
        over = system.used_bytes > threshold or table.now - self._warned_since >= WARNING_SECONDS
        if over:
            self.active = True
        elif not warned and system.used_bytes <= lower_mark:
            self.active, self._attempt = False, None
            # The eviction may be what cleared it, so the pause is remembered in case the model is loaded again.
            if table.now >= self._paused_until + self._pause_seconds:
                self._pause_seconds = 0.0
        if self.active and (over or (self._attempt and system.used_bytes > lower_mark)):
            self._evict_one(system, over)

    def _evict_one(self, system: SystemMemory, over: bool) -> None:
        table, attempt = self._table, self._attempt
        if attempt and (attempt.worker.id in table.resident or attempt.worker.id in table.spares):
            return
        self._attempt = None
        idle = [row for row in victims.evictable(table) if victims.is_idle(row)]
        returning_bytes = sum(
            max(0, each.measured_bytes - each.cached_bytes - each.lasting_bytes) for each in table.resting().values()
        )
        if 0 < system.used_bytes - table.limits.pressure_threshold_bytes <= returning_bytes:
            return
        if any(worker.cached_bytes for row, worker in table.workers() if row.state is not State.STOPPING):
            return  # caches are shed first
        if spares := table.live_spares():
            table.stop_spare(spares[0], Reason.PRESSURE)
            self._attempt = _Attempt(spares[0], system.used_bytes, is_spare=True)
        elif table.now < self._paused_until:
            return
        elif idle and not (attempt and self._was_futile(attempt, system, idle)):
            sizes = {row: worker.charged_bytes for row, worker in table.workers()}
            (row,) = victims.choose(table, idle, sizes, Need(1, 0)) or []
            assert row.worker
            table.stop(row, Cause(Reason.PRESSURE, f"with {format_size(system.available_bytes)} available"))
            self._attempt = _Attempt(row.worker, system.used_bytes)
            self._warned_since = math.inf  # the system's signal lags, so it must last a while again
        elif over:
            self._pause(system)

    def _was_futile(self, attempt: _Attempt, system: SystemMemory, idle: list[Row]) -> bool:
        if attempt.is_spare:
            return False  # too small to judge by
        fell = attempt.used_bytes - system.used_bytes >= attempt.worker.measured_bytes / 2
        could_free = sum(row.worker.measured_bytes for row in idle if row.worker)
        return not fell or system.used_bytes - could_free > self._table.limits.pressure_threshold_bytes

    def _pause(self, system: SystemMemory) -> None:
        if not self._pause_seconds:
            use = f"{format_size(system.used_bytes)} of {format_size(system.total_bytes)} in use"
            message = f"evicting idle workers doesn't relieve the memory pressure ({use}); backing off"
            self._table.commands.append(Notice(message))
        self._pause_seconds = min(LONGEST_PAUSE_SECONDS, self._pause_seconds * 2 or FIRST_PAUSE_SECONDS)
        self._paused_until = self._table.now + self._pause_seconds

    def _measured_bytes(self) -> int:
        return sum(process.measured_bytes for process in self._table.processes())
