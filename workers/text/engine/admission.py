"""The first stage: which waiting request may begin, and which never can."""

import bisect
import time
from collections import defaultdict

from workers.allowance import HandedBack
from workers.errors import WorkerError
from workers.text.engine.floor import AGING_SECONDS, SMALLEST_STEP_TOKENS, Floor
from workers.text.engine.prompts import Cached
from workers.text.engine.store import Saved
from workers.text.engine.ticket import Ticket

# A prompt waits for another that is being read, if it then has this many fewer tokens to read itself.
WORTH_WAITING_TOKENS = 64


class Admission:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        self._admitted_at: dict[int, float] = defaultdict(float)  # for each priority
        self.short: Ticket | None = None  # the first in line, if it is memory that it waits for

    def admit(self) -> bool:
        """Start as many as may start. None overtakes one that waits for memory, or a long prompt would starve."""
        floor, moved = self._floor, False
        self.short = None
        line = list(floor.waiting)
        while line and self.short is None:
            ticket = min(line, key=self._standing)
            line.remove(ticket)
            if not self._has_place(ticket) or any(follows(floor, ticket, other) for other in floor.reading):
                continue
            with floor.at_risk([ticket]):
                if not self._start(ticket):
                    self.short = ticket
            moved = moved or self.short is None
        if self.short is None:
            floor.room.withdraw("admit")
        if floor.host.memory.make_way:
            for ticket in [ticket for ticket in floor.waiting if not ticket.is_admitted]:
                ticket.fail(HandedBack())
                floor.retire(ticket)
        return moved

    def too_large(self, ticket: Ticket, room_bytes: float) -> WorkerError:
        """For a prompt that needs more than `room_bytes`, which is all that there could ever be."""
        count, most_bytes = ticket.prompt_tokens, self._floor.host.memory.most_bytes
        fitting = bisect.bisect(range(1, count), room_bytes, key=lambda tokens: self.least_bytes(ticket, tokens))
        advice = "Shorten it or send smaller media" if ticket.order.prompt.media else "Shorten it"
        needed_bytes = most_bytes - room_bytes + self.least_bytes(ticket, count)
        return WorkerError(
            f"The prompt has {count} tokens, and there is memory for {fitting}. Reading it would take the model to "
            f"{needed_bytes / 1e6:,.0f} MB, and the most that it can get is {most_bytes / 1e6:,.0f} MB. "
            f"{advice}, or raise memory_budget or the model's memory_limit.",
            "context_length_exceeded",
            fields={"prompt_tokens": count, "context_length": fitting},
        )

    def least_bytes(self, ticket: Ticket, tokens: int) -> float:
        """What it takes to read so many of its tokens, in the smallest steps."""
        costs = self._floor.costs
        steps = [costs.step_bytes("read", SMALLEST_STEP_TOKENS, tokens), costs.step_bytes("answer", 1, tokens)]
        size_bytes = costs.cache_bytes(tokens) + max(steps)
        if media := ticket.order.prompt.media:
            return max(size_bytes, costs.cache_bytes(tokens) + costs.embedding_bytes(tokens, media))
        return size_bytes

    def _standing(self, ticket: Ticket) -> tuple[float, float]:
        # Waiting counts only since the last admission of the same priority, so that a backlog ages one at a time.
        since = max(ticket.arrived_at, self._admitted_at[ticket.rank])
        return since + ticket.rank * AGING_SECONDS, ticket.arrived_at

    def _has_place(self, ticket: Ticket) -> bool:
        floor, settings = self._floor, self._floor.backend.settings
        # A lower prompt that is being read gives way, so it takes no place from this one.
        lower = sum(other.rank > ticket.rank for other in floor.reading)
        return (
            len(floor.running) - lower < settings.decode_concurrency
            and len(floor.reading) - lower < settings.prompt_concurrency
        )

    def _start(self, ticket: Ticket) -> bool:
        """False if it must wait for memory."""
        floor, length = self._floor, len(ticket.tokens)
        if not ticket.is_admitted and self.least_bytes(ticket, length) > floor.room.most_bytes:
            ticket.fail(self.too_large(ticket, floor.room.most_bytes))
            floor.retire(ticket)
            return True
        key = ticket.key_at(length)
        entry = floor.prompts.find(key) if key else None
        takes_entry = False
        while not floor.room.obtain("admit", need := self._need_bytes(ticket), len(floor.waiting), spared=entry):
            if not floor.room.is_refused:
                return False
            # The entry that it goes on from may become its cache, instead of being copied.
            if takes_entry := isinstance(entry, Cached) and floor.room.covers(max(0, need - entry.size_bytes)):
                break
            if lower := [other for other in floor.reading if other.rank > ticket.rank]:
                floor.retire(max(lower, key=lambda other: (other.rank, -other.position)))
            elif floor.running or not (floor.prompts.give_up_one() or floor.backend.drop_features()):
                return False
            floor.room.trim()
            entry = floor.prompts.find(key) if key else None
        while key and (found := floor.prompts.fetch(entry, key)) is None and isinstance(entry, Saved):
            entry = floor.prompts.find(key)  # that file was damaged, and has been discarded
        ticket.layers, ticket.position = (key and found) or (floor.backend.new_cache(), 0)
        if isinstance(entry, Cached):
            ticket.shares = entry
            if takes_entry:
                floor.prompts.drop(entry)
        floor.waiting.remove(ticket)
        floor.reading.append(ticket)
        self._admitted_at[ticket.rank] = ticket.read_at = time.monotonic()
        ticket.admit()
        return True

    def _need_bytes(self, ticket: Ticket) -> float:
        floor, length = self._floor, len(ticket.tokens)
        own_bytes = self.least_bytes(ticket, length)
        if running := floor.running:
            # Beside others it leaves room for whole steps. Many crawling together would all finish later.
            longest = max(length, *(len(other.tokens) for other in running))
            read_bytes = floor.costs.step_bytes("read", min(floor.step_tokens, longest), longest)
            answer_bytes = floor.costs.step_bytes("answer", 1, length) + sum(each.step_bytes for each in floor.batches)
            own_bytes = max(own_bytes, floor.costs.cache_bytes(length) + max(read_bytes, answer_bytes))
        return floor.promised_bytes() + own_bytes


def follows(floor: Floor, ticket: Ticket, reader: Ticket) -> bool:
    """Whether `ticket` does better to wait until `reader` has read the start that they share."""
    if ticket.key is None or reader.key is None or reader.rank > ticket.rank:
        return False
    if floor.costs.cache_bytes(reader.prompt_tokens) > floor.prompts.most_bytes:
        return False
    shared = ticket.key.shared_tokens(reader.key)
    spares_media = reader.cached_tokens < reader.key.media_span.stop <= shared
    return spares_media or shared - reader.cached_tokens >= WORTH_WAITING_TOKENS
