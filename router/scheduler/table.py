"""The scheduler's state, and the few moves that change it. The rules for when to make them live elsewhere."""

import heapq
import math

from router.scheduler.commands import Cause, Changed, Command, Cut, Grant, Guessed, Refusal, Reject, Start, Stop
from router.scheduler.demand import Demand
from router.scheduler.events import Arrived, Limits
from router.scheduler.line import Line
from router.scheduler.queue import Ticket
from router.scheduler.records import (
    Backoff,
    Condition,
    Departure,
    Intent,
    ProcessRecord,
    Row,
    SpareRecord,
    WorkerRecord,
)
from router.scheduler.states import TRANSITIONS, IllegalTransition, Reason, State

# A worker that has just gone idle is about to give back its growth, and gets this long to do so.
REST_SECONDS = 3.0


class Table:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.now = 0.0
        self.rows: dict[str, Row] = {}
        self.tickets: dict[int, tuple[Ticket, Row]] = {}
        self.resident: dict[int, Row] = {}  # by worker id
        self.spares: dict[int, SpareRecord] = {}
        self.pins: dict[str, Row] = {}  # without those that an operator has unloaded
        self.line = Line()
        self.demand = Demand()
        self.last_evicted: Row | None = None  # the last that went to make room
        self.shutdown_at: float | None = None
        # What the next pass has to look at, and what it has decided so far.
        self.arrival: Arrived | None = None
        self.touched: dict[Row, bool] = {}  # with whether more than its requests have changed
        self.replan = False
        self.replan_at = math.inf
        self.commands: list[Command] = []
        self._timers: list[tuple[float, str]] = []
        self._last_worker_id = 0

    @property
    def charged_bytes(self) -> int:
        return sum(process.charged_bytes for process in self.processes())

    def workers(self) -> list[tuple[Row, WorkerRecord]]:
        return [(row, row.worker) for row in self.resident.values() if row.worker]

    def processes(self) -> list[ProcessRecord]:
        return [*(worker for _, worker in self.workers()), *self.spares.values()]

    def live_spares(self) -> list[SpareRecord]:
        return [spare for spare in self.spares.values() if spare.departure is None]

    def stopping(self) -> list[ProcessRecord]:
        workers = (worker for row, worker in self.workers() if row.state is State.STOPPING)
        return [*workers, *(spare for spare in self.spares.values() if spare.departure)]

    def resting(self) -> dict[Row, WorkerRecord]:
        """The workers that are about to give back their growth. Nothing is evicted for that room meanwhile."""
        return {
            row: worker
            for row, worker in self.workers()
            if not worker.leases
            and worker.lasting_bytes < worker.firm_bytes
            and row.state in (State.READY, State.DRAINING)
            and not self.is_plan_due(worker.last_used_at + REST_SECONDS)
        }

    def new_worker_id(self) -> int:
        self._last_worker_id += 1
        return self._last_worker_id

    # Time

    def is_due(self, row: Row, time: float) -> bool:
        """Whether `time` has come. If not, the row is looked at again then."""
        if time <= self.now:
            return True
        # A later time needs no timer of its own, so a busy model adds none for each request.
        if time < row.wake_at:
            row.wake_at = time
            heapq.heappush(self._timers, (time, row.name))
        return False

    def is_plan_due(self, time: float) -> bool:
        """Whether `time` has come. If not, placement runs again then."""
        if time > self.now:
            self.replan_at = min(self.replan_at, time)
        return time <= self.now

    def fire_timers(self) -> None:
        while self._timers and self._timers[0][0] <= self.now:
            time, name = heapq.heappop(self._timers)
            if (row := self.rows.get(name)) and row.wake_at == time:
                row.wake_at = math.inf
                self.touch(row)
        if self.replan_at <= self.now:
            self.replan = True

    @property
    def next_timer(self) -> float:
        return min(self.replan_at, self._timers[0][0]) if self._timers else self.replan_at

    # Requests

    def grant(self, ticket: Ticket, worker: WorkerRecord) -> None:
        worker.leases[ticket.id] = ticket
        worker.running[ticket.priority] += 1
        ticket.granted_at = worker.last_used_at = self.now
        if ticket.keep_alive_seconds is not None:
            worker.keep_alive_seconds = ticket.keep_alive_seconds
        self.commands.append(Grant(ticket.id, worker.id))

    def reject(self, row: Row, ticket: Ticket, refusal: Refusal) -> None:
        row.queue.remove(ticket)
        del self.tickets[ticket.id]
        self.commands.append(Reject(ticket.id, refusal))

    def reject_all(self, row: Row, refusal: Refusal) -> None:
        """Turn away all who wait for this model, a preload or a wish among them."""
        if row.intent in (Intent.PRELOAD, Intent.WISH):
            row.intent = Intent.NONE
        for ticket in list(row.queue):
            self.reject(row, ticket, refusal)

    # Workers

    def touch(self, row: Row) -> None:
        self.touched[row] = True

    def touch_requests(self, row: Row) -> None:
        """Like `touch`, but spares every request the cost of checking the model's state again."""
        self.touched.setdefault(row, row.state is State.LOADING)

    def move(self, row: Row, state: State) -> None:
        if state not in TRANSITIONS[row.state]:
            raise IllegalTransition(f"{row.name}: {row.state} to {state}")
        row.state = state
        self.commands.append(Changed(row.name, state))
        self.touch(row)
        self.replan = True

    def start(self, row: Row, expected_bytes: int, spare: SpareRecord | None, prefetch: bool) -> WorkerRecord:
        worker = row.worker = WorkerRecord(
            id=self.spares.pop(spare.id).id if spare else self.new_worker_id(),
            allowed_bytes=expected_bytes,
            measured_bytes=spare.measured_bytes if spare else 0,
            revision=row.profile.revision,
            started_at=self.now,
            last_used_at=self.now,
            prefetched=prefetch,
        )
        self.resident[worker.id] = row
        if row.intent is Intent.PRELOAD:
            row.intent = Intent.NONE
        if row.waiter:
            self.line.leave(row.waiter)
        self.commands.append(Start(worker.id, row.name, expected_bytes, prefetch))
        self.move(row, State.LOADING)
        return worker

    def drain(self, row: Row, cause: Cause, final: bool = False) -> None:
        """The worker takes no more requests. A worker that is still loading does so once it has taken the first."""
        worker = row.worker
        if worker is None or row.state is State.STOPPING:
            return
        if row.state is State.READY:
            self.move(row, State.DRAINING)
        if worker.departure is None or (final and not worker.departure.final):
            worker.departure = Departure(cause, worker.departure.since if worker.departure else self.now, final)
            self.replan = True

    def call_off_drain(self, row: Row, worker: WorkerRecord) -> None:
        worker.departure = None
        self.move(row, State.READY)

    def stop(self, row: Row, cause: Cause, cut: Refusal | None = None, at_once: bool = False) -> None:
        """`cut` ends the requests that it still runs. `at_once` leaves it no time to save its prompts."""
        worker = row.worker
        if worker is None or row.state is State.STOPPING:
            return
        if cut:
            self.commands += [Cut(ticket, cut) for ticket in worker.leases]
        has_prompts = row.state is not State.LOADING and not worker.prefetched
        save = has_prompts and worker.condition is Condition.UP and cause.reason is not Reason.PRESSURE and not at_once
        if worker.departure and worker.departure.final and cause.reason not in (Reason.FAILURE, Reason.MANUAL):
            cause = worker.departure.cause  # it was leaving already, so the first reason is the true one
        worker.departure = Departure(cause, self.now, final=True)
        if cause.reason in (Reason.CAPACITY, Reason.BUDGET):
            self.last_evicted = row
        self.settle_guess(row, used=False)
        self.commands.append(Stop(worker.id, cause, self.now - worker.last_used_at, save))
        self.move(row, State.STOPPING)

    def stop_spare(self, spare: SpareRecord, reason: Reason) -> None:
        if spare.departure is None:
            spare.departure = Departure(Cause(reason), self.now, final=True)
            self.commands.append(Stop(spare.id, Cause(reason)))

    def settle_guess(self, row: Row, used: bool) -> None:
        if row.worker and row.worker.prefetched:
            row.worker.prefetched = False
            self.commands.append(Guessed(row.name, used))
            self.replan = True

    def forgive(self, row: Row) -> None:
        """Forget what went wrong with a model, since what caused it has changed."""
        row.backoff, row.error, row.oversize_bytes = Backoff(), None, 0
        self.touch(row)
