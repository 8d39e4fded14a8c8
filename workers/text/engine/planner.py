"""What the engine does next. `plan` only reads: it calls no MLX, looks at no clock, and changes nothing.

In this order, a plan is to

1. clear away what has ended, and take out of a batch what can't stay in it,
2. start the first job in line,
3. give a step to the prompt or batch that has waited longest for one,
4. or, if none of those has the memory, to free some by setting a job aside.

Work that the charge doesn't cover first takes smaller steps, and then the room of the prompt cache. Only for what is
still missing does the router make room.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from workers.text.engine.cache.tree import Match, Trail
from workers.text.engine.interface import Media
from workers.text.engine.jobs import Job, Jobs, Rows

# Lower work waits this long for each level of priority above it. From then on it has a fair share of the steps.
AGING_SECONDS = 30.0
# With less memory than it takes to read this many tokens at once, a prompt is not read at all.
SMALLEST_STEP_TOKENS = 16
# Below this many tokens a step is slow, so the prompt cache makes room for one of this size.
EFFICIENT_STEP_TOKENS = 128
# A prompt waits for another that is being read, if it then has this many fewer tokens to read itself.
WORTH_WAITING_TOKENS = 64
# Estimates move while a prompt is read. One that only just fitted would then fail after its prefill, and not before.
SAFE_SHARE = 0.93
# How long the router must go on asking for room that only the weights hold, before they are freed.
UNLOAD_AFTER_SECONDS = 2.0
# What other requests hold for a moment, such as their bodies, must not condemn a job that is short of memory.
GIVE_UP_AFTER_SECONDS = 5.0


class Model(Protocol):
    """The planner's questions to a backend."""

    reads_together: bool
    skips_padding: bool
    quantized_from: float

    def unembedded(self, job: Job) -> tuple[int, Media | None] | None: ...
    def next_stop(self, job: Job, wanted: int) -> int: ...
    def is_about_to_lose_state(self, job: Job) -> bool: ...


class Estimates(Protocol):
    """Sizes in bytes. A step's is what it takes while it runs, beyond the state that it leaves."""

    weights_bytes: int

    def state_bytes(self, tokens: int, rows: int = 1) -> float: ...
    def block_bytes(self, tokens: int) -> float: ...
    def checkpoint_bytes(self, tokens: int) -> float: ...
    def held_bytes(self, rows: Rows) -> float: ...
    def read_bytes(self, jobs: Rows, stops: Sequence[int]) -> float: ...
    def answer_bytes(self, rows: Rows) -> float: ...
    def embedding_bytes(self, tokens: int, media: Media | None) -> float: ...
    def least_bytes(self, job: Job, tokens: int) -> float: ...


class Cache(Protocol):
    def find(self, trail: Trail | None, tokens: Sequence[int], most_tokens: int) -> Match: ...
    def missing_tokens(self, trail: Trail, tokens: Sequence[int], length: int) -> int: ...


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    running_jobs: int
    reading_jobs: int


@dataclass(frozen=True)
class Room:
    """The worker's memory at this moment."""

    charge_bytes: float
    free_bytes: float  # what the charge covers beyond what the process holds
    cached_bytes: float  # what shedding the prompt cache would add to that
    most_bytes: float  # what one job could have, if the worker got all that it can and did nothing else
    is_coming: bool = False  # the router is making room, or has yet to answer
    is_at_most: bool = False  # the charge is the most that the worker can get
    has_weights: bool = True
    make_way_since: float = math.inf  # when the router asked it to give up its memory
    hold_refused_since: float = math.inf  # when work outside the engine began to wait for memory


@dataclass(frozen=True)
class Start:
    job: Job
    match: Match
    takes: bool  # the blocks become the job's own state, since there is no room for both


@dataclass(frozen=True)
class Share:
    """Copy the start of what a running job has read to the prompt cache."""

    job: Job
    tokens: int


@dataclass(frozen=True)
class Embed:
    job: Job


@dataclass(frozen=True)
class Read:
    jobs: Rows
    stops: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    rows: Rows


@dataclass(frozen=True)
class Join:
    rows: Rows
    newcomers: Rows


@dataclass(frozen=True)
class Split:
    """These leave their batch, and go on alone."""

    jobs: Rows


@dataclass(frozen=True)
class Release:
    """Their state goes to the prompt cache. Those that aren't over are thereby set aside."""

    jobs: Rows


