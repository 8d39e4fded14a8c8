"""The planner's and the prompt cache's promises, from outside, for any order of what clients and the router do.

`ENGINE_EXAMPLES` sets the length, and makes the examples differ from run to run.
"""

import math
import operator
import os
import random
import shutil
import tempfile
from itertools import takewhile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.workers.engine.pretend import TOKEN_BYTES, WEIGHTS_BYTES, Worker, cold_answer
from workers.runtime.allowance import HandedBack
from workers.text.engine import planner
from workers.text.engine.cache.tree import BLOCK_TOKENS
from workers.text.engine.interface import PRIORITIES, Admitted, Ended, Failed

# What Python adds to each block is in no estimate. A real charge has a pool of megabytes for such things.
OVERHEAD_BYTES = 16 * TOKEN_BYTES
picks = st.integers(0, 10**6)


def shared(first, second):
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


class Engine(RuleBasedStateMachine):
    @initialize(
        is_recurrent=st.booleans(),
        has_store=st.booleans(),
        most_tokens=st.sampled_from([400, 1500, 10**6]),
        hidden_tokens=st.sampled_from([0, 0, 60]),
    )
    def begin(self, is_recurrent, has_store, most_tokens, hidden_tokens=0):
        self.store = Path(tempfile.mkdtemp())
        self.worker = Worker(is_recurrent, self.store / "model" if has_store else None, most_tokens)
        self.worker.hidden_bytes = hidden_tokens * TOKEN_BYTES
        self.has_lost_nothing = True
        self.promised = {}

    @rule(
        earlier=picks,
        kept_share=st.sampled_from([0, 0.4, 0.9, 1]),
        new_tokens=st.sampled_from([1, 20, 300, 700]),
        max_tokens=st.sampled_from([1, 5, 120]),
        key=st.sampled_from(["", "", "other"]),
        priority=st.sampled_from(PRIORITIES),
    )
    def arrive(self, earlier, kept_share, new_tokens, max_tokens, key, priority):
        """It goes on from an earlier conversation, or edits it."""
        worker, tokens, marks = self.worker, [], []
        if others := list(worker.events):
            other = others[earlier % len(others)]
            tokens = other.tokens[: int(kept_share * len(other.tokens))]
            marks = [mark for mark in other.order.prompt.checkpoints[:-1] if mark <= len(tokens)]
        tokens += random.Random(earlier).choices(range(100), k=new_tokens)
        job = worker.submit([*tokens, 101, 102], max_tokens, [*marks, len(tokens), len(tokens) + 1], key, priority)
        self.promised[job] = max((self._promise(job, other) for other in others), default=0)

    def _promise(self, job, other):
        """How much of it need not be read again, because `other` has read that."""
        if other.order.key != job.order.key or other in self.worker.jobs.running or not self._is_whole(other):
            return 0
        tokens = min(shared(job.tokens, other.tokens[:-1]), len(job.tokens) - 1)
        if not self.worker.model.fixed_bytes:
            return tokens - BLOCK_TOKENS + 1
        return other.order.prompt.checkpoints[-2] if other.order.prompt.checkpoints[-2] <= tokens else 0

    def _is_whole(self, job):
        return job.generated_tokens == job.order.max_tokens

    @rule(count=st.sampled_from([1, 3, 12, 150]))
    def work(self, count):
        for _ in range(count):
            if not self.worker.is_idle:
                self._step()

    def _step(self):
        worker = self.worker
        plan, before_bytes = worker.plan(), worker.held_bytes
        assert worker.plan() == plan, "planning changed something"
        if isinstance(plan.step, planner.Work):
            assert before_bytes + plan.size_bytes <= worker.charge_bytes
        if isinstance(plan.step, planner.Shed) and not worker.folder:
            self.has_lost_nothing = False
        waiting = [job for job in worker.jobs.waiting if not job.is_admitted]
        if isinstance(worker.step(), planner.Answer):
            worker.cache.write_ahead()
        assert worker.held_bytes <= max(before_bytes, worker.charge_bytes) + OVERHEAD_BYTES + worker.hidden_bytes
        for job in (each for each in waiting if each.is_admitted):
            peers = [each for each in worker.events if each is not job and each.order.key == job.order.key]
            assert job.cached_tokens <= max((shared(job.tokens, each.tokens) for each in peers), default=0)
            # A job that takes blocks for its own, for want of room, has them to itself while it runs.
            is_taken = any(isinstance(step, planner.Start) and step.takes for step in worker.steps)
            assert job.cached_tokens >= self.promised[job] or not self.has_lost_nothing or is_taken

    @rule(pick=picks, act=st.sampled_from(["cancel", "pause", "go on"]))
    def client(self, pick, act):
        if jobs := [*self.worker.jobs.running, *self.worker.jobs.waiting]:
            job = jobs[pick % len(jobs)]
            job.cancel() if act == "cancel" else job.pause(act == "pause")

    @rule(more_tokens=st.sampled_from([0, 30, 400, 10**6]), is_coming=st.booleans(), makes_way=st.booleans())
    def router_answers(self, more_tokens, is_coming, makes_way):
        worker = self.worker
        worker.charge_bytes = min(worker.most_bytes, worker.held_bytes + more_tokens * TOKEN_BYTES)
        worker.is_coming = is_coming and worker.charge_bytes < worker.most_bytes
        worker.make_way_since = min(worker.make_way_since, worker.now) if makes_way else math.inf

    @rule(size_tokens=st.sampled_from([1, 300, 10**6]))
    def router_takes_room_back(self, size_tokens):
        before_bytes, size_bytes = self.worker.cache.size_bytes, size_tokens * TOKEN_BYTES
        self.worker.cache.shed(size_bytes)
        assert self.worker.cache.size_bytes <= max(0, before_bytes - size_bytes)
        self.has_lost_nothing &= bool(self.worker.folder)

    @rule(seconds=st.sampled_from([1, 10, 100]))
    def time_passes(self, seconds):
        self.worker.now += seconds
        self.worker.cache.write_ahead()

    @precondition(lambda self: self.worker.folder and self.worker.is_idle)
    @rule()
    def swap(self):
        self.worker.swap()

    @rule(pick=picks, is_cut=st.booleans())
    def lose_a_file(self, pick, is_cut):
        if files := sorted(self.store.glob("*/*.prompt")):
            file = files[pick % len(files)]
            os.truncate(file, file.stat().st_size - 1) if is_cut else file.unlink()
            self.worker.writes[file.stem.rpartition("-")[2]] = 0
            self.has_lost_nothing = False

    @invariant()
    def answers_are_those_of_a_cold_run(self):
        for job in self.worker.events:
            answer = self.worker.answer(job)
            assert answer == cold_answer(job.order)[: len(answer)]

    @invariant()
    def no_block_is_written_twice(self):
        assert max(self.worker.writes.values(), default=0) <= 1

    def teardown(self):
        """With all that it can get, every answer is finished, unless it could never fit."""
        if not hasattr(self, "worker"):
            return
        worker = self.worker
        try:
            self.router_answers(10**7, is_coming=False, makes_way=False)
            for job in worker.events:
                job.pause(False)
            while not worker.is_idle:
                self._step()
                assert len(worker.steps) < 50_000, "it never finishes"
            if worker.folder:
                worker.swap()
            self.no_block_is_written_twice()
            self.answers_are_those_of_a_cold_run()
            for job, events in worker.events.items():
                self._check_end(job, events)
        finally:
            shutil.rmtree(self.store)

    def _check_end(self, job, events):
        lasts = [event for event in events if isinstance(event, Ended | Failed)]
        assert events.count(Admitted()) <= 1
        assert lasts == events[-1:] or (job.is_cancelled and not lasts)
        if lasts and not self._is_whole(job):
            if isinstance(lasts[0], Failed) and isinstance(lasts[0].error, HandedBack):
                assert len(events) == 1
            else:
                room_bytes = self.worker.most_bytes - WEIGHTS_BYTES - self.worker.hidden_bytes
                assert self.worker.model.least_bytes(job, len(job.tokens)) > planner.SAFE_SHARE * room_bytes


