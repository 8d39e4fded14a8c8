"""Eviction policies. Each is given candidates that together free enough, and returns those that should go."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

# Finding the cheapest set is a knapsack problem. Two greedy orders and every small set come close in little time.
_SEARCHED_CANDIDATES = 10
_SEARCHED_SET_SIZES = (1, 2, 3)


@dataclass(frozen=True)
class Candidate:
    name: str
    charged_bytes: int
    busy: bool
    last_used_at: float
    load_seconds: float
    recent_use: float


@dataclass(frozen=True)
class Need:
    """The slots and bytes that are missing. Either part may be negative, where there is more than enough."""

    slots: float
    size_bytes: float

    @property
    def is_nothing(self) -> bool:
        return self.slots <= 0 and self.size_bytes <= 0

    def met_by(self, victims: Sequence[Candidate]) -> bool:
        return len(victims) >= self.slots and sum(victim.charged_bytes for victim in victims) >= self.size_bytes


def take_in_order(ordered: Iterable[Candidate], need: Need) -> list[Candidate]:
    """Take from the front until the need is met, then give back any that a later, larger one made needless."""
    victims: list[Candidate] = []
    for candidate in ordered:
        if need.met_by(victims):
            break
        victims.append(candidate)
    for victim in reversed(victims[:-1]):
        others = [other for other in victims if other is not victim]
        if need.met_by(others):
            victims = others
    return victims


def lru(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    return take_in_order(sorted(candidates, key=lambda each: (each.busy, each.last_used_at)), need)


def largest(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    return take_in_order(sorted(candidates, key=lambda each: (each.busy, -each.charged_bytes, each.last_used_at)), need)


def cost(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    """The set that is cheapest to lose: the least load time, weighted by how likely it is to be paid again."""
    by_loss = sorted(candidates, key=lambda each: (each.busy, _loss(each), each.last_used_at))
    by_loss_per_byte = sorted(by_loss, key=lambda each: (each.busy, _loss(each) / max(1, each.charged_bytes)))
    options = [take_in_order(by_loss, need), take_in_order(by_loss_per_byte, need)]
    if need.size_bytes > 0:
        for size in _SEARCHED_SET_SIZES:
            options += map(list, filter(need.met_by, combinations(by_loss[:_SEARCHED_CANDIDATES], size)))
    return min(options, key=_price)


def _loss(candidate: Candidate) -> float:
    return candidate.load_seconds * candidate.recent_use


def _price(victims: Sequence[Candidate]) -> tuple[int, float, int]:
    return sum(victim.busy for victim in victims), sum(map(_loss, victims)), len(victims)


Policy = Callable[[Sequence[Candidate], Need], list[Candidate]]

POLICIES: dict[str, Policy] = {"lru": lru, "largest": largest, "cost": cost}
