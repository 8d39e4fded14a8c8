"""The planner and the prompt cache around a pretend model that needs no MLX, with the test as the router.

The model's state for a token is a hash of the key and of all tokens up to it. Its answer follows from the last hash.
So state that came from the wrong place changes the answer.
"""

import math
from collections import Counter

import numpy as np

from workers.runtime.allowance import HandedBack
from workers.text.engine import planner
from workers.text.engine.cache.store import Payload, Store
from workers.text.engine.cache.tree import PromptCache, Rules, Trail
from workers.text.engine.interface import Order, Prompt, Token
from workers.text.engine.jobs import Job, Jobs

TOKEN_BYTES = 1024
WEIGHTS_BYTES = 200 * TOKEN_BYTES
CHECKPOINT_INTERVAL = 512
STEP_SECONDS = 0.01


def hashes(last, tokens):
    return [last := hash((last, token)) for token in tokens]


def seed(key):
    return sum(key.encode())


def cold_answer(order):
    last, answer = hashes(seed(order.key), order.prompt.tokens)[-1], []
    while len(answer) < order.max_tokens:
        answer.append(last % 100)
        (last,) = hashes(last, answer[-1:])
    return answer


class Model:
    """Both the backend and its estimates. A job's `layers` are its hashes."""

    reads_together = skips_padding = True
    quantized_from = math.inf
    weights_bytes = WEIGHTS_BYTES

    def __init__(self, is_recurrent):
        self.fixed_bytes = TOKEN_BYTES * is_recurrent

    def unembedded(self, job):
        return None

    def next_stop(self, job, wanted):
        return max(job.position, min(wanted, len(job.tokens) - 1))

    def is_about_to_lose_state(self, job):
        return False

    def state_bytes(self, tokens, rows=1):
        return rows * (self.fixed_bytes + TOKEN_BYTES * (tokens + 1))

    def block_bytes(self, tokens):
        return TOKEN_BYTES * tokens

    def checkpoint_bytes(self, tokens):
        return self.fixed_bytes

    def held_bytes(self, rows):
        return len(rows) * (self.fixed_bytes + TOKEN_BYTES * max(job.position for job in rows))

    def read_bytes(self, jobs, stops):
        return TOKEN_BYTES * len(jobs) * max(stop - job.position for job, stop in zip(jobs, stops, strict=True))

    def answer_bytes(self, rows):
        return TOKEN_BYTES * len(rows)

    def least_bytes(self, job, tokens):
        return self.state_bytes(tokens) + TOKEN_BYTES * planner.SMALLEST_STEP_TOKENS + self.fixed_bytes


class CountingStore(Store):
    def __init__(self, folder, writes):
        super().__init__(folder, 2**40, "identity", lambda event: None, lambda: None)
        self.writes = writes

    def write(self, blocks, deadline):
        self.writes.update(name for _, name, *_ in blocks)
        return super().write(blocks, deadline)


class Picked:
    def __init__(self, token):
        self.read = lambda: (token, 0.0, ())


