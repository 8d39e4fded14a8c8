"""The orders that the engine holds, and where each one is. Nothing here imports MLX."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from workers.text.engine.cache.tree import Trail
from workers.text.engine.interface import PRIORITIES, Admitted, Ended, Event, Failed, Order, Scored, Token

if TYPE_CHECKING:
    from workers.text.engine.sampling import Pick


class Job:
    """One order. It waits, is read, and is answered. For want of memory it may be set aside, to wait again.

    Only `cancel` and `pause` may be called from another thread.
    """

    def __init__(
        self,
        order: Order,
        deliver: Callable[[Event], None],
        end_tokens: Collection[int] = (),
        context_tokens: int | None = None,
    ) -> None:
        self.order, self._deliver, self._end_tokens = order, deliver, end_tokens
        self.rank = PRIORITIES.index(order.priority)
        self.tokens = list(order.prompt.tokens)  # the prompt, then the answer so far
        self.prompt_tokens = len(self.tokens)
        answer_tokens = math.inf if order.max_tokens is None else order.max_tokens
        self.most_tokens = min(self.prompt_tokens + answer_tokens, context_tokens or math.inf)
        self.cached_tokens = self.scored_tokens = 0
        self.is_admitted = self.is_cancelled = self.is_paused = self.is_over = False
        self.is_alone = False  # whether it must take its steps apart from the others
        self.arrived_at = self.waiting_since = 0.0
        self.served_at = self.served_seconds = 0.0  # the end and the length of its latest step
        self.needed_bytes = 0.0  # the room that it was last found to need, when it was set aside

        self.trail: Trail | None = None  # None if what it reads is of no use to another prompt
        self.position = 0  # how many of `tokens` the model has taken in
        self.shared_tokens = 0  # how many of those it has copied to the prompt cache
        self.checkpoints: Sequence[int] = ()  # the positions at which reading must stop for a checkpoint

        # These hold MLX's objects, and only the runner and the backend touch them.
        self.layers: list[Any] = []  # the model's state, while that isn't part of a batch's
        self.state: Any = None  # what the backend keeps for it between steps
        self.chooser: Any = None

    def cancel(self) -> None:
        self.is_cancelled = True

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def is_scoring(self) -> bool:
        return self.order.scores_prompt and self.scored_tokens < self.prompt_tokens - 1

    @property
    def resumable_tokens(self) -> int:
        """How much of it may come from the prompt cache, which doesn't hold the logits that follow a token."""
        return self.scored_tokens if self.is_scoring else len(self.tokens) - 1

    def admit(self) -> None:
        if not self.is_admitted:
            self.is_admitted, self.cached_tokens = True, self.position
            self._deliver(Admitted())

    def score(self, start: int, tokens: Sequence[Token]) -> None:
        """`tokens` are the prompt's, from the one after position `start`. Any that were sent before are left out."""
        if new := tuple(tokens[self.scored_tokens - start :]):
            self.scored_tokens += len(new)
            self._deliver(Scored(new))

    def pick(self, logits: Any) -> "Pick | None":
        """None if the answer is over, as it is when its own guide or sampler fails."""
        try:
            return None if self.is_over else self.chooser.pick(logits, self.tokens)
        except Exception as error:
            self.fail(error)
            return None

    def take(self, pick: "Pick | None") -> None:
        if pick is None or self.is_over:
            return
        token, logprob, alternatives = pick.read()
        self.tokens.append(token)
        if token in self._end_tokens:
            self.end("stop", token)
            return
        self._deliver(Token(token, logprob, alternatives, self.cached_tokens))
        if len(self.tokens) >= self.most_tokens:
            self.end("length")
        elif self.order.guide is not None:
            try:
                self.order.guide.advance(token)
            except Exception as error:
                self.fail(error)

    def end(self, reason: Literal["stop", "length"], end_token: int | None = None) -> None:
        self.close(Ended(reason, self.cached_tokens, end_token))

    def fail(self, error: Exception) -> None:
        # Its traceback would keep the step's arrays alive.
        self.close(Failed(error.with_traceback(None)))

    def close(self, last: Ended | Failed | None = None) -> None:
        if self.is_over:
            return
        self.is_over = True
        if last is not None:
            self._deliver(last)

    def release(self) -> None:
        """Let go of every array. Whoever submitted the order may hold on to this object."""
        self.layers, self.state, self.position, self.shared_tokens = [], None, 0, 0


Rows = tuple[Job, ...]


@dataclass
class Jobs:
    """Each job is in one place. The planner reads the places, and the runner changes them with these methods."""

    waiting: list[Job] = field(default_factory=list)
    reading: list[Job] = field(default_factory=list)
    batches: list[Rows] = field(default_factory=list)  # a job that has been read starts as a batch of one
    admitted_at: dict[int, float] = field(default_factory=dict)  # the latest admission of each priority
    moved_at: float = 0.0

    @property
    def running(self) -> list[Job]:
        return [*self.reading, *(job for rows in self.batches for job in rows)]

    def batch_of(self, job: Job) -> Rows:
        return next((rows for rows in self.batches if job in rows), ())

    def waiting_since(self, job: Job) -> float:
        """Waiting counts only since the last admission of the same priority, so that a backlog ages one at a time."""
        if job.is_admitted:
            return job.waiting_since
        return max(job.arrived_at, self.admitted_at.get(job.rank, job.arrived_at))

    def add(self, job: Job, now: float) -> None:
        if not (self.waiting or self.reading or self.batches):
            self.moved_at = now
        job.arrived_at = now
        self.waiting.append(job)

    def start(self, job: Job, now: float) -> None:
        job.waiting_since, job.served_at = self.waiting_since(job), now
        self.admitted_at[job.rank] = self.moved_at = now
        self.waiting.remove(job)
        self.reading.append(job)
        job.admit()

    def served(self, jobs: Collection[Job], since: float, now: float) -> None:
        self.moved_at = now
        for job in jobs:
            job.served_at, job.served_seconds = now, now - since

    def finish_reading(self, job: Job) -> None:
        self.reading.remove(job)
        self.batches.append((job,))

    def join(self, rows: Rows, newcomers: Rows) -> None:
        self.batches = [each + newcomers if each == rows else each for each in self.batches if each[0] not in newcomers]

    def split(self, leaving: Collection[Job]) -> None:
        """Each of them goes on as a batch of one."""
        staying = (tuple(job for job in rows if job not in leaving) for rows in self.batches)
        self.batches = [*filter(None, staying), *((job,) for job in leaving)]

    def release(self, job: Job) -> None:
        """Unless it is over, it waits to be started again."""
        self.waiting = [each for each in self.waiting if each is not job]
        self.reading = [each for each in self.reading if each is not job]
        self.batches = list(filter(None, (tuple(each for each in rows if each is not job) for rows in self.batches)))
        job.release()
        if job.is_over:
            job.order = replace(job.order, adapter=None)
        else:
            self.waiting.append(job)