@dataclass(frozen=True)
class SetAside:
    """Release a job that is short of memory, until the charge has `needed_bytes` beside the other jobs' state."""

    job: Job
    needed_bytes: float


@dataclass(frozen=True)
class Shed:
    size_bytes: float
    spared: Match | None = None


@dataclass(frozen=True)
class HandBack:
    job: Job


@dataclass(frozen=True)
class GiveUp:
    """It needs more than `room_bytes`, which is all that there could ever be."""

    job: Job
    room_bytes: float


@dataclass(frozen=True)
class Unload:
    """Free the weights, so that another model's answer can finish."""


@dataclass(frozen=True)
class Reload:
    pass


@dataclass(frozen=True)
class Wait:
    pass


Work = Start | Share | Embed | Read | Answer | Join | Reload
Step = Work | Split | Release | SetAside | Shed | HandBack | GiveUp | Unload | Wait


@dataclass(frozen=True)
class Want:
    """What to ask of the router, on top of what the process holds."""

    size_bytes: float  # for all that could run, in its largest steps
    least_bytes: float  # for what can't run in smaller ones
    waiting: int  # the jobs that are held up even if the prompt cache goes


@dataclass(frozen=True)
class Plan:
    step: Step
    size_bytes: float = 0  # what the step may take, with all that is promised to the running jobs
    want: Want | None = None  # None leaves the question as it stands


@dataclass(frozen=True)
class Planner:
    model: Model
    estimates: Estimates
    limits: Limits

    def plan(self, jobs: Jobs, cache: Cache, room: Room, now: float) -> Plan:
        return _Pass(self, jobs, cache, room, now).plan()

    def fitting_tokens(self, job: Job, room_bytes: float) -> int:
        """How much of its prompt there is room for, with a margin so that a prompt cut to it isn't refused again."""
        sizes = range(1, job.prompt_tokens)
        return bisect.bisect(sizes, SAFE_SHARE**2 * room_bytes, key=lambda each: self.estimates.least_bytes(job, each))


