"""How likely a model is to be wanted again soon, from recent use.

Time is counted in turns, a turn being a run of requests for one model, since a run costs one load at most and a quiet
night should forget nothing. Popularity alone serves independent requests well, but in a pipeline it keeps yesterday's
favourite and evicts the next stage. So it is weighted by how often models, after as many turns away, came back soon.
"""

from dataclasses import dataclass

HALF_LIFE_TURNS = 50
SOON_TURNS = 3
_LONGEST_GAP = 39
_OLDEST_AGE = 30  # older ones look alike, as too few return to tell them apart
_GAP_DECAY = 0.99


@dataclass(slots=True)
class Use:
    turns: float = 0.0
    last_turn: int = 0


class Demand:
    def __init__(self) -> None:
        self._turn = 0
        self._gaps = [0.0] * (_LONGEST_GAP + 1)  # how often a model came back after this many turns

    def count(self, use: Use) -> None:
        if use.turns and use.last_turn == self._turn:
            return
        self._turn += 1
        self._gaps = [count * _GAP_DECAY for count in self._gaps]
        self._gaps[min(self._turn - use.last_turn, _LONGEST_GAP) if use.turns else _LONGEST_GAP] += 1
        use.turns, use.last_turn = self._popularity(use) + 1, self._turn

    def estimate(self, use: Use) -> float:
        later = self._gaps[min(self._turn - use.last_turn, _OLDEST_AGE) + 1 :]
        chance_soon = (sum(later[:SOON_TURNS]) + 0.5) / (sum(later) + 2)  # one in four, until there is evidence
        return self._popularity(use) * chance_soon

    def _popularity(self, use: Use) -> float:
        return float(use.turns * 0.5 ** ((self._turn - use.last_turn) / HALF_LIFE_TURNS))
