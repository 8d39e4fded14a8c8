"""The work that has been admitted: prompts being read and answers being made, and the memory promised to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from workers.errors import explain
from workers.host import Host
from workers.text.engine import caches
from workers.text.engine.backend import Backend
from workers.text.engine.batch import Batch
from workers.text.engine.costs import Costs
from workers.text.engine.prompts import PromptCache
from workers.text.engine.room import Room
from workers.text.engine.ticket import Ticket

# Lower work that has waited this long for each level of priority between them goes ahead of higher work, once.
AGING_SECONDS = 30.0
# With less memory than it takes to read this many tokens at once, a prompt is not read at all.
SMALLEST_STEP_TOKENS = 16


@dataclass
class Floor:
    """What the three stages share. A ticket is in one of its lists, or in one of its batches."""

    host: Host
    backend: Backend
    costs: Costs
    prompts: PromptCache
    room: Room
    step_tokens: int
    weights_bytes: int
    waiting: list[Ticket] = field(default_factory=list)
    reading: list[Ticket] = field(default_factory=list)
    ready: list[Ticket] = field(default_factory=list)  # read, and about to join a batch
    batches: list[Batch] = field(default_factory=list)

    @property
    def running(self) -> list[Ticket]:
        return [*self.reading, *self.ready, *(ticket for batch in self.batches for ticket in batch.tickets)]

    def promised_bytes(self) -> float:
        """What the running tickets' caches will grow by, to the end of each prompt and one step of growth beyond."""
        own = (
            self.costs.cache_bytes(len(ticket.tokens)) - (0 if ticket.is_sharing else caches.size_bytes(ticket.layers))
            for ticket in (*self.reading, *self.ready)
        )
        return sum(max(0, size) for size in own) + sum(batch.growth_bytes for batch in self.batches)

    def keep(self, ticket: Ticket) -> None:
        """Put what it has read so far in the prompt cache."""
        if not ticket.is_sharing:
            ticket.shares = self.prompts.keep(ticket.key_at(ticket.position), ticket.layers)

    def retire(self, ticket: Ticket) -> None:
        """Take it off the floor, after it has left its batch. Unless it is over, it waits to be admitted again."""
        for stage in (self.waiting, self.reading, self.ready):
            if ticket in stage:
                stage.remove(ticket)
        self.keep(ticket)
        ticket.release()
        if not ticket.is_over:
            self.waiting.append(ticket)

    @contextmanager
    def at_risk(self, tickets: list[Ticket]) -> Iterator[None]:
        """If the model fails in this block, it fails these tickets and no others. Their caches can't be trusted."""
        tickets = list(tickets)
        try:
            yield
        except Exception as error:
            self.batches[:] = [batch for batch in self.batches if not set(batch.tickets) & set(tickets)]
            # Its traceback would keep the step's arrays alive.
            failure = explain(error).with_traceback(None)
            for ticket in tickets:
                ticket.fail(failure)
                ticket.release()
                self.retire(ticket)
        self.host.progress()