class _Pass:
    """The making of one plan. It collects what each piece of work that it looks at would need."""

    def __init__(self, planner: Planner, jobs: Jobs, cache: Cache, room: Room, now: float) -> None:
        self._model, self._estimates, self._limits = planner.model, planner.estimates, planner.limits
        self._jobs, self._cache, self._room, self._now = jobs, cache, room, now
        self._running = jobs.running
        self._wanted_bytes = self._least_bytes = self._promised_bytes = 0.0
        self._short: list[Job] = []  # those that memory holds up

    def plan(self) -> Plan:
        if step := self._clear_away():
            return Plan(step)
        # Each job's state is promised room up to the end of its prompt, and one step of growth beyond.
        for rows in (*((job,) for job in self._jobs.reading), *self._jobs.batches):
            grown_bytes = self._estimates.state_bytes(_width(rows), len(rows))
            self._promised_bytes += max(0, grown_bytes - self._estimates.held_bytes(rows))
        work = self._work()
        lacking_bytes = self._least_bytes - self._room.free_bytes - self._room.cached_bytes
        found = self._start_next() or work or self._unblock(lacking_bytes)
        if isinstance(found.step, HandBack | GiveUp | Release | SetAside | Unload):
            return found
        is_stuck = isinstance(found.step, Wait) and bool(self._short)
        waiting = len(self._running) + len(self._jobs.waiting) if is_stuck else len(self._short)
        return Plan(found.step, found.size_bytes, Want(self._wanted_bytes, self._least_bytes, waiting))

    def _clear_away(self) -> Step | None:
        if over := tuple(job for job in (*self._running, *self._jobs.waiting) if job.is_over or job.is_cancelled):
            return Release(over)
        for rows in self._jobs.batches:
            if len(rows) > 1 and (leaving := tuple(job for job in rows if not self._can_join(job))):
                return Split(leaving)
        return None

    def _try(self, step: Work, size_bytes: float) -> Plan | None:
        """The step, if there is room for it. Otherwise the shedding that makes the room, if there is such."""
        room, size_bytes = self._room, self._promised_bytes + size_bytes
        self._wanted_bytes = max(self._wanted_bytes, size_bytes)
        if size_bytes <= room.free_bytes:
            return Plan(step, size_bytes)
        return Plan(Shed(size_bytes - room.free_bytes)) if size_bytes <= room.free_bytes + room.cached_bytes else None

    def _need(self, step: Work, size_bytes: float, held_up: Sequence[Job]) -> Plan | None:
        """The same for a step that can't be made smaller or left out."""
        self._least_bytes = max(self._least_bytes, self._promised_bytes + size_bytes)
        if (found := self._try(step, size_bytes)) is None:
            self._short += held_up
        return found

    # Steps for the running jobs

    def _work(self) -> Plan | None:
        readers = sorted(filter(self._is_due, self._jobs.reading), key=lambda job: job.served_at)
        batches = [rows for rows in self._jobs.batches if not rows[0].is_paused]
        for rows in sorted((*((job,) for job in readers), *batches), key=lambda each: each[0].served_at):
            first = rows[0]
            if found := self._share_before_loss(first):
                return found
            if first in readers:
                found = self._read(first, [other for other in readers if other is not first])
            else:
                found = self._join(rows) or self._need(Answer(rows), self._estimates.answer_bytes(rows), rows)
            if found:
                return found
        return None

    def _share_before_loss(self, job: Job) -> Plan | None:
        if job.trail and job.shared_tokens < job.position and self._model.is_about_to_lose_state(job):
            return self._try(Share(job, job.position), self._share_bytes(job, job.position))
        return None

    def _is_overdue(self, job: Job, rank: int) -> bool:
        return self._now - self._jobs.waiting_since(job) >= (job.rank - rank) * AGING_SECONDS

    def _is_due(self, job: Job) -> bool:
        """A prompt gives way to higher work. Those that have waited that out share half of the time."""
        top_rank = min((other.rank for other in self._running if not other.is_paused), default=0)
        if job.is_paused or job.rank == top_rank:
            return not job.is_paused
        latest = max((each for each in self._jobs.reading if each.rank > top_rank), key=lambda each: each.served_at)
        return self._is_overdue(job, top_rank) and self._now >= latest.served_at + latest.served_seconds

    def _read(self, job: Job, others: list[Job]) -> Plan | None:
        estimates, most_tokens = self._estimates, self._limits.step_tokens
        if (unembedded := self._model.unembedded(job)) is not None:
            return self._need(Embed(job), estimates.embedding_bytes(*unembedded), [job])

        def step(jobs: Rows, tokens: int) -> tuple[Read, float]:
            stops = tuple(self._stop(each, tokens) for each in jobs)
            copies = sum(
                estimates.checkpoint_bytes(stop)
                for each, stop in zip(jobs, stops, strict=True)
                if stop in each.checkpoints
            )
            return Read(jobs, stops), estimates.read_bytes(jobs, stops) + copies

        if len(group := self._group(job, others)) > 1 and (found := self._try(*step(group, most_tokens))):
            return found
        efficient_tokens = min(EFFICIENT_STEP_TOKENS, most_tokens // 4)
        for tokens in _halving(most_tokens):
            if tokens <= SMALLEST_STEP_TOKENS:
                return self._need(*step((job,), tokens), [job])
            found = self._try(*step((job,), tokens))
            if found and (isinstance(found.step, Read) or tokens <= efficient_tokens):
                return found
        return None

    def _stop(self, job: Job, tokens: int) -> int:
        """State is quantized at one exact position, so that an answer doesn't depend on where the steps fell."""
        ahead = [each for each in (*job.checkpoints, self._model.quantized_from) if each > job.position]
        return self._model.next_stop(job, int(min([job.position + tokens, *ahead])))

    def _group(self, first: Job, others: list[Job]) -> Rows:
        """Short stretches of about the same length are read together, since a step costs much the same for each."""
        most = self._limits.step_tokens

        def count(job: Job) -> int:
            # Long state would cost more to copy into a batch and out again than is saved.
            is_light = job.position <= most and job.rank == first.rank and self._can_join(job) and not job.is_scoring
            return self._stop(job, most) - job.position if is_light else 0

        if not self._model.reads_together or not others or count(first) < 2:
            return (first,)
        group, counts = [first], [count(first)]
        for other in others:
            tried = [*counts, count(other)]
            most_padded = 1.1 * sum(tried) + SMALLEST_STEP_TOKENS if self._model.skips_padding else sum(tried)
            if tried[-1] > 1 and len(tried) * max(tried) <= min(2 * most, most_padded):
                group, counts = [*group, other], tried
        return tuple(group)

    def _can_join(self, job: Job) -> bool:
        return not (job.is_alone or job.is_paused or job.position >= self._model.quantized_from)

    def _join(self, rows: Rows) -> Plan | None:
        """A batch's state is copied whenever it gains rows, so it takes all of its newcomers at once."""
        if len(self._jobs.batches) < 2 or not self._can_join(rows[0]):
            return None
        estimates, found = self._estimates, None
        singles = [each[0] for each in self._jobs.batches if len(each) == 1 and self._can_join(each[0])]
        if len(rows) == 1:  # it would rather join a batch than begin one
            rows = max(self._jobs.batches, key=lambda each: (len(each), each is rows))
        newcomers: Rows = ()
        apart_bytes = estimates.state_bytes(_width(rows), len(rows))
        for job in (each for each in singles if each not in rows):
            joined, own_bytes = (*rows, *newcomers, job), estimates.state_bytes(len(job.tokens))
            padding_bytes = estimates.state_bytes(_width(joined), len(joined)) - apart_bytes - own_bytes
            # Every step reads the padding, as a second batch would read the weights.
            if padding_bytes > max(estimates.weights_bytes, estimates.state_bytes(0, 2 * len(joined))):
                continue
            if plan := self._try(Join(rows, (*newcomers, job)), padding_bytes + estimates.answer_bytes(joined)):
                found, newcomers, apart_bytes = plan, (*newcomers, job), apart_bytes + own_bytes
        return found

    # Starting a waiting job

    def _start_next(self) -> Plan | None:
        """None overtakes one that waits for memory, or a long prompt would starve."""
        jobs = self._jobs
        held_up_rank = min((job.rank for job in self._short), default=math.inf)
        line = [job for job in jobs.waiting if not (job.is_paused or self._yields(job)) and self._has_place(job)]
        line.sort(key=lambda job: (jobs.waiting_since(job) + job.rank * AGING_SECONDS, job.arrived_at))
        for job in line:
            if job.rank >= held_up_rank:
                break
            is_too_large = self._estimates.least_bytes(job, len(job.tokens)) > SAFE_SHARE * self._room.most_bytes
            if is_too_large and not job.is_admitted:
                return Plan(GiveUp(job, self._room.most_bytes))
            match = self._cache.find(job.trail, job.tokens, job.resumable_tokens)
            reader, tokens = self._ahead_of(job, match)
            if reader and reader.position < tokens:
                continue
            if reader:
                found = self._need(Share(reader, tokens), self._share_bytes(reader, tokens), line)
            else:
                found = self._start(job, match, line)
            if found := found or self._preempt(job):
                return found
            break
        if self._short and self._room.make_way_since < math.inf:
            return next((Plan(HandBack(job)) for job in jobs.waiting if not job.is_admitted), None)
        return None

    def _yields(self, job: Job) -> bool:
        """An earlier request is short of memory to prepare its prompt, and would get none while later ones take it.

        One with media doesn't yield, since what it holds may be the very memory that the other waits for.
        """
        is_exempt = job.is_admitted or job.rank == 0 or job.order.prompt.media is not None
        return not is_exempt and job.arrived_at > self._room.hold_refused_since

    def _has_place(self, job: Job) -> bool:
        """A lower prompt that is being read gives way, so it takes no place from this one."""
        limits, reading = self._limits, self._jobs.reading
        lower = sum(other.rank > job.rank for other in reading) if limits.running_jobs > 1 else 0
        return len(self._running) - lower < limits.running_jobs and len(reading) - lower < limits.reading_jobs

    def _ahead_of(self, job: Job, match: Match) -> tuple[Job | None, int]:
        """A running job that has read more of this one's start than the cache has, or soon will, and how much."""
        best: tuple[Job | None, int] = (None, 0)
        for other in self._running:
            if job.trail is None or other.trail is None:
                continue
            tokens = job.trail.outside_media(min(job.trail.shared_tokens(other.trail), job.resumable_tokens))
            if self._estimates.checkpoint_bytes(1):
                tokens = max((each for each in other.checkpoints if each <= tokens), default=0)
            is_lost = tokens <= self._model.quantized_from < other.position
            is_far_off = other.position < tokens and (other.rank > job.rank or other.is_paused)
            is_worth_it = tokens - match.tokens >= WORTH_WAITING_TOKENS or match.tokens < job.trail.media_end <= tokens
            if is_worth_it and not (is_lost or is_far_off) and tokens > max(best[1], other.shared_tokens):
                best = (other, tokens)
        return best

    def _share_bytes(self, job: Job, tokens: int) -> float:
        assert job.trail is not None
        return self._estimates.block_bytes(self._cache.missing_tokens(job.trail, job.tokens, tokens))

    def _start(self, job: Job, match: Match, line: list[Job]) -> Plan | None:
        estimates, length = self._estimates, len(job.tokens)
        size_bytes, proven_bytes = estimates.least_bytes(job, length), self._proven_bytes(job)
        if not self._room.has_weights:
            return self._need(Reload(), max(estimates.weights_bytes + size_bytes, proven_bytes), line)
        if self._running:
            # Beside others it leaves room for good steps. Many crawling together would all finish later.
            stop = min(length, EFFICIENT_STEP_TOKENS, self._limits.step_tokens)
            answers_bytes = sum(map(estimates.answer_bytes, [(job,), *self._jobs.batches]))
            steps_bytes = max(estimates.read_bytes((job,), [stop]), answers_bytes)
            size_bytes = max(size_bytes, estimates.state_bytes(length) + steps_bytes)
        found = self._need(Start(job, match, takes=False), max(size_bytes, proven_bytes), line)
        if found is None or isinstance(found.step, Start):
            return found
        size_bytes += self._promised_bytes - match.memory_bytes
        if size_bytes <= self._room.free_bytes:
            return Plan(Start(job, match, takes=True), size_bytes)
        return Plan(Shed(size_bytes - self._room.free_bytes, match))

    def _proven_bytes(self, job: Job) -> float:
        """What a job that was set aside has shown that it takes, while the charge still lacks that.

        A running job holds a little more than its estimate. By the estimate alone it would start again at once, only to
        be set aside again, and its memory would never reach whoever waits for it.
        """
        room, lacking_bytes = self._room, job.needed_bytes - self._charge_beside_others(job)
        if lacking_bytes <= 0 or (room.is_at_most and not self._running):
            return 0
        return room.free_bytes + room.cached_bytes - self._promised_bytes + lacking_bytes

    def _charge_beside_others(self, job: Job) -> float:
        others = (each for each in self._running if each is not job)
        return self._room.charge_bytes - sum(self._estimates.state_bytes(len(each.tokens)) for each in others)

    def _preempt(self, job: Job) -> Plan | None:
        """A lower prompt gives its memory to this one, and so does a job whose client isn't reading."""
        lower = [each for each in self._jobs.reading if each.rank > job.rank and not self._is_overdue(each, job.rank)]
        others = [*lower, *(each for each in self._running if each.is_paused)]
        return Plan(Release((max(others, key=_dispensability),))) if others and not self._room.is_coming else None

    # When nothing can move

    def _unblock(self, lacking_bytes: float) -> Plan:
        """`lacking_bytes` is what the running jobs lack for their smallest steps."""
        room, running = self._room, self._running
        if not self._short or room.is_coming:
            return Plan(Wait())
        job = max(running, key=_dispensability, default=self._short[0])
        set_aside = Plan(SetAside(job, self._charge_beside_others(job) + lacking_bytes))
        if len(running) > 1:
            return set_aside
        if self._estimates.least_bytes(job, len(job.tokens)) > room.most_bytes:
            return Plan(GiveUp(job, room.most_bytes))
        if room.make_way_since < math.inf:
            if running:
                return set_aside
            if room.cached_bytes:
                return Plan(Shed(room.cached_bytes))
            if room.has_weights and self._now - max(room.make_way_since, self._jobs.moved_at) >= UNLOAD_AFTER_SECONDS:
                return Plan(Unload())
        elif room.is_at_most and self._now - self._jobs.moved_at >= GIVE_UP_AFTER_SECONDS:
            return Plan(GiveUp(job, room.free_bytes + room.cached_bytes + self._estimates.held_bytes((job,))))
        return Plan(Wait())


def _width(rows: Rows) -> int:
    return max(max(len(job.tokens), job.position + 1) for job in rows)


def _dispensability(job: Job) -> tuple[object, ...]:
    return job.is_paused, job.rank, job.generated_tokens == 0, job.arrived_at


def _halving(tokens: int) -> Iterator[int]:
    while tokens > SMALLEST_STEP_TOKENS:
        yield tokens
        tokens = max(SMALLEST_STEP_TOKENS, tokens // 2)
    yield tokens
