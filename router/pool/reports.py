"""What the pool hands to its subscribers for counting. These come too often to belong in the journal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokensUsed:
    """One request to a built-in worker has ended."""

    model: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    generation_seconds: float


@dataclass(frozen=True)
class StoreUsed:
    model: str
    event: str  # "save", "hit" or "miss"


@dataclass(frozen=True)
class GuessSettled:
    """A prefetched model has had its first request, or has gone without one."""

    model: str
    used: bool


Report = TokensUsed | StoreUsed | GuessSettled
