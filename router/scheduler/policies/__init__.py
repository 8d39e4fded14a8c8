"""Eviction policies. Each is given candidates that together free enough, and returns those that should go."""

from collections.abc import Callable, Sequence

from router.scheduler.policies.base import Candidate, Need
from router.scheduler.policies.cost import cost
from router.scheduler.policies.ordered import largest, lru

Policy = Callable[[Sequence[Candidate], Need], list[Candidate]]

POLICIES: dict[str, Policy] = {"lru": lru, "largest": largest, "cost": cost}
