"""Evict the set that is cheapest to lose: the least load time, weighted by how likely it is to be paid again."""

from collections.abc import Sequence
from itertools import combinations

from router.scheduler.policies.base import Candidate, Need, take_in_order

# Finding the cheapest set is a knapsack problem. Two greedy orders and every small set come close in little time.
_SEARCHED_CANDIDATES = 10
_SEARCHED_SET_SIZES = (1, 2, 3)


def _loss(candidate: Candidate) -> float:
    return candidate.load_seconds * candidate.recent_use


def _price(victims: Sequence[Candidate]) -> tuple[int, float, int]:
    return sum(victim.busy for victim in victims), sum(map(_loss, victims)), len(victims)


def cost(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    by_loss = sorted(candidates, key=lambda each: (each.busy, _loss(each), each.last_used_at))
    by_loss_per_byte = sorted(by_loss, key=lambda each: (each.busy, _loss(each) / max(1, each.charged_bytes)))
    options = [take_in_order(by_loss, need), take_in_order(by_loss_per_byte, need)]
    if need.size_bytes > 0:
        for size in _SEARCHED_SET_SIZES:
            options += map(list, filter(need.met_by, combinations(by_loss[:_SEARCHED_CANDIDATES], size)))
    return min(options, key=_price)
