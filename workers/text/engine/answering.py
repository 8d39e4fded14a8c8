"""The third stage: a token for every answer, in as few batches as memory and padding allow."""

from workers.text.engine import caches
from workers.text.engine.batch import Batch
from workers.text.engine.floor import Floor
from workers.text.engine.job import Job


class Answering:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        self._has_new_room = False
        self.short_bytes = 0.0  # what the latest step that had to wait was waiting for

    def step(self) -> bool:
        """False if nothing moved."""
        floor, moved = self._floor, False
        self._seat()
        for batch in sorted(floor.batches, key=lambda each: min(job.rank for job in each.jobs)):
            step_bytes = batch.step_bytes
            self.short_bytes = floor.promised_bytes() + step_bytes
            if not floor.room.obtain("answer", self.short_bytes, waiting=len(batch.jobs)):
                break
            moved = True
            with floor.at_risk(batch.jobs), floor.measuring("answer", step_bytes):
                batch.step()
            self.sweep(batch)
        if not floor.batches:
            floor.room.withdraw("answer")
        return moved

    def sweep(self, batch: Batch, set_aside: Job | None = None, reseated: Job | None = None) -> None:
        """Take out the answers that are over, and those that must go on alone."""
        floor = self._floor

        def must_leave(job: Job) -> bool:
            has_outgrown = len(batch.jobs) > 1 and not batch.can_share(job)
            return job.is_over or has_outgrown or job in (set_aside, reseated)

        def keeps_cache(job: Job) -> bool:
            return floor.prompts.most_bytes > 0 or not (job.is_over or job is set_aside)

        if batch not in floor.batches or not any(map(must_leave, batch.jobs)):
            return
        with floor.at_risk(batch.jobs):
            batch.settle()
            leaving = list(filter(must_leave, batch.jobs))
            batch.remove(leaving, keeps_cache)
            if not batch.jobs:
                floor.batches.remove(batch)
            for job in leaving:
                if job.is_over or job is set_aside:
                    floor.retire(job)
                else:
                    floor.ready.append(job)
        self._has_new_room = True

    def _seat(self) -> None:
        """A batch's cache is copied whenever it gains rows, so it takes all of its newcomers at once."""
        floor = self._floor
        if self._has_new_room and len(floor.batches) > 1:
            # An answer that runs alone because there was no memory for its padding may find some now.
            for batch in [each for each in floor.batches if len(each.jobs) == 1 and each.can_share(each.jobs[0])]:
                self.sweep(batch, reseated=batch.jobs[0])
        self._has_new_room = False
        while floor.ready:
            for batch in list(floor.batches):
                self._fill(batch)
            if floor.ready:
                floor.batches.append(Batch(floor.backend, floor.costs, floor.ready.pop(0)))

    def _fill(self, batch: Batch) -> None:
        floor = self._floor
        if not all(map(batch.can_share, batch.jobs)):
            return
        newcomers: list[Job] = []
        for job in floor.ready:
            if batch.can_share(job) and self._is_worth_joining(batch, [*newcomers, job]):
                newcomers.append(job)
        if not newcomers:
            return
        with floor.at_risk(batch.jobs):
            batch.settle()
        self.sweep(batch)
        if batch in floor.batches:
            with floor.at_risk([*batch.jobs, *newcomers]):
                batch.add(newcomers)
                floor.ready[:] = [job for job in floor.ready if job not in newcomers]

    def _is_worth_joining(self, batch: Batch, newcomers: list[Job]) -> bool:
        floor, costs = self._floor, self._floor.costs
        rows = len(batch.jobs) + len(newcomers)
        width = max(batch.width_tokens, *(len(job.tokens) for job in newcomers))
        apart_bytes = costs.cache_bytes(batch.width_tokens, len(batch.jobs))
        apart_bytes += sum(costs.cache_bytes(len(job.tokens)) for job in newcomers)
        padding_bytes = costs.cache_bytes(width, rows) - apart_bytes
        # Every step reads the padding, as a second batch would read the weights.
        if padding_bytes > max(floor.weights_bytes, costs.cache_bytes(caches.GROWTH_TOKENS, rows)):
            return False
        need_bytes = floor.promised_bytes() + padding_bytes + costs.step_bytes("answer", 1, width, rows)
        is_covered = floor.room.ask("join", need_bytes)
        floor.room.withdraw("join")
        return is_covered
