"""The scheduler's state, and the few moves that change it. The rules for when to make them live elsewhere."""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from router.scheduler.commands import Cause, Changed, Command, Cut, Grant, Refusal, Reject, Start, Stop
from router.scheduler.demand import Demand, Use
from router.scheduler.events import Limits, Profile
from router.scheduler.states import TRANSITIONS, IllegalTransition, Reason, State

FIRST_BACKOFF_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60.0


def backoff_seconds(failures: int) -> float:
    return min(LONGEST_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16))


@dataclass(slots=True, eq=False)
class Ticket:
    """A request, from its arrival until it leaves."""

    id: int
    row: "Row"
    label: str
    since: float  # when it arrived or, once it has a lease, when it got it
    keep_alive_seconds: float | None


@dataclass(slots=True, eq=False)
class Worker:
    id: int
    expected_bytes: int
    started_at: float
    measured_bytes: int = 0
    revision: str = ""
    unknown_size: bool = False
    warmed: bool = False  # as a spare, it has done its imports
    head_start: bool = False  # the next spare waits for its first answer
    leases: dict[int, Ticket] = field(default_factory=dict)
    last_used_at: float = 0.0
    keep_alive_seconds: float | None = None
    owed_through: int = -1  # tickets up to this one waited for the load, and are served even during a drain
    cause: Cause | None = None  # why it is on its way out
    doomed: bool = False  # a drain that can't be called off
    draining_since: float = 0.0

    @property
    def charged_bytes(self) -> int:
        return max(self.expected_bytes, self.measured_bytes)


@dataclass(slots=True, eq=False)
class Row:
    """A model. It has one worker at most, so a replacement always waits for the old one's exit."""

    profile: Profile
    state: State = State.UNLOADED
    worker: Worker | None = None
    queue: OrderedDict[int, Ticket] = field(default_factory=OrderedDict)
    preloading: bool = False
    removed: bool = False
    in_line_since: float = 0.0
    drains_from: float = -math.inf  # when its victims first began to drain; stale if before `in_line_since`
    timeouts_from: float = 0.0  # its own download and load don't count as waiting for room
    blockers: tuple["Row", ...] = ()
    failures: int = 0
    retry_at: float = 0.0
    error: str | None = None
    refusing: bool = False  # after a failed start, requests aren't kept waiting through the backoff
    oversize_bytes: int = 0  # what it measured at readiness, if that was too much
    use: Use = field(default_factory=Use)
    wake_at: float = math.inf

    @property
    def name(self) -> str:
        return self.profile.name


class Table:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.now = 0.0
        self.rows: dict[str, Row] = {}
        self.tickets: dict[int, Ticket] = {}
        self.resident: dict[int, Row] = {}  # by worker id
        self.spares: dict[int, Worker] = {}
        self.pins: dict[str, Row] = {}  # without those that an operator has unloaded
        self.line: OrderedDict[str, Row] = OrderedDict()  # models that wait for room, the first to ask first
        self.demand = Demand()
        self.shutdown_at: float | None = None
        self.commands: list[Command] = []
        self.touched: dict[Row, None] = {}
        self.replan = False
        self.replan_at = math.inf
        self._timers: list[tuple[float, str]] = []
        self._last_worker_id = 0

    @property
    def charged_bytes(self) -> int:
        return sum(worker.charged_bytes for worker in self.workers())

    def workers(self) -> list[Worker]:
        return [row.worker for row in self.resident.values() if row.worker] + list(self.spares.values())

    def new_worker(self, expected_bytes: int) -> Worker:
        self._last_worker_id += 1
        return Worker(self._last_worker_id, expected_bytes, self.now)

    def touch(self, row: Row) -> None:
        self.touched[row] = None

    def move(self, row: Row, state: State) -> None:
        if state not in TRANSITIONS[row.state]:
            raise IllegalTransition(f"{row.name}: {row.state} to {state}")
        row.state = state
        self.commands.append(Changed(row.name, state))
        self.touch(row)
        self.replan = True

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

    def grant(self, ticket: Ticket, worker: Worker) -> None:
        del ticket.row.queue[ticket.id]
        worker.leases[ticket.id] = ticket
        ticket.since = worker.last_used_at = self.now
        if ticket.keep_alive_seconds is not None:
            worker.keep_alive_seconds = ticket.keep_alive_seconds
        self.commands.append(Grant(ticket.id, worker.id))

    def reject(self, ticket: Ticket, refusal: Refusal) -> None:
        del ticket.row.queue[ticket.id], self.tickets[ticket.id]
        self.commands.append(Reject(ticket.id, refusal))
        self.touch(ticket.row)

    def reject_all(self, row: Row, refusal: Refusal) -> None:
        row.preloading = False
        for ticket in list(row.queue.values()):
            self.reject(ticket, refusal)
        self.touch(row)

    def start(self, row: Row, expected_bytes: int, spare: Worker | None) -> Worker:
        worker = self.spares.pop(spare.id) if spare else self.new_worker(0)
        worker.expected_bytes = expected_bytes
        worker.started_at = worker.last_used_at = self.now
        worker.revision = row.profile.revision
        worker.unknown_size = row.profile.expected_bytes is None
        row.worker, row.preloading, row.refusing, row.blockers = worker, False, False, ()
        self.resident[worker.id] = row
        del self.line[row.name]
        self.commands.append(Start(worker.id, row.name, expected_bytes))
        self.move(row, State.LOADING)
        return worker

    def drain(self, row: Row, cause: Cause) -> None:
        if row.worker and row.state is State.READY:
            row.worker.cause, row.worker.draining_since = cause, self.now
            self.move(row, State.DRAINING)

    def doom(self, row: Row, cause: Cause) -> None:
        """Drain for good. Only an operator's unload lets those who waited for the load be served first."""
        worker = row.worker
        if worker is None or row.state is State.STOPPING:
            return
        self.drain(row, cause)
        if not worker.doomed or cause.reason is not Reason.MANUAL:
            worker.doomed, worker.cause = True, cause
        if cause.reason is not Reason.MANUAL:
            worker.owed_through = -1
            if row.state is State.LOADING:
                self.stop(row, cause)
        self.touch(row)

    def stop(self, row: Row, cause: Cause, cut: Refusal | None = None) -> None:
        worker = row.worker
        if worker is None or row.state is State.STOPPING:
            return
        if cut:
            self.commands += [Cut(ticket, cut) for ticket in worker.leases]
        if worker.doomed and worker.cause and cause.reason not in (Reason.FAILURE, Reason.MANUAL):
            cause = worker.cause  # whoever gets its room, that isn't why it goes
        worker.cause = cause
        self.commands.append(Stop(worker.id, cause, self.now - worker.last_used_at))
        self.move(row, State.STOPPING)

    def stop_spare(self, spare: Worker, reason: Reason) -> None:
        if spare.cause is None:
            spare.cause = Cause(reason)
            self.commands.append(Stop(spare.id, spare.cause))

    def live_spares(self) -> list[Worker]:
        return [spare for spare in self.spares.values() if spare.cause is None]

    def back_off(self, row: Row, error: str) -> None:
        row.failures += 1
        row.retry_at = self.now + backoff_seconds(row.failures)
        row.error = error

    def fail_start(self, row: Row, refusal: Refusal) -> None:
        self.back_off(row, refusal.message)
        row.refusing = True
        self.reject_all(row, refusal)
        self.stop(row, Cause(Reason.FAILURE, refusal.message))
