"""The first stage: which waiting request may begin, and which never can."""

import bisect
import time
from collections import defaultdict

from workers.runtime.allowance import HandedBack
from workers.runtime.errors import WorkerError
from workers.text.engine.floor import AGING_SECONDS, SMALLEST_STEP_TOKENS, Floor
from workers.text.engine.job import Job
from workers.text.engine.prompts import CachedPrompt
from workers.text.engine.store import SavedPrompt

# A prompt waits for another that is being read, if it then has this many fewer tokens to read itself.
WORTH_WAITING_TOKENS = 64
# Estimates move while a prompt is read. One that only just fitted would then fail after its prefill, and not before.
SAFE_SHARE = 0.93


class Admission:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        self._admitted_at: dict[int, float] = defaultdict(float)  # for each priority
        self.short: Job | None = None  # the first in line, if it is memory that it waits for

    def admit(self) -> bool:
        """Start as many as may start. None overtakes one that waits for memory, or a long prompt would starve."""
        floor, moved = self._floor, False
        self.short = None
        line = [job for job in floor.waiting if not self._yields(job)]
        while line and self.short is None:
            job = min(line, key=self._standing)
            line.remove(job)
            if not self._has_place(job) or any(follows(floor, job, other) for other in floor.reading):
                continue
            with floor.at_risk([job]):
                if not self._start(job):
                    self.short = job
            moved = moved or self.short is None
        if self.short is None:
            floor.room.withdraw("admit")
        if floor.host.memory.make_way:
            for job in [job for job in floor.waiting if not job.is_admitted]:
                job.fail(HandedBack())
                floor.retire(job)
        return moved

    def too_large(self, job: Job, room_bytes: float) -> WorkerError:
        """For a prompt that needs more than `room_bytes`, which is all that there could ever be."""
        count, most_bytes = job.prompt_tokens, self._floor.host.memory.most_bytes
        # The figure leaves a margin of its own, so that a prompt cut to it isn't refused again.
        fitting = bisect.bisect(
            range(1, count), SAFE_SHARE**2 * room_bytes, key=lambda tokens: self.least_bytes(job, tokens)
        )
        advice = "Shorten it or send smaller media" if job.order.prompt.media else "Shorten it"
        needed_bytes = most_bytes - room_bytes + self.least_bytes(job, count) / SAFE_SHARE
        return WorkerError(
            f"The prompt has {count} tokens, and there is memory for {fitting}. Reading it would take the model to "
            f"{needed_bytes / 1e6:,.0f} MB, and the most that it can get is {most_bytes / 1e6:,.0f} MB. "
            f"{advice}, or raise memory_budget or the model's memory_limit.",
            "context_length_exceeded",
            fields={"prompt_tokens": count, "context_length": fitting},
        )

    def least_bytes(self, job: Job, tokens: int) -> float:
        """What it takes to read so many of its tokens, in the smallest steps."""
        costs = self._floor.costs
        steps = [costs.step_bytes("read", SMALLEST_STEP_TOKENS, tokens), costs.step_bytes("answer", 1, tokens)]
        size_bytes = costs.cache_bytes(tokens) + max(steps)
        if media := job.order.prompt.media:
            return max(size_bytes, costs.cache_bytes(tokens) + costs.embedding_bytes(tokens, media))
        return size_bytes

    def _standing(self, job: Job) -> tuple[float, float]:
        # Waiting counts only since the last admission of the same priority, so that a backlog ages one at a time.
        since = max(job.arrived_at, self._admitted_at[job.rank])
        return since + job.rank * AGING_SECONDS, job.arrived_at

    def _yields(self, job: Job) -> bool:
        """An earlier request is short of memory to prepare its prompt, and would get none while later ones take it.

        One with media doesn't yield, since what it holds may be the very memory that the other waits for.
        """
        is_exempt = job.is_admitted or job.rank == 0 or job.order.prompt.media is not None
        return not is_exempt and job.arrived_at > self._floor.host.memory.hold_refused_since

    def _has_place(self, job: Job) -> bool:
        floor, settings = self._floor, self._floor.backend.settings
        if floor.backend.is_solitary:
            return not floor.running
        # A lower prompt that is being read gives way, so it takes no place from this one.
        lower = sum(other.rank > job.rank for other in floor.reading)
        return (
            len(floor.running) - lower < settings.decode_concurrency
            and len(floor.reading) - lower < settings.prompt_concurrency
        )

    def _start(self, job: Job) -> bool:
        """False if it must wait for memory."""
        floor, length = self._floor, len(job.tokens)
        if not job.is_admitted and self.least_bytes(job, length) > SAFE_SHARE * floor.room.most_bytes:
            job.fail(self.too_large(job, floor.room.most_bytes))
            floor.retire(job)
            return True
        key = job.key_at(length)
        entry = floor.prompts.find(key) if key else None
        takes_entry = False
        while not floor.room.obtain("admit", need := self._need_bytes(job), len(floor.waiting), spared=entry):
            if not floor.room.is_refused:
                return False
            # The entry that it goes on from may become its cache, instead of being copied.
            if takes_entry := isinstance(entry, CachedPrompt) and floor.room.covers(max(0, need - entry.size_bytes)):
                break
            if lower := [other for other in floor.reading if other.rank > job.rank]:
                floor.retire(max(lower, key=lambda other: (other.rank, -other.position)))
            elif floor.running or not (floor.prompts.give_up_one() or floor.backend.drop_features()):
                return False
            floor.room.trim()
            entry = floor.prompts.find(key) if key else None
        while key and (found := floor.prompts.fetch(entry, key)) is None and isinstance(entry, SavedPrompt):
            entry = floor.prompts.find(key)  # that file was damaged, and has been discarded
        job.layers, job.position = (key and found) or (floor.backend.new_cache(), 0)
        if isinstance(entry, CachedPrompt):
            job.shares = entry
            if takes_entry:
                floor.prompts.drop(entry)
                job.stop_sharing()
        floor.waiting.remove(job)
        floor.reading.append(job)
        self._admitted_at[job.rank] = job.read_at = time.monotonic()
        job.admit()
        return True

    def _need_bytes(self, job: Job) -> float:
        floor, length = self._floor, len(job.tokens)
        own_bytes = self.least_bytes(job, length)
        if running := floor.running:
            # Beside others it leaves room for whole steps. Many crawling together would all finish later.
            longest = max(length, *(len(other.tokens) for other in running))
            read_bytes = floor.costs.step_bytes("read", min(floor.step_tokens, longest), longest)
            answer_bytes = floor.costs.step_bytes("answer", 1, length) + sum(each.step_bytes for each in floor.batches)
            own_bytes = max(own_bytes, floor.costs.cache_bytes(length) + max(read_bytes, answer_bytes))
        return floor.promised_bytes() + own_bytes


def follows(floor: Floor, job: Job, reader: Job) -> bool:
    """Whether `job` does better to wait until `reader` has read the start that they share."""
    if job.key is None or reader.key is None or reader.rank > job.rank:
        return False
    if floor.costs.cache_bytes(reader.prompt_tokens) > floor.prompts.most_bytes:
        return False
    shared = job.key.shared_tokens(reader.key)
    spares_media = reader.cached_tokens < reader.key.media_span.stop <= shared
    return spares_media or shared - reader.cached_tokens >= WORTH_WAITING_TOKENS
