"""Several engines and the real scheduler, talking to each other in simulated time, on a budget too small for them all.

Each side has a state machine of its own. This finds what neither can: an exchange in which both keep their word, and no
answer moves. `NEIGHBOUR_SEEDS` sets how many households are tried.
"""

import math
import os
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from router.calls.tries import HANDED_BACK_PAUSE_SECONDS
from tests.support.world import GB, World, profile
from tests.workers.engine.pretend import TOKEN_BYTES, WEIGHTS_BYTES, Worker, cold_answer
from workers.runtime import allowance
from workers.text.engine import charge, planner
from workers.text.engine.interface import PRIORITIES, Failed

BARE_BYTES = 100 * TOKEN_BYTES  # a process without its weights
RESTING_BYTES = BARE_BYTES + WEIGHTS_BYTES
TICK_SECONDS = 0.05
LONGEST_SECONDS = 600
MOST_HAND_BACKS = 40


class Neighbour(Worker):
    """A pretend engine with the real allowance and charge, joined as `Loop` joins them."""

    weights_bytes = WEIGHTS_BYTES

    def __init__(self, charge_bytes, hidden_bytes, **fields):
        super().__init__(**fields)
        self.hidden_bytes, self.inbox, self.outbox, self.tickets = hidden_bytes, deque(), deque(), {}
        self.heard_serial, self.has_rested = 0, True
        self.memory = memory = allowance.Allowance(lambda op, **said: self.outbox.append((op, said)), lambda: None)
        memory.held_bytes, memory.count_cached = lambda: BARE_BYTES + self.held_bytes, lambda: self.cache.size_bytes
        memory.wait = memory.await_answer = lambda seconds: None
        memory.begin(charge_bytes)
        memory.loaded()
        self.charge = charge.Charge(memory, self)

    def work(self, now):
        self.now = now
        while self.inbox:
            self.inbox.popleft()()
        if not self.is_idle:
            self.has_rested, room = False, self.charge.room()
            plan = self.planner.plan(self.jobs, self.cache, room, now)
            step = self.run(plan.step) if self.charge.prepare(plan, room) else None
            if isinstance(step, planner.Wait):
                self.charge.wait()
            elif isinstance(step, planner.HandBack | planner.Release):
                self.work(now)  # those take no time
        elif not self.has_rested:
            self.has_rested = True
            self.charge.rest()

    def shed(self, size_bytes):
        freed_bytes = self.cache.shed(size_bytes)
        self.charge.rest() if self.is_idle else self.charge.give_back(freed_bytes)


@dataclass(eq=False)
class Call:
    model: str
    tokens: list
    max_tokens: int
    priority: str
    asked_at: float
    due_at: float
    hand_backs: int = 0


