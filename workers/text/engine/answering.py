"""The third stage: a token for every answer, in as few batches as memory and padding allow."""

from workers.text.engine import caches
from workers.text.engine.batch import Batch
from workers.text.engine.floor import Floor
from workers.text.engine.ticket import Ticket


class Answering:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        self.short_bytes = 0.0  # what the latest step that had to wait was waiting for

    def step(self) -> bool:
        """False if nothing moved."""
        floor, moved = self._floor, False
        self._seat()
        for batch in sorted(floor.batches, key=lambda each: min(ticket.rank for ticket in each.tickets)):
            step_bytes = batch.step_bytes
            self.short_bytes = floor.promised_bytes() + step_bytes
            if not floor.room.obtain("answer", self.short_bytes, waiting=len(batch.tickets)):
                break
            moved = True
            with floor.at_risk(batch.tickets), floor.costs.measuring("answer", step_bytes):
                batch.step()
            self.sweep(batch)
        if not floor.batches:
            floor.room.withdraw("answer")
        return moved

    def sweep(self, batch: Batch, set_aside: Ticket | None = None) -> None:
        """Take out the answers that are over, and those that must go on alone."""
        floor = self._floor

        def must_leave(ticket: Ticket) -> bool:
            return ticket.is_over or ticket is set_aside or (len(batch.tickets) > 1 and not batch.can_share(ticket))

        def keeps_cache(ticket: Ticket) -> bool:
            return floor.prompts.most_bytes > 0 or not (ticket.is_over or ticket is set_aside)

        if batch not in floor.batches or not any(map(must_leave, batch.tickets)):
            return
        with floor.at_risk(batch.tickets):
            batch.settle()
            leaving = list(filter(must_leave, batch.tickets))
            batch.remove(leaving, keeps_cache)
            if not batch.tickets:
                floor.batches.remove(batch)
            for ticket in leaving:
                if ticket.is_over or ticket is set_aside:
                    floor.retire(ticket)
                else:
                    floor.ready.append(ticket)

    def _seat(self) -> None:
        """A batch's cache is copied whenever it gains rows, so it takes all of its newcomers at once."""
        floor = self._floor
        while floor.ready:
            for batch in list(floor.batches):
                self._fill(batch)
            if floor.ready:
                floor.batches.append(Batch(floor.backend, floor.costs, floor.ready.pop(0)))

    def _fill(self, batch: Batch) -> None:
        floor = self._floor
        if not all(map(batch.can_share, batch.tickets)):
            return
        newcomers: list[Ticket] = []
        for ticket in floor.ready:
            if batch.can_share(ticket) and self._is_worth_joining(batch, [*newcomers, ticket]):
                newcomers.append(ticket)
        if not newcomers:
            return
        with floor.at_risk(batch.tickets):
            batch.settle()
        self.sweep(batch)
        if batch in floor.batches:
            with floor.at_risk([*batch.tickets, *newcomers]):
                batch.add(newcomers)
                floor.ready[:] = [ticket for ticket in floor.ready if ticket not in newcomers]

    def _is_worth_joining(self, batch: Batch, newcomers: list[Ticket]) -> bool:
        floor, costs = self._floor, self._floor.costs
        rows = len(batch.tickets) + len(newcomers)
        width = max(batch.width_tokens, *(len(ticket.tokens) for ticket in newcomers))
        apart_bytes = costs.cache_bytes(batch.width_tokens, len(batch.tickets))
        apart_bytes += sum(costs.cache_bytes(len(ticket.tokens)) for ticket in newcomers)
        padding_bytes = costs.cache_bytes(width, rows) - apart_bytes
        # Every step reads the padding, as a second batch would read the weights.
        if padding_bytes > max(floor.weights_bytes, costs.cache_bytes(caches.GROWTH_TOKENS, rows)):
            return False
        need_bytes = floor.promised_bytes() + padding_bytes + costs.step_bytes("answer", 1, width, rows)
        is_covered = floor.room.ask("join", need_bytes)
        floor.room.withdraw("join")
        return is_covered