class Worker:
    def __init__(self, is_recurrent=False, folder=None, most_tokens=10**6, step_tokens=256):
        """`most_tokens` is how much state the most that it can get has room for."""
        self.model, self.folder, self.writes = Model(is_recurrent), folder, Counter()
        self.planner = planner.Planner(self.model, self.model, planner.Limits(step_tokens, 6, 3))
        self.most_bytes = self.charge_bytes = WEIGHTS_BYTES + most_tokens * TOKEN_BYTES
        self.jobs, self.events, self.steps = Jobs(), {}, []
        self.now, self.make_way_since, self.is_coming, self.has_weights = 0.0, math.inf, False, True
        self.hidden_bytes = 0  # what each running job holds beyond every estimate, as malloc and MLX make it
        self.start_afresh()

    def start_afresh(self):
        store = CountingStore(self.folder, self.writes) if self.folder else None
        self.cache = PromptCache(Rules("identity", CHECKPOINT_INTERVAL if self.model.fixed_bytes else None), store)

    def swap(self):
        self.cache.save(math.inf)
        self.start_afresh()

    def submit(self, tokens, max_tokens=4, marks=(), key="", priority="normal"):
        order, events = Order(Prompt(tokens, checkpoints=marks), max_tokens, priority=priority, key=key), []
        job = Job(order, events.append)
        job.trail, self.events[job] = Trail(key, np.array(tokens, np.int64), marks), events
        self.jobs.add(job, self.now)
        return job

    def ask(self, *given, **fields):
        job = self.submit(*given, **fields)
        self.finish()
        assert self.answer(job) == cold_answer(job.order)
        return job

    def answer(self, job):
        return [event.id for event in self.events[job] if isinstance(event, Token)]

    @property
    def is_idle(self):
        return not (self.jobs.waiting or self.jobs.running)

    @property
    def held_bytes(self):
        places = (*((job,) for job in self.jobs.reading), *self.jobs.batches)
        state_bytes = sum(map(self.model.held_bytes, places)) + self.hidden_bytes * len(self.jobs.running)
        return WEIGHTS_BYTES * self.has_weights + self.cache.size_bytes + state_bytes

    def plan(self):
        room = planner.Room(
            charge_bytes=self.charge_bytes,
            free_bytes=self.charge_bytes - self.held_bytes,
            cached_bytes=self.cache.size_bytes,
            most_bytes=self.most_bytes - WEIGHTS_BYTES,
            is_coming=self.is_coming,
            is_at_most=self.charge_bytes >= self.most_bytes,
            has_weights=self.has_weights,
            make_way_since=self.make_way_since,
        )
        return self.planner.plan(self.jobs, self.cache, room, self.now)

    def finish(self):
        for _ in range(20_000):
            if self.is_idle:
                return
            self.step()
        raise AssertionError(f"it never finishes: {self.steps[-5:]}")

    def step(self):
        return self.run(self.plan().step)

    def run(self, step):
        jobs, since = self.jobs, self.now
        self.steps.append(step)
        self.now += STEP_SECONDS
        match step:
            case planner.Start(job, match, takes):
                self._start(job, match, takes)
            case planner.Share(job, tokens):
                job.shared_tokens = tokens
                self._keep(job, tokens, blocks=True, checkpoint=False)
            case planner.Read(readers, stops):
                for job, stop in zip(readers, stops, strict=True):
                    self._take_in(job, stop)
                    if stop in job.checkpoints:
                        self._keep(job, stop, blocks=False, checkpoint=True)
                    if stop >= len(job.tokens) - 1:
                        jobs.finish_reading(job)
                jobs.served(readers, since, self.now)
            case planner.Answer(rows):
                for job in rows:
                    self._take_in(job, job.position + 1)
                    job.take(Picked(job.state % 100))
                jobs.served(rows, since, self.now)
            case planner.Join(rows, newcomers):
                jobs.join(rows, newcomers)
            case planner.Split(leaving):
                jobs.split(leaving)
            case planner.Release(leaving):
                for job in leaving:
                    self._release(job)
            case planner.SetAside(job, needed_bytes):
                job.needed_bytes = needed_bytes
                self._release(job)
            case planner.Shed(size_bytes, spared):
                self.cache.shed(size_bytes, spared)
            case planner.HandBack(job):
                job.fail(HandedBack())
            case planner.GiveUp(job, _):
                job.end("length") if job.generated_tokens else job.fail(MemoryError())
            case planner.Unload() | planner.Reload():
                self.has_weights = isinstance(step, planner.Reload)
        return step

    def _start(self, job, match, takes):
        job.checkpoints, job.state = self.cache.begin(job.trail, match), seed(job.order.key)
        if match.tokens:
            restored = np.zeros((1, 1, match.tokens, TOKEN_BYTES // 8), np.int64)
            if (found := self.cache.read(match, lambda sample: restored, takes)) is None:
                return
            job.layers, job.position = restored[0, 0, :, 0].tolist(), match.tokens
            job.state = int(found[1].arrays[0][0]) if self.model.fixed_bytes else job.layers[-1]
            job.shared_tokens = 0 if takes else match.tokens
            assert job.layers == hashes(seed(job.order.key), job.tokens[: match.tokens])
        self.jobs.start(job, self.now)

    def _release(self, job):
        if job.is_cancelled:
            job.close()
        job.trail.origin.is_worth_saving |= not job.is_over
        self._keep(job, job.position, blocks=True, checkpoint=True)
        self.jobs.release(job)

    def _take_in(self, job, stop):
        assert self.has_weights
        job.layers += hashes(job.state, job.tokens[job.position : stop])
        job.position, job.state = stop, job.layers[-1] if job.layers else job.state

    def _keep(self, job, tokens, **parts):
        def copy(spans, with_checkpoint):
            wide = np.array(job.layers, np.int64)[None, None, :, None].repeat(TOKEN_BYTES // 8, axis=3)
            fixed = Payload(None, [np.full(TOKEN_BYTES // 8, job.state)]) if with_checkpoint else None
            return [Payload(None, [wide[:, :, start:end].copy()]) for start, end in spans], fixed

        self.cache.keep(job.trail, job.tokens, tokens, copy, **parts)
        self.cache.hold_limits()