class Household(World):
    """The pool's part: it carries messages, which take a random while, and starts and ends workers."""

    def __init__(self, pick, folder):
        self.pick, self.folder, self.neighbours = pick, folder, {}
        self.calls, self.by_ticket = [], {}
        self.names = "abc"[: pick.choice([1, 2, 2, 3])]
        pinned = self.names[: pick.choice([0, 0, 0, 1, 3])]
        # The longest request fits alone, beside the pins.
        budget_bytes = RESTING_BYTES * min(len(self.names), len(pinned) + 1) + pick.randrange(1000, 1800) * TOKEN_BYTES
        profiles = (profile(name, RESTING_BYTES / GB, pinned=name in pinned) for name in self.names)
        super().__init__(*profiles, budget_bytes=budget_bytes)

    def order(self, at):
        pick = self.pick
        tokens = pick.choices(range(100), k=pick.choice([20, 200, 400]))
        priority = pick.choice(PRIORITIES) if pick.random() < 0.4 else "normal"
        self.calls.append(Call(pick.choice(self.names), tokens, pick.choice([5, 150, 300]), priority, at, at))

    def tick(self):
        self.wait(TICK_SECONDS)
        for call in [each for each in self.calls if each.due_at <= self.now]:
            call.due_at, self.by_ticket[self.tickets + 1] = math.inf, call
            self.ask(call.model, priority=call.priority, waited_seconds=self.now - call.asked_at)
        for process in list(self.processes.values()):
            if process.stop:
                self.neighbours.pop(process.id, None)
                self.exit(process)
            elif not process.ready:
                self._load(process)
            else:
                self._serve(process, self.neighbours[process.id])
        if self.pick.random() < TICK_SECONDS:
            self.sample(
                **{self.processes[id].model: each.memory.held_bytes() / GB for id, each in self.neighbours.items()}
            )

    def _load(self, process):
        pick = self.pick
        folder = self.folder / process.model if pick.random() < 0.3 else None
        hidden_bytes = pick.choice([0, 30, 120]) * TOKEN_BYTES
        self.neighbours[process.id] = Neighbour(
            process.expected, hidden_bytes, is_recurrent=process.model == "b", folder=folder
        )
        self.ready(process.model)

    def _serve(self, process, neighbour):
        for ticket in sorted(process.leases - neighbour.tickets.keys()):
            call, neighbour.now = self.by_ticket[ticket], self.now
            neighbour.tickets[ticket] = neighbour.submit(call.tokens, call.max_tokens, priority=call.priority)
        for _ in range(self.pick.choice([0, 1, 1, 4])):
            neighbour.work(self.now)
        while neighbour.outbox and not process.stop and self.pick.random() < 0.8:
            op, said = neighbour.outbox.popleft()
            neighbour.heard_serial, size, cached = said["serial"], said["bytes"] / GB, said["cached_bytes"] / GB
            if op == "rest":
                self.rest(process.model, size, cached)
            else:
                process.has_begun = True
                self.want(process.model, size, said["waiting"], said["least_bytes"] / GB, cached)
        for ticket in [ticket for ticket, job in neighbour.tickets.items() if job.is_over]:
            job, call = neighbour.tickets.pop(ticket), self.by_ticket.pop(ticket)
            self.leave(ticket)
            if isinstance(last := neighbour.events[job][-1], Failed) and isinstance(last.error, allowance.HandedBack):
                call.due_at = self.now + HANDED_BACK_PAUSE_SECONDS
                call.hand_backs += 1
                assert call.hand_backs < MOST_HAND_BACKS, "a request goes to and fro"
            else:
                assert neighbour.answer(job) == cold_answer(job.order), f"an answer ended with {last}"
                self.calls.remove(call)

    def _on_allow(self, command, event):
        super()._on_allow(command, event)
        neighbour = self.neighbours[command.worker]
        said = (neighbour.heard_serial, command.size_bytes, command.most_bytes, command.coming, command.make_way)
        neighbour.inbox.append(lambda: neighbour.memory.allow(*said))

    def _on_shed(self, command, event):
        super()._on_shed(command, event)
        neighbour = self.neighbours[command.worker]
        neighbour.inbox.append(lambda: neighbour.shed(command.size_bytes))

    def _on_reject(self, command, _):
        raise AssertionError(f"a request was refused: {command.refusal}")


def nothing(*_):
    return 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("NEIGHBOUR_SEEDS", 40))))
def test_every_answer_that_fits_alone_is_finished_whole(seed, tmp_path, monkeypatch):
    home = Household(pick := random.Random(seed), tmp_path)
    system = SimpleNamespace(CACHE_LIMIT_BYTES=0x20000, trim=nothing, wire_charge=nothing, follow_charge=nothing)
    mlx = dict.fromkeys(["get_cache_memory", "get_active_memory", "set_cache_limit", "set_memory_limit"], nothing)
    monkeypatch.setattr(allowance, "limits", system)
    monkeypatch.setattr(charge, "limits", system)
    monkeypatch.setattr(charge, "mx", SimpleNamespace(**mlx))
    monkeypatch.setattr(charge, "time", SimpleNamespace(monotonic=lambda: home.now))
    monkeypatch.setattr(charge, "STEP_BYTES", 32 * TOKEN_BYTES)
    monkeypatch.setattr(charge, "POOL_BYTES", 32 * TOKEN_BYTES)

    for _ in range(pick.choice([2, 4, 8, 24])):
        home.order(at=pick.uniform(0, pick.choice([1, 30])))
    while home.calls:
        home.tick()
        assert home.now < LONGEST_SECONDS, [each.steps[-3:] for each in home.neighbours.values()]
