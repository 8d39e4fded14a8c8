"""What a policy works with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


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
    """The room that is missing. Either part may be negative, where there is more than enough."""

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
