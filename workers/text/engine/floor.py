"""The work that has been admitted: prompts being read and answers being made, and the memory promised to them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from workers.runtime.errors import explain
from workers.runtime.host import Host
from workers.text.engine import caches
from workers.text.engine.backend import Backend
from workers.text.engine.batch import Batch
from workers.text.engine.costs import Costs
from workers.text.engine.headroom import Headroom
from workers.text.engine.job import Job
from workers.text.engine.prompts import PromptCache

# Lower work that has waited this long for each level of priority between them goes ahead of higher work, once.
AGING_SECONDS = 30.0
# With less memory than it takes to read this many tokens at once, a prompt is not read at all.
SMALLEST_STEP_TOKENS = 16


@dataclass
class Floor:
    """What the three stages share. A job is in one of its lists, or in one of its batches."""

    host: Host
    backend: Backend
    costs: Costs
    prompts: PromptCache
    room: Headroom
    step_tokens: int
    weights_bytes: int
    waiting: list[Job] = field(default_factory=list)
    reading: list[Job] = field(default_factory=list)
    ready: list[Job] = field(default_factory=list)  # read, and about to join a batch
    batches: list[Batch] = field(default_factory=list)

    @property
    def running(self) -> list[Job]:
        return [*self.reading, *self.ready, *(job for batch in self.batches for job in batch.jobs)]

    def promised_bytes(self) -> float:
        """What the running jobs' caches will grow by, to the end of each prompt and one step of growth beyond."""
        own = (
            self.costs.cache_bytes(len(job.tokens)) - (0 if job.is_sharing else caches.size_bytes(job.layers))
            for job in (*self.reading, *self.ready)
        )
        return sum(max(0, size) for size in own) + sum(batch.growth_bytes for batch in self.batches)

    def measuring(self, kind: str, estimated_bytes: float) -> AbstractContextManager[None]:
        return self.costs.measuring(kind, estimated_bytes, self.room.limit_bytes)

    def keep(self, job: Job) -> None:
        """Put what it has read so far in the prompt cache."""
        if not job.is_sharing:
            job.shares = self.prompts.keep(job.key_at(job.position), job.layers)

    def retire(self, job: Job) -> None:
        """Take it off the floor, after it has left its batch. Unless it is over, it waits to be admitted again."""
        for stage in (self.waiting, self.reading, self.ready):
            if job in stage:
                stage.remove(job)
        self.keep(job)
        job.release()
        if not job.is_over:
            self.waiting.append(job)

    @contextmanager
    def at_risk(self, jobs: list[Job]) -> Iterator[None]:
        """If the model fails in this block, it fails these jobs and no others. Their caches can't be trusted."""
        jobs = list(jobs)
        try:
            yield
        except Exception as error:
            self.batches[:] = [batch for batch in self.batches if not set(batch.jobs) & set(jobs)]
            # Its traceback would keep the step's arrays alive.
            failure = explain(error).with_traceback(None)
            for job in jobs:
                job.fail(failure)
                job.release()
                self.retire(job)
        self.host.progress()
