"""Events in, commands out."""

import math
from collections.abc import Callable
from typing import Any

from router.scheduler import events, refusals, turns
from router.scheduler.commands import Allow, Cause, Command, Refusal, Reject, WakeAt
from router.scheduler.events import Limits, Profile
from router.scheduler.placement import Placement
from router.scheduler.pressure import Pressure
from router.scheduler.spares import Spares
from router.scheduler.states import Reason, State
from router.scheduler.table import Row, Table, Ticket, Worker
from router.units import format_size

# A worker that lasted this long wasn't part of a crash loop.
STABLE_SECONDS = 60.0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.table = Table(limits)  # for others to read, never to change
        self.pressure = Pressure(self.table)
        self._spares = Spares(self.table, self.pressure)
        self._contended = False
        self._wake_at = math.inf
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Arrived: self._arrived,
            events.Left: self._left,
            events.Configured: self._configured,
            events.Fetched: self._fetched,
            events.Warmed: self._warmed,
            events.Ready: self._ready,
            events.Died: self._died,
            events.Wedged: self._wedged,
            events.Exited: self._exited,
            events.Sampled: self._sampled,
            events.Unload: self._unload,
            events.Shutdown: self._shutdown,
            events.Tick: self._tick,
            events.Wants: self._allow,
            events.Rests: self._allow,
            events.Wish: self._wish,
        }

    def handle(self, event: events.Event, now: float) -> list[Command]:
        table = self.table
        table.now = now
        self._handlers[type(event)](event)
        table.fire_timers()
        table.replan |= self._contended or self._spares.held_back
        while table.touched or table.replan:
            while table.touched:
                touched, table.touched = table.touched, {}
                for row in touched:
                    turns.tend(table, row)
            if table.replan:
                table.replan, table.replan_at = False, math.inf
                self._contended = Placement(table, self.pressure, self._spares).run()
        if table.next_timer < self._wake_at:
            self._wake_at = table.next_timer
            table.commands.append(WakeAt(self._wake_at))
        commands, table.commands = table.commands, []
        return commands

    def _allow(self, event: events.Wants | events.Rests) -> None:
        self.table.commands.append(Allow(event.worker, event.size_bytes, None))

    def _wish(self, event: events.Wish) -> None:
        if row := self.table.rows.get(event.model):
            row.preloading = row.worker is None
            self.table.touch(row)

    def _tick(self, _: events.Tick) -> None:
        self._wake_at = math.inf

    def _arrived(self, event: events.Arrived) -> None:
        table = self.table
        row = table.rows.get(event.model)
        if refusal := self._refuse(event, row):
            table.commands.append(Reject(event.ticket, refusal))
            return
        assert row
        ticket = Ticket(event.ticket, row, event.label, table.now, event.keep_alive_seconds)
        table.tickets[ticket.id] = row.queue[ticket.id] = ticket
        table.demand.count(row.use)
        if row.profile.pinned and row.name not in table.pins and not refusals.can_never_fit(table, row):
            table.pins[row.name] = row
        if event.uncapped and row.worker and row.state is State.READY:
            table.grant(ticket, row.worker)
        table.touch(row)

    def _refuse(self, event: events.Arrived, row: Row | None) -> Refusal | None:
        if self.table.shutdown_at is not None:
            return refusals.SHUTTING_DOWN
        if row is None or row.removed:
            return refusals.removed(event.model)
        if row.refusing and row.retry_at > self.table.now:
            return refusals.backing_off(row, self.table.now)
        if len(row.queue) < row.profile.max_queue or (event.uncapped and row.state is State.READY):
            return None
        # Even with no queue allowed, those that can run at once, or right after the load, are let in.
        running = len(row.worker.leases) if row.worker and row.state is State.READY else 0
        can_run = not row.queue and running < row.profile.max_concurrency
        return None if can_run else refusals.queue_full(row)

    def _left(self, event: events.Left) -> None:
        if ticket := self.table.tickets.pop(event.ticket, None):
            row = ticket.row
            if not row.queue.pop(ticket.id, None) and row.worker and row.worker.leases.pop(ticket.id, None):
                row.worker.last_used_at = self.table.now
            self.table.touch(row)

    def _configured(self, event: events.Configured) -> None:
        table = self.table
        if event.limits:
            if event.limits.budget_bytes != table.limits.budget_bytes:
                for row in table.rows.values():
                    row.oversize_bytes = 0
            table.limits = event.limits
        for row in filter(None, map(table.rows.get, event.removed)):
            row.removed = True
            table.pins.pop(row.name, None)
            table.reject_all(row, refusals.removed(row.name))
            table.doom(row, Cause(Reason.RELOAD, "as it left the registry"))
        for profile in sorted(event.profiles, key=lambda profile: not profile.pinned):
            self._register(profile)
        for row in table.pins.values():
            table.touch(row)
        table.replan = True

    def _register(self, profile: Profile) -> None:
        table = self.table
        row = table.rows.get(profile.name)
        old = row.profile if row and not row.removed else None
        row = row or table.rows.setdefault(profile.name, Row(profile))
        row.profile, row.removed = profile, False
        renewed = old is None or old.revision != profile.revision
        if renewed or (old and _stated_sizes(old) != _stated_sizes(profile)):
            row.failures, row.retry_at, row.refusing, row.oversize_bytes, row.error = 0, 0.0, False, 0, None
            if row.state is State.FAILED:
                table.move(row, State.UNLOADED)
        if row.worker and row.worker.revision != profile.revision:
            table.doom(row, Cause(Reason.RELOAD, "as its entry changed"))
        if not profile.pinned:
            table.pins.pop(row.name, None)
        if table.shutdown_at is None:
            if profile.pinned and (renewed or not (old and old.pinned)):
                table.pins[row.name] = row
            if profile.preload and (renewed or not (old and old.preload)):
                row.preloading = row.worker is None or row.worker.doomed
        table.touch(row)

    def _fetched(self, event: events.Fetched) -> None:
        table = self.table
        row = table.rows[event.model]
        row.timeouts_from = table.now
        if event.error:
            status, code = (404, "model_not_found") if event.unknown else (502, "load_failed")
            table.fail_start(row, Refusal(status, code, event.error))
        table.move(row, State.FAILED if event.error else State.UNLOADED)

    def _warmed(self, event: events.Warmed) -> None:
        if spare := self.table.spares.get(event.worker):
            spare.warmed = True

    def _ready(self, event: events.Ready) -> None:
        table = self.table
        row = table.resident.get(event.worker)
        if row is None or row.worker is None or row.state is not State.LOADING:
            return
        worker = row.worker
        worker.measured_bytes = event.measured_bytes
        if refusal := refusals.can_never_fit(table, row, event.measured_bytes):
            row.oversize_bytes, row.error = event.measured_bytes, refusal.message
            table.reject_all(row, refusal)
            table.stop(row, Cause(Reason.LIMIT, refusal.message))
            return
        worker.last_used_at = row.timeouts_from = table.now
        worker.owed_through = next(reversed(row.queue), -1)
        row.error = None
        table.move(row, State.READY)
        if worker.cause:
            table.drain(row, worker.cause)

    def _died(self, event: events.Died) -> None:
        table = self.table
        if spare := table.spares.get(event.worker):
            self._spares.died(spare)
        elif (row := table.resident.get(event.worker)) and row.worker:
            if row.state is State.LOADING:
                table.fail_start(row, refusals.failed_to_start(row, event.cause))
            elif row.state is not State.STOPPING:
                self._condemn(row, row.worker, Cause(Reason.FAILURE, event.cause))
                table.stop(row, Cause(Reason.FAILURE, event.cause))

    def _wedged(self, event: events.Wedged) -> None:
        row = self.table.resident.get(event.worker)
        if row and row.worker and row.state in (State.READY, State.DRAINING):
            self._condemn(row, row.worker, Cause(Reason.FAILURE, event.cause))

    def _condemn(self, row: Row, worker: Worker, cause: Cause) -> None:
        """Replace a worker that went wrong after it had started. Its waiters wait out the backoff."""
        if not worker.doomed:
            if self.table.now - worker.started_at >= STABLE_SECONDS:
                row.failures = 0
            self.table.back_off(row, cause.detail)
            self.table.doom(row, cause)

    def _exited(self, event: events.Exited) -> None:
        table = self.table
        table.spares.pop(event.worker, None)
        table.replan = True
        if (row := table.resident.pop(event.worker, None)) and (worker := row.worker):
            row.worker = None
            failed = worker.cause is not None and worker.cause.reason in (Reason.FAILURE, Reason.LIMIT)
            if not failed and row.retry_at <= table.now:
                row.failures = 0
            table.move(row, State.FAILED if failed and row.error else State.UNLOADED)

    def _sampled(self, event: events.Sampled) -> None:
        table = self.table
        for worker in table.workers():
            # A stopping worker keeps its charge until its whole tree has exited, whatever it has let go of.
            row = table.resident.get(worker.id)
            stopping = row.state is State.STOPPING if row else worker.cause is not None
            size = event.worker_bytes.get(worker.id, worker.measured_bytes)
            worker.measured_bytes = max(size, worker.measured_bytes) if stopping else size
            if row and row.state in (State.READY, State.DRAINING):
                limit = min(row.profile.limit_bytes, table.limits.budget_bytes)
                if size > limit:
                    which = "its memory_limit" if limit == row.profile.limit_bytes else "the whole budget"
                    detail = f"as it grew to {format_size(size)}, past {which} of {format_size(limit)}"
                    self._condemn(row, worker, Cause(Reason.LIMIT, detail))
        if event.system:
            self.pressure.observe(event.system)
        for row in table.pins.values():
            table.touch(row)  # one that had no room beside the others may have now
        table.replan = True

    def _unload(self, event: events.Unload) -> None:
        table = self.table
        if row := table.rows.get(event.model):
            table.pins.pop(row.name, None)
            row.preloading = False
            table.doom(row, Cause(Reason.MANUAL))
            if event.force:
                table.reject_all(row, refusals.unloaded_by_force(row))
                table.stop(row, Cause(Reason.MANUAL, "by force"), cut=refusals.unloaded_by_force(row))
            table.touch(row)

    def _shutdown(self, event: events.Shutdown) -> None:
        table = self.table
        table.shutdown_at = table.now + event.timeout_seconds
        table.pins.clear()
        for row in list(table.rows.values()):
            table.reject_all(row, refusals.SHUTTING_DOWN)
            table.doom(row, Cause(Reason.SHUTDOWN))
        for spare in table.live_spares():
            table.stop_spare(spare, Reason.SHUTDOWN)


def _stated_sizes(profile: Profile) -> tuple[float, int | None]:
    return profile.limit_bytes, profile.expected_bytes if profile.declared else None
