"""The pool's place around a scheduler, with no processes and no clock.

It knows only the events that it sent and the commands that came back, so its checks don't lean on the scheduler's own
books. They run on every command, in every test that uses it.
"""

import dataclasses
import math
from dataclasses import dataclass, field

from router.memory import Level, SystemMemory
from router.scheduler import Scheduler, commands, events
from router.scheduler.events import Limits, Profile
from router.scheduler.states import Reason

GB = 10**9
BARE_GB = 0.2  # a worker that has freed its weights
FOR_ROOM = (Reason.CAPACITY, Reason.BUDGET, Reason.PRESSURE, Reason.IDLE)


def profile(name, size=1, **fields):
    size_bytes = None if size is None else int(size * GB)
    return Profile(**{"name": name, "expected_bytes": size_bytes, "least_bytes": size_bytes or 0, **fields})


@dataclass
class Process:
    id: int
    model: str | None
    expected: int  # its size at the start, and then what it has been allowed
    measured: int = 0
    ready: bool = False
    dead: bool = False
    stop: commands.Cause | None = None
    leases: set = field(default_factory=set)
    guess: bool = False
    wants: int = 0
    waiting: int = 0
    allow: commands.Allow | None = None
    saves: bool = False
    least: int = 0
    cached: int = 0
    shed: int = 0  # what it has been told to free
    has_begun: bool = False  # its answers can't be handed back
    makes_way_since: float = math.inf

    @property
    def charge(self):
        return max(self.expected, self.measured)


