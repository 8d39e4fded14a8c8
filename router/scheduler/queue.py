"""One model's waiting requests, and the order in which they are served.

The highest standing goes first. A priority's standing rises by a step for each `step_seconds` that its oldest request
has waited. Priorities of equal standing alternate, so an old backlog is served beside new urgent work and not ahead of
it. Within a priority the keys alternate, and each key's requests keep their order.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from router.scheduler.states import Priority


@dataclass(slots=True, eq=False)
class Ticket:
    """A request, from its arrival until it leaves."""

    id: int
    label: str
    priority: Priority
    key: str
    arrived_at: float
    keep_alive_seconds: float | None
    granted_at: float = 0.0
    request_id: str = ""


Tickets = OrderedDict[int, Ticket]  # by id, the oldest first


@dataclass(slots=True)
class _Level:
    """The requests of one priority."""

    tickets: Tickets = field(default_factory=OrderedDict)
    by_key: OrderedDict[str, Tickets] = field(default_factory=OrderedDict)  # the key to be served next is first
    last_served: int = 0


class Queue:
    __slots__ = ("_length", "_levels", "_served")

    def __init__(self) -> None:
        self._levels: dict[Priority, _Level] = {}
        self._length = self._served = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for level in self._levels.values() for ticket in level.tickets.values())

    def count(self, priority: Priority) -> int:
        level = self._levels.get(priority)
        return len(level.tickets) if level else 0

    def highest(self) -> Priority | None:
        return min((priority for priority, level in self._levels.items() if level.tickets), default=None)

    def oldest(self, priority: Priority | None = None) -> Ticket | None:
        levels = (level for each, level in self._levels.items() if level.tickets and priority in (None, each))
        return min((_first(level.tickets) for level in levels), key=lambda each: each.arrived_at, default=None)

    def add(self, ticket: Ticket) -> None:
        level = self._levels.get(ticket.priority) or self._levels.setdefault(ticket.priority, _Level())
        _insert(level.tickets, ticket)
        _insert(level.by_key.setdefault(ticket.key, OrderedDict()), ticket)
        self._length += 1

    def remove(self, ticket: Ticket) -> None:
        """It need not be waiting: a request that was cut leaves after its worker has gone."""
        level = self._levels.get(ticket.priority)
        if level is None or level.tickets.pop(ticket.id, None) is None:
            return
        del level.by_key[ticket.key][ticket.id]
        if not level.by_key[ticket.key]:
            del level.by_key[ticket.key]
        self._length -= 1

    def take(self, now: float, step_seconds: float, lowest: Priority) -> Ticket | None:
        """Remove the request to serve next, from among those of priority `lowest` or higher."""

        def order(priority: Priority) -> tuple[int, int, int]:
            level = self._levels[priority]
            arrived_at = _first(level.tickets).arrived_at
            steps = sum(arrived_at + step * step_seconds <= now for step in range(1, priority + 1))
            return priority - steps, level.last_served, priority

        waiting = [priority for priority, level in self._levels.items() if level.tickets and priority <= lowest]
        if not waiting:
            return None
        level = self._levels[min(waiting, key=order) if len(waiting) > 1 else waiting[0]]
        key = next(iter(level.by_key))
        level.by_key.move_to_end(key)
        level.last_served = self._served = self._served + 1
        ticket = _first(level.by_key[key])
        self.remove(ticket)
        return ticket


def _first(tickets: Tickets) -> Ticket:
    return next(iter(tickets.values()))


def _insert(tickets: Tickets, ticket: Ticket) -> None:
    """A request that is queued again goes back ahead of those that arrived after it."""
    younger = []
    while tickets and tickets[next(reversed(tickets))].arrived_at > ticket.arrived_at:
        younger.append(tickets.popitem())
    tickets[ticket.id] = ticket
    if younger:
        tickets.update(reversed(younger))
