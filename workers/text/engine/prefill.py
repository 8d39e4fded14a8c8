"""The second stage: taking prompts through the model a step at a time, which is called the prefill."""

import time

from workers.text.engine import caches
from workers.text.engine.admission import follows
from workers.text.engine.floor import AGING_SECONDS, SMALLEST_STEP_TOKENS, Floor
from workers.text.engine.job import Job


class Prefill:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        layers = floor.backend.new_cache()
        self._is_grouping = floor.backend.reads_together and caches.layout(layers) is not None
        self._needs_checkpoints = floor.prompts.most_bytes > 0 and not caches.can_cut(layers, 2**31)
        self.short_bytes = 0.0  # what the latest step that had to wait was waiting for

    def is_due(self, job: Job) -> bool:
        """A prompt gives way to all higher work, but for a step now and then."""
        levels = job.rank - min(other.rank for other in self._floor.running)
        return time.monotonic() - job.read_at >= levels * AGING_SECONDS

    def step(self, job: Job, others: list[Job]) -> list[Job]:
        """Returns the jobs that moved: none for want of memory, or this one and any of `others` read with it."""
        floor = self._floor
        with floor.at_risk([job]):
            if floor.backend.unembedded(job) is not None:
                return [job] if self._embed(job) else []
        if job.is_over:
            return [job]
        group, stops = [job], [self._stop(job, floor.step_tokens)]
        if stops[0] > job.position:
            if (plan := self._plan(job, others)) is None:
                return []
            group, stops = plan
            with floor.at_risk(group), floor.measuring("read", self._step_bytes(group, stops)):
                self._read(group, stops)
        for each in group:
            each.read_at = time.monotonic()
            with floor.at_risk([each]):
                self._move_on(each)
        return group

    def _embed(self, job: Job) -> bool:
        floor = self._floor
        tokens, media = floor.backend.unembedded(job) or (0, None)
        size_bytes = floor.costs.embedding_bytes(tokens, media)
        self.short_bytes = floor.promised_bytes() + size_bytes
        if not floor.room.obtain("read", self.short_bytes, waiting=1):
            return False
        with floor.measuring("media" if media else "text", size_bytes):
            floor.backend.embed(job)
        return True

    def _plan(self, job: Job, others: list[Job]) -> tuple[list[Job], list[int]] | None:
        """The largest step that there is memory for."""
        floor, tokens = self._floor, self._floor.step_tokens
        promised_bytes = floor.promised_bytes()
        group = self._group(job, others)
        stops = [self._stop(each, tokens) for each in group]
        if len(group) > 1 and floor.room.ask("read", promised_bytes + self._step_bytes(group, stops)):
            return group, stops
        if floor.room.obtain("read", promised_bytes + self._step_bytes([job], stops[:1])):
            return [job], stops[:1]
        while tokens > SMALLEST_STEP_TOKENS:
            tokens = max(SMALLEST_STEP_TOKENS, tokens // 2)
            stops = [self._stop(job, tokens)]
            if floor.room.covers(floor.promised_bytes() + self._step_bytes([job], stops)):
                return [job], stops
        self.short_bytes = floor.promised_bytes() + self._step_bytes([job], stops[:1])
        return ([job], stops[:1]) if floor.room.obtain("read", self.short_bytes, waiting=1) else None

    def _group(self, first: Job, others: list[Job]) -> list[Job]:
        """Short stretches of about the same length are read together, since a step costs much the same for each."""
        most = self._floor.step_tokens

        def count(job: Job) -> int:
            # A long cache would cost more to copy into a batch and out again than is saved.
            is_light = job.position <= min(most, self._floor.backend.quantized_from - 1) and not job.is_alone
            is_light = is_light and caches.layout(job.layers) is not None
            return self._stop(job, most) - job.position if is_light and job.rank == first.rank else 0

        if not self._is_grouping or not others or count(first) < 2:
            return [first]
        group, counts = [first], [count(first)]
        for other in others:
            tried = [*counts, count(other)]
            padded = len(tried) * max(tried)
            most_padded = 1.1 * sum(tried) + SMALLEST_STEP_TOKENS if self._floor.backend.skips_padding else sum(tried)
            if tried[-1] > 1 and padded <= min(2 * most, most_padded):
                group, counts = [*group, other], tried
        return group

    def _checkpoints(self, job: Job) -> list[int]:
        if not self._needs_checkpoints or job.key is None:
            return []
        # The last serves the same prompt sent again.
        return [*job.order.prompt.checkpoints, job.prompt_tokens - 1]

    def _stop(self, job: Job, tokens: int) -> int:
        ahead = [length for length in self._checkpoints(job) if length > job.position]
        return self._floor.backend.next_stop(job, min([job.position + tokens, *ahead]))

    def _step_bytes(self, group: list[Job], stops: list[int]) -> float:
        costs = self._floor.costs
        tokens = max(stop - job.position for job, stop in zip(group, stops, strict=True))
        width = max(job.position for job in group) + tokens
        merged_bytes = costs.cache_bytes(width, len(group)) if len(group) > 1 else 0
        logits_bytes = costs.logits_bytes(self._floor.backend.scored_tokens(group[0], stops[0]))
        return costs.step_bytes("read", tokens, width, len(group)) + merged_bytes + logits_bytes

    def _read(self, group: list[Job], stops: list[int]) -> None:
        backend = self._floor.backend
        logits = backend.read(group, stops)
        for job, stop in zip(group, stops, strict=True):
            job.position, job.shares = stop, None
            if stop >= backend.quantized_from:
                backend.quantize(job.layers)
        caches.evaluate([logits, [job.layers for job in group]])
        if logits is not None:
            group[0].take(group[0].pick(logits))

    def _move_on(self, job: Job) -> None:
        floor = self._floor
        if job not in floor.reading:
            return  # its step failed
        is_read = job.position >= len(job.tokens) - 1 and self._stop(job, 1) == job.position
        is_awaited = is_read and any(follows(floor, other, job) for other in floor.waiting)
        # A draft model may leave a cache that can't be kept, so the prompt's is kept before it starts.
        if is_awaited or (is_read and floor.backend.drafted_tokens(job)) or job.position in self._checkpoints(job):
            floor.keep(job)
        if job.is_over:
            floor.retire(job)
        elif is_read:
            if not job.is_sharing and job.position > job.cached_tokens + floor.step_tokens:
                floor.costs.correct_cache(job.layers, job.position + floor.step_tokens)
            floor.reading.remove(job)
            floor.ready.append(job)
