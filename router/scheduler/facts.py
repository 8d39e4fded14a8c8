"""Each event, written into the table. Nothing here decides anything or gives a command."""

import math
from collections.abc import Callable
from typing import Any

from router.scheduler import events
from router.scheduler.events import Profile
from router.scheduler.pressure import Pressure
from router.scheduler.records import Condition, Growth, Intent, Row, WorkerRecord
from router.scheduler.states import State
from router.scheduler.table import Table


class Facts:
    def __init__(self, table: Table, pressure: Pressure) -> None:
        self._table, self._pressure = table, pressure
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Arrived: self._arrived,
            events.Left: self._left,
            events.Configured: self._configured,
            events.Fetched: self._news,
            events.Checked: self._news,
            events.Unload: self._news,
            events.Wish: self._wish,
            events.Warmed: lambda event: self._reported(event.worker, Condition.UP),
            events.Ready: self._ready,
            events.Wedged: lambda event: self._reported(event.worker, Condition.HUNG, event.cause),
            events.Died: lambda event: self._reported(event.worker, Condition.DEAD, event.cause),
            events.Exited: lambda event: self._reported(event.worker, Condition.GONE),
            events.Wants: self._wants,
            events.Rests: self._rests,
            events.Sampled: self._sampled,
            events.Shutdown: self._shutdown,
            events.Tick: lambda _: None,
        }

    def record(self, event: events.Event) -> None:
        self._handlers[type(event)](event)

    def _arrived(self, event: events.Arrived) -> None:
        self._table.arrival = event

    def _left(self, event: events.Left) -> None:
        table = self._table
        if found := table.tickets.pop(event.ticket, None):
            ticket, row = found
            if (worker := row.worker) and worker.leases.pop(ticket.id, None):
                worker.running[ticket.priority] -= 1
                worker.last_used_at = worker.last_ended_at[ticket.priority] = table.now
            else:
                row.queue.remove(ticket)
            table.touch_requests(row)

    def _configured(self, event: events.Configured) -> None:
        table = self._table
        if event.limits:
            if event.limits.budget_bytes != table.limits.budget_bytes:
                for row in table.rows.values():
                    if row.oversize_bytes:
                        table.forgive(row)
            table.limits = event.limits
        for row in filter(None, map(table.rows.get, event.removed)):
            row.removed = True
            table.pins.pop(row.name, None)
            table.touch(row)
        for profile in sorted(event.profiles, key=lambda profile: not profile.pinned):
            self._register(profile)
        for row in table.pins.values():
            table.touch(row)
        table.replan = True

    def _register(self, profile: Profile) -> None:
        table = self._table
        row = table.rows.get(profile.name)
        old = row.profile if row and not row.removed else None
        row = row or table.rows.setdefault(profile.name, Row(profile))
        row.profile, row.removed = profile, False
        renewed = old is None or old.revision != profile.revision
        if renewed or (old and _stated_sizes(old) != _stated_sizes(profile)):
            table.forgive(row)
        if not profile.pinned:
            table.pins.pop(row.name, None)
        elif table.shutdown_at is None and (renewed or not (old and old.pinned)):
            table.pins[row.name] = row
        if profile.preload and (renewed or not (old and old.preload)) and row.intent is not Intent.WISH:
            row.intent = Intent.PRELOAD
        table.touch(row)

    def _news(self, event: events.Fetched | events.Checked | events.Unload) -> None:
        if row := self._table.rows.get(event.model):
            row.news = event
            self._table.touch(row)

    def _wish(self, event: events.Wish) -> None:
        if row := self._table.rows.get(event.model):
            row.intent = Intent.WISH
            self._table.touch(row)

    def _reported(self, worker_id: int, condition: Condition, trouble: str = "") -> None:
        """A process only moves on through the conditions, so a report that comes late or twice changes nothing."""
        table = self._table
        row = table.resident.get(worker_id)
        process = row.worker if row else table.spares.get(worker_id)
        if process and condition.value > process.condition.value:
            process.condition, process.trouble = condition, trouble
            table.replan = True
            if row:
                table.touch(row)

    def _ready(self, event: events.Ready) -> None:
        if (worker := self._worker(event.worker)) and worker.ready_at > self._table.now:
            worker.measured_bytes, worker.ready_at = event.measured_bytes, self._table.now

    def _wants(self, event: events.Wants) -> None:
        if worker := self._worker(event.worker):
            growth = worker.growth = worker.growth or Growth(
                (worker.allowed_bytes or worker.charged_bytes) - worker.cached_bytes
            )
            if not growth.waiting:
                growth.waiting_since = self._table.now
            growth.wanted_bytes, growth.waiting = event.size_bytes, event.waiting
            growth.leases = max(1, len(worker.leases))  # a socket's lease may be taken just after its worker has asked
            growth.least_bytes = event.size_bytes if event.least_bytes is None else event.least_bytes
            if event.size_bytes < worker.allowed_bytes:
                worker.measured_bytes = min(worker.measured_bytes, event.size_bytes)
            size = min(event.size_bytes, worker.charged_bytes)
            self._hold(worker, size, min(event.cached_bytes, size - growth.least_bytes))

    def _rests(self, event: events.Rests) -> None:
        if worker := self._worker(event.worker):
            worker.growth, worker.measured_bytes = None, event.size_bytes
            self._hold(worker, event.size_bytes, event.cached_bytes)

    def _hold(self, worker: WorkerRecord, size_bytes: int, cached_bytes: int) -> None:
        """The worker needs no more of its charge than this. A declared size stays reserved for it all the same."""
        table = self._table
        profile = table.resident[worker.id].profile
        declared_bytes = (profile.expected_bytes or 0) if profile.declared else 0
        if size_bytes < worker.allowed_bytes:
            worker.shed_at = math.inf
        worker.allowed_bytes = max(size_bytes, min(declared_bytes, worker.allowed_bytes))
        worker.cached_bytes = max(0, min(cached_bytes, worker.allowed_bytes - declared_bytes))
        worker.told = None
        table.replan = True

    def _worker(self, worker_id: int) -> WorkerRecord | None:
        """The worker, unless it has been told to stop. Its model is looked at in the next pass."""
        row = self._table.resident.get(worker_id)
        if row is None or row.state is State.STOPPING:
            return None
        self._table.touch(row)
        return row.worker

    def _sampled(self, event: events.Sampled) -> None:
        table = self._table
        stopping = table.stopping()
        for process in table.processes():
            size = event.worker_bytes.get(process.id, process.measured_bytes)
            # A stopping worker keeps its charge until its whole tree has exited, whatever it has let go of.
            process.measured_bytes = max(size, process.measured_bytes) if process in stopping else size
        if event.system:
            self._pressure.record(event.system)
        # A pin that had no room beside the others may have some now.
        for row in (*table.resident.values(), *table.pins.values()):
            table.touch(row)
        table.replan = True

    def _shutdown(self, event: events.Shutdown) -> None:
        table = self._table
        table.shutdown_at = table.now + event.timeout_seconds
        table.pins.clear()
        for row in table.rows.values():
            table.touch(row)
        table.replan = True


def _stated_sizes(profile: Profile) -> tuple[float, int | None]:
    return profile.limit_bytes, profile.expected_bytes if profile.declared else None