TestEngine = Engine.TestCase
TestEngine.settings = settings(
    max_examples=int(os.environ.get("ENGINE_EXAMPLES", 150)),
    stateful_step_count=40,
    derandomize="ENGINE_EXAMPLES" not in os.environ,
    database=None,
    phases=[Phase.generate],  # shrinking takes five minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_tokens_that_lie_on_two_branches_are_kept_once():
    state = Engine()
    state.begin(is_recurrent=False, has_store=False, most_tokens=400)
    short = (0, 0, 1, "high")
    arrivals = [short, short, (0, 0, 700, "high"), short, (414, 0.4, 20, "high"), short, (232, 0.9, 1, "normal")]
    arrivals += [(1, 0, 1, "high"), (76870, 0.9, 1, "low"), short, short, short, (284, 0.9, 1, "high")]
    for earlier, kept_share, new_tokens, priority in arrivals:
        state.arrive(earlier, kept_share, new_tokens, max_tokens=1, key="", priority=priority)
    state.teardown()
    assert state.worker.held_bytes <= state.worker.most_bytes


@pytest.mark.parametrize("seed", [86, 94, 111])
def test_in_a_crowd_a_start_that_left_memory_is_charged_before_it_is_shared_again(seed):
    pick, state = random.Random(seed), Engine()
    state.begin(pick.random() < 0.3, pick.random() < 0.7, pick.choice([400, 1500]))
    choices = ([0, 0.4, 0.9, 1], [1, 20, 300, 700], [1, 5, 120], ["", "", "other"], PRIORITIES)
    for _ in range(pick.choice([8, 16, 40])):
        state.arrive(pick.randrange(10**6), *map(pick.choice, choices))
    state.teardown()
    assert any(isinstance(step, planner.Share) for step in state.worker.steps)
