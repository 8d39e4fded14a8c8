"""Whether the memory that a worker wired came back when it exited.

Other programs move the system's wired figure too, so a shortfall is only ever reported, never charged.
"""

from collections.abc import Mapping
from dataclasses import dataclass

LASTING_SECONDS = 30.0
NOISE_BYTES = 256 * 10**6


@dataclass(frozen=True)
class Baseline:
    """The wired figure before a worker loaded, and what the other workers held then."""

    wired_bytes: int
    worker_bytes: Mapping[int, int]


@dataclass
class _Exit:
    baseline: Baseline
    held_bytes: int
    at: float


class WiredWatch:
    def __init__(self) -> None:
        self._exits: dict[str, _Exit] = {}
        self.shortfall_bytes: dict[str, int] = {}

    def exited(self, model: str, baseline: Baseline, held_bytes: int, now: float) -> None:
        # An earlier loss stays on record: a later baseline would include it, and so hide it.
        if model not in self.shortfall_bytes:
            self._exits[model] = _Exit(baseline, held_bytes, now)

    def observe(self, wired_bytes: int, worker_bytes: Mapping[int, int], now: float) -> list[str]:
        """Returns the models whose shortfall has just turned out to last."""
        news = []
        for model, gone in list(self._exits.items()):
            before = gone.baseline
            grown = sum(max(0, size - before.worker_bytes.get(key, 0)) for key, size in worker_bytes.items())
            missing = min(gone.held_bytes, wired_bytes - before.wired_bytes - grown)
            if missing < max(NOISE_BYTES, gone.held_bytes // 4):
                del self._exits[model]
                self.shortfall_bytes.pop(model, None)
            elif now - gone.at >= LASTING_SECONDS:
                if model not in self.shortfall_bytes:
                    news.append(model)
                self.shortfall_bytes[model] = missing
        return news