class World:
    """Checks are answered at once, with the model's entry in `broken`, unless `holds_checks` is set."""

    def __init__(self, *profiles, **limits):
        self.now = 0.0
        self.limits = Limits(**{"prefetch": "off", **limits})
        self.scheduler = Scheduler(self.limits)
        self.profiles = {}
        self.processes = {}
        self.waiting = {}  # ticket -> model
        self.answers = {}  # ticket -> the Grant or Reject
        self.cuts = {}
        self.uncapped = set()
        self.unpinned_by_operator = set()
        self.fetching = set()
        self.checking = set()
        self.checked_at = {}
        self.holds_checks = False
        self.broken = {}
        self.wished = set()
        self.unloaded = set()  # by the operator, and not asked for since
        self.priorities = {}
        self.arrivals = {}  # ticket -> when it first came, and with what
        self.guesses = []  # (model, whether it was used)
        self.loads = []
        self.stops = []
        self.notices = []
        self.warmed = []
        self.wake_at = math.inf
        self.shutdown_at = math.inf
        self.is_critical = False
        self.tickets = 0
        self.configure(*profiles)

    # What happens

    def send(self, event):
        answer = self.scheduler.handle(event, self.now)
        for command in answer:
            getattr(self, f"_on_{type(command).__name__.lower()}")(command, event)
        while self.checking and not self.holds_checks:
            self.checked(min(self.checking))
        return answer

    def configure(self, *profiles, removed=(), **limits):
        self.limits = dataclasses.replace(self.limits, **limits)
        self.profiles |= {each.name: each for each in profiles}
        for name in removed:
            self.profiles.pop(name, None)
        self.unloaded -= {*removed, *(each.name for each in profiles if each.preload or each.pinned)}
        self.send(events.Configured(profiles, tuple(removed), self.limits))

    def ask(self, model, **fields):
        self.tickets += 1
        self.waiting[self.tickets] = model
        self.arrivals[self.tickets] = self.now - fields.get("waited_seconds", 0), fields
        self.unloaded.discard(model)
        if model in self.profiles:
            self.priorities[self.tickets] = fields.get("priority") or self.profiles[model].priority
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
        self.checked_at[model] = self.now
        if not error and model in self.profiles:
            self.configure(dataclasses.replace(self.profiles[model], fetched=True))
        self.send(events.Fetched(model, error))

    def checked(self, model):
        self.checking.remove(model)
        self.checked_at[model] = -math.inf if model in self.broken else self.now
        self.send(events.Checked(model, self.broken.get(model)))

    def want(self, model, size, waiting=0, least=None, cached=0):
        process = self.process(model)
        process.wants, process.waiting, process.allow = round(size * GB), waiting, None
        process.least, process.cached = round((size if least is None else least) * GB), round(cached * GB)
        if process.wants < process.expected:
            process.expected, process.measured = process.wants, min(process.measured, process.wants)
            process.shed = 0
        self.send(events.Wants(process.id, process.wants, process.least, waiting, process.cached))
        assert process.allow or process.stop, "a worker's question went unanswered"
        return process.allow

    def hand_back(self, model):
        """The worker returns the requests that wait for memory, and they are queued again."""
        process = self.process(model)
        tickets = sorted(process.leases)[-process.waiting :]
        self.want(model, process.expected / GB)
        for ticket in tickets:
            self.leave(ticket)
        arrivals = (self.arrivals[ticket] for ticket in tickets)
        return [self.ask(model, **fields | {"waited_seconds": self.now - time}) for time, fields in arrivals]

    def let_workers_answer(self):
        """Each does what the protocol says of `shed` and `make_way`."""
        for process in list(self.processes.values()):
            model, least, size = process.model, process.least / GB, process.expected / GB
            if process.stop or process.dead:
                continue
            if shed := min(process.shed, process.cached):
                size, cached = (process.expected - shed) / GB, (process.cached - shed) / GB
                if process.wants:
                    self.want(model, size, process.waiting, least, cached)
                else:
                    self.rest(model, size, cached)
            elif process.waiting and process.leases and process.allow.make_way:
                if not process.has_begun:
                    self.hand_back(model)
                    continue
                kept = BARE_GB if self.now >= process.makes_way_since + 2 else 1
                if process.expected < process.least and kept < size:
                    self.want(model, kept, len(process.leases), least)

    def rest(self, model, size, cached=0):
        process = self.process(model)
        process.expected = process.measured = round(size * GB)
        process.wants = process.least = process.waiting = process.shed = 0
        process.cached, process.has_begun = round(cached * GB), False
        self.send(events.Rests(process.id, process.measured, process.cached))

    def wish(self, model):
        self.wished.add(model)
        self.unloaded.discard(model)
        self.send(events.Wish(model))

    def unload(self, model, force=False):
        self.wished.discard(model)
        self.unloaded.add(model)
        self.unpinned_by_operator.add(model)
        self.send(events.Unload(model, force))

    def shut_down(self, timeout):
        self.shutdown_at = self.now + timeout
        self.send(events.Shutdown(timeout))

    def sample(self, others=None, total=100, level=Level.NORMAL, swap=0, **sizes):
        """`others` is what other programs use, in GB."""
        for model, size in sizes.items():
            self.process(model).measured = int(size * GB)
        measured = {process.id: process.measured for process in self.processes.values()}
        system = None
        if others is not None:
            system = SystemMemory(
                total * GB, int((total - others) * GB) - sum(measured.values()), level, None, int(swap * GB)
            )
            self.is_critical = level is Level.CRITICAL and math.isfinite(self.limits.pressure_threshold_bytes)
        self.send(events.Sampled(measured, system))

    def wait(self, seconds):
        """Time passes, and the scheduler is woken only when it asked to be."""
        until = self.now + seconds
        while self.wake_at <= until:
            self.now, self.wake_at = max(self.now, self.wake_at), math.inf
            self.send(events.Tick())
        self.now = until

    def run(self, model, size=None, **fields):
        """Ask for a model and let whatever that takes happen. Returns the ticket, with its lease."""
        ticket = self.ask(model, **fields)
        while ticket in self.waiting:
            if stopping := [process for process in self.processes.values() if process.stop]:
                self.exit(stopping[0])
            else:
                self.ready(model, size)
        return ticket

    def use(self, *models, **fields):
        for model in models:
            self.leave(self.run(model, **fields))
            self.wait(0.001)

    # What can be seen

    def process(self, model):
        return next((process for process in self.processes.values() if process.model == model), None)

    def state(self, model):
        return self.scheduler.table.models[model].state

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
            places = self.profiles[process.model].max_concurrency
            assert len(process.leases) < places
            low = sum(self.priorities[ticket] == "low" for ticket in (*process.leases, command.ticket))
            assert low < places or places == 1 or self.priorities[command.ticket] != "low", "low work took every place"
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
        process.guess = command.prefetch
        if command.prefetch:
            self._check_guess(command.model)
        self.loads.append(command.model)
        assert self.resident_count <= self.limits.max_resident, "a load went over the cap"
        assert self.charged <= self.limits.budget_bytes, "a load went over the budget"

    def _check_guess(self, model):
        assert self.limits.prefetch != "off"
        assert model not in self.unloaded, "a guess undid an operator's unload"
        assert not self.scheduler.pressure.is_active, "a guess ran under pressure"
        loading = [each for each in self.processes.values() if each.model and not (each.ready or each.stop)]
        assert all(each.guess for each in loading), "a guess was loaded beside a model that somebody asked for"

    def _on_guessed(self, command, event):
        process = self.process(command.model)
        assert process.guess, "a guess was counted twice"
        assert command.used == (event == events.Wish(command.model) or command.model in self.waiting.values())
        process.guess = False
        self.guesses.append((command.model, command.used))

    def _on_allow(self, command, _):
        process = self.processes[command.worker]
        assert not process.stop
        assert command.size_bytes >= process.expected, "a worker lost room that it had not given back"
        declared = process.model in self.profiles and self.profiles[process.model].declared
        grew = command.size_bytes > process.charge and not declared
        process.expected, process.allow = command.size_bytes, command
        process.makes_way_since = min(process.makes_way_since, self.now) if command.make_way else math.inf
        assert not command.coming or process.expected < process.least, "room was made for more than the least"
        if grew:
            assert command.size_bytes <= max(process.wants, process.least), "a worker got more than it asked for"
            assert command.size_bytes <= self.profiles.get(process.model, Profile("")).limit_bytes
            assert self.charged - self._bare_bytes_in_the_way(process) <= self.limits.budget_bytes, "growth overdrew"

    def _bare_bytes_in_the_way(self, grower):
        """Processes with nothing left to free, if an answer can't be finished beside them."""
        others = [each for each in self.processes.values() if each is not grower and each.leases and each.waiting]
        bare_bytes = sum(each.charge for each in others if each.has_begun and each.expected <= BARE_GB * GB)
        return bare_bytes if grower.expected <= grower.least else 0

    def _on_shed(self, command, _):
        process = self.processes[command.worker]
        assert not process.stop
        assert 0 < command.size_bytes <= process.cached, "a worker was to shed more than its cache"
        process.shed = command.size_bytes

    def _on_check(self, command, _):
        assert command.model not in self.checking
        self.checking.add(command.model)

    def _on_startspare(self, command, _):
        self.processes[command.worker] = Process(command.worker, None, (130 if command.model else 150) * 10**6)
        self.warmed += [command.model] if command.model else []
        assert self.charged <= self.limits.budget_bytes, "a spare went over the budget"

    def _on_stop(self, command, event):
        process = self.processes[command.worker]
        assert not process.stop
        assert process.dead or not process.leases, "a leased worker was stopped without cause"
        pinned = process.model in self.profiles and self.profiles[process.model].pinned
        if pinned and process.model not in self.unpinned_by_operator:
            assert command.cause.reason not in FOR_ROOM, "a pinned worker was evicted"
        assert not process.guess, "a wasted guess wasn't counted"
        self._check_beneficiary(command.cause)
        hurried = process.dead or self.is_critical or event == events.Unload(process.model, True)
        assert not (command.save_prompts and (hurried or not process.ready)), "prompts were saved at the wrong time"
        process.stop, process.saves = command.cause, command.save_prompts
        self.stops.append((process.model, command.cause.reason))

    def _check_beneficiary(self, cause):
        """An eviction names the model that it is for."""
        words = cause.detail.split()
        if cause.reason not in FOR_ROOM or self.cuts:
            return
        if words[:2] == ["to", "prefetch"]:
            assert self.limits.prefetch == "swap", "a guess evicted a model"
        elif words[:1] == ["for"] and len(words) == 2:
            asked_for = words[1] in (*self.waiting.values(), *self.wished) or self.profiles[words[1]].pinned
            assert asked_for, "a model that nobody asked for evicted another"
        else:
            return
        assert self.checked_at.get(words[-1], -math.inf) >= self.now - 2, "an eviction for a model that wasn't checked"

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
