"""How likely a model is to be wanted again soon, from recent use.

Time is counted in visits, a visit being a run of requests for one model. A visit costs one load at most, and a quiet
night should forget nothing. Popularity alone serves independent requests well, but in a pipeline it keeps yesterday's
favourite and evicts the next stage. So it is weighted by how often models that were away as long came back soon.
"""

from dataclasses import dataclass

HALF_LIFE_VISITS = 50
SOON_VISITS = 3
_LONGEST_GAP = 39
_OLDEST_AGE = 30  # older ones look alike, as too few return to tell them apart
_GAP_DECAY = 0.99


@dataclass(slots=True)
class Use:
    visits: float = 0.0
    last_visit: int = 0


class Demand:
    def __init__(self) -> None:
        self._visit = 0
        self._gaps = [0.0] * (_LONGEST_GAP + 1)  # how often a model came back after this many visits

    def count(self, use: Use) -> None:
        if use.visits and use.last_visit == self._visit:
            return
        self._visit += 1
        self._gaps = [count * _GAP_DECAY for count in self._gaps]
        self._gaps[min(self._visit - use.last_visit, _LONGEST_GAP) if use.visits else _LONGEST_GAP] += 1
        use.visits, use.last_visit = self._popularity(use) + 1, self._visit

    def estimate(self, use: Use) -> float:
        later = self._gaps[min(self._visit - use.last_visit, _OLDEST_AGE) + 1 :]
        chance_soon = (sum(later[:SOON_VISITS]) + 0.5) / (sum(later) + 2)  # one in four, until there is evidence
        return self._popularity(use) * chance_soon

    def _popularity(self, use: Use) -> float:
        return float(use.visits * 0.5 ** ((self._visit - use.last_visit) / HALF_LIFE_VISITS))
