"""Policies that are just an order."""

from collections.abc import Sequence

from router.scheduler.policies.base import Candidate, Need, take_in_order


def lru(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    return take_in_order(sorted(candidates, key=lambda each: (each.busy, each.last_used_at)), need)


def largest(candidates: Sequence[Candidate], need: Need) -> list[Candidate]:
    return take_in_order(sorted(candidates, key=lambda each: (each.busy, -each.charged_bytes, each.last_used_at)), need)
