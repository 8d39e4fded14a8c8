"""The pool's place around a scheduler, with no processes and no clock.

It knows only the events that it sent and the commands that came back, so its checks don't lean on the scheduler's own
books. They run on every command, in every test that uses it.
"""

import dataclasses
import math
from dataclasses import dataclass, field

from router.memory import SystemMemory
from router.scheduler import Scheduler, commands, events
from router.scheduler.events import Limits, Profile
from router.scheduler.states import Reason

GB = 10**9
FOR_ROOM = (Reason.CAPACITY, Reason.BUDGET, Reason.PRESSURE, Reason.IDLE)


def profile(name, size=1, **fields):
    size_bytes = None if size is None else int(size * GB)
    return Profile(**{"name": name, "expected_bytes": size_bytes, "least_bytes": size_bytes or 0, **fields})


@dataclass
class Process:
    id: int
    model: str | None
    expected: int
    measured: int = 0
    ready: bool = False
    dead: bool = False
    stop: commands.Cause | None = None
    leases: set = field(default_factory=set)

    @property
    def charge(self):
        return max(self.expected, self.measured)


class World:
    def __init__(self, *profiles, **limits):
        self.now = 0.0
        self.limits = Limits(**limits)
        self.scheduler = Scheduler(self.limits)
        self.profiles = {}
        self.processes = {}
        self.waiting = {}  # ticket -> model
        self.answers = {}  # ticket -> the Grant or Reject
        self.cuts = {}
        self.uncapped = set()
        self.unpinned_by_operator = set()
        self.fetching = set()
        self.loads = []
        self.stops = []
        self.notices = []
        self.warmed = []
        self.wake_at = math.inf
        self.shutdown_at = math.inf
        self.tickets = 0
        self.configure(*profiles)

    # What happens

    def send(self, event):
        answer = self.scheduler.handle(event, self.now)
        for command in answer:
            getattr(self, f"_on_{type(command).__name__.lower()}")(command, event)
        return answer

    def configure(self, *profiles, removed=(), **limits):
        self.limits = dataclasses.replace(self.limits, **limits)
        self.profiles |= {each.name: each for each in profiles}
        for name in removed:
            self.profiles.pop(name, None)
        self.send(events.Configured(profiles, tuple(removed), self.limits))

    def ask(self, model, **fields):
        self.tickets += 1
        self.waiting[self.tickets] = model
        if fields.get("uncapped"):
            self.uncapped.add(self.tickets)
        self.send(events.Arrived(self.tickets, model, **fields))
        return self.tickets

    def leave(self, ticket):
        if self.waiting.pop(ticket, None):
            self.answers[ticket] = None
        for process in self.processes.values():
            process.leases.discard(ticket)
        self.send(events.Left(ticket))

    def ready(self, model, size=None):
        process = self.process(model)
        process.ready = True
        process.measured = process.expected if size is None else int(size * GB)
        self.send(events.Ready(process.id, process.measured))

    def die(self, process, cause="it exited with status 1."):
        process.dead = True
        self.send(events.Died(process.id, cause))

    def exit(self, process):
        process = self.process(process) if isinstance(process, str) else process
        assert process.stop
        del self.processes[process.id]
        self.send(events.Exited(process.id))

    def fetched(self, model, error=None):
        self.fetching.remove(model)
        if not error and model in self.profiles:
            self.configure(dataclasses.replace(self.profiles[model], fetched=True))
        self.send(events.Fetched(model, error))

    def unload(self, model, force=False):
        self.unpinned_by_operator.add(model)
        self.send(events.Unload(model, force))

    def shut_down(self, timeout):
        self.shutdown_at = self.now + timeout
        self.send(events.Shutdown(timeout))

    def sample(self, others=None, total=100, warned=False, **sizes):
        """`others` is what other programs use, in GB."""
        for model, size in sizes.items():
            self.process(model).measured = int(size * GB)
        measured = {process.id: process.measured for process in self.processes.values()}
        system = None
        if others is not None:
            system = SystemMemory(total * GB, int((total - others) * GB) - sum(measured.values()), warned)
        self.send(events.Sampled(measured, system))

    def wait(self, seconds):
        """Time passes, and the scheduler is woken only when it asked to be."""
        until = self.now + seconds
        while self.wake_at <= until:
            self.now, self.wake_at = max(self.now, self.wake_at), math.inf
            self.send(events.Tick())
        self.now = until

    def run(self, model, size=None):
        """Ask for a model and let whatever that takes happen. Returns the ticket, with its lease."""
        ticket = self.ask(model)
        while ticket in self.waiting:
            if stopping := [process for process in self.processes.values() if process.stop]:
                self.exit(stopping[0])
            else:
                self.ready(model, size)
        return ticket

    def use(self, *models):
        for model in models:
            self.leave(self.run(model))
            self.wait(0.001)

    # What can be seen

    def process(self, model):
        return next((process for process in self.processes.values() if process.model == model), None)

    def state(self, model):
        return self.scheduler.table.rows[model].state

    def granted(self, ticket):
        return isinstance(self.answers.get(ticket), commands.Grant)

    def refusal(self, ticket):
        return self.answers[ticket].refusal

    @property
    def resident_count(self):
        return sum(process.model is not None for process in self.processes.values())

    @property
    def charged(self):
        return sum(process.charge for process in self.processes.values())

    # What the scheduler asks for, and the promises that it must keep in doing so

    def _answer(self, command):
        assert command.ticket not in self.answers, "a request was answered twice"
        self.answers[command.ticket] = command
        return self.waiting.pop(command.ticket)

    def _on_grant(self, command, _):
        process = self.processes[command.worker]
        assert self._answer(command) == process.model
        assert process.ready and not process.stop and not process.dead, "a lease on a worker that doesn't serve"
        if command.ticket not in self.uncapped:
            assert len(process.leases) < self.profiles[process.model].max_concurrency
        process.leases.add(command.ticket)

    def _on_reject(self, command, _):
        self._answer(command)

    def _on_cut(self, command, event):
        process = next(process for process in self.processes.values() if command.ticket in process.leases)
        allowed = {
            "unloaded": event == events.Unload(process.model, force=True),
            "shutting_down": self.now >= self.shutdown_at,
            "drain_timeout": process.model not in self.profiles
            or math.isfinite(self.profiles[process.model].drain_timeout_seconds),
        }
        assert allowed[command.refusal.code], "a request was cut without cause"
        process.leases.remove(command.ticket)
        self.cuts[command.ticket] = command.refusal

    def _on_start(self, command, _):
        assert self.process(command.model) is None, "a second worker for one model"
        assert self.profiles[command.model].fetched
        process = self.processes.setdefault(command.worker, Process(command.worker, None, 0))
        assert process.model is None and not process.stop
        process.model, process.expected = command.model, command.expected_bytes
        self.loads.append(command.model)
        assert self.resident_count <= self.limits.max_resident, "a load went over the cap"
        assert self.charged <= self.limits.budget_bytes, "a load went over the budget"

    def _on_startspare(self, command, _):
        self.processes[command.worker] = Process(command.worker, None, 150 * 10**6)
        assert self.charged <= self.limits.budget_bytes, "a spare went over the budget"

    def _on_stop(self, command, _):
        process = self.processes[command.worker]
        assert not process.stop
        assert process.dead or not process.leases, "a leased worker was stopped without cause"
        pinned = process.model in self.profiles and self.profiles[process.model].pinned
        if pinned and process.model not in self.unpinned_by_operator:
            assert command.cause.reason not in FOR_ROOM, "a pinned worker was evicted"
        process.stop = command.cause
        self.stops.append((process.model, command.cause.reason))

    def _on_fetch(self, command, _):
        assert command.model not in self.fetching
        self.fetching.add(command.model)

    def _on_wakeat(self, command, _):
        self.wake_at = command.time

    def _on_notice(self, command, _):
        self.notices.append(command.message)

    def _on_warm(self, command, _):
        self.warmed.append(command.model)

    def _on_changed(self, command, _):
        pass
