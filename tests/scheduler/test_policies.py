import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.scheduler.policies import POLICIES, Candidate, Need


def candidate(name, size, used_at=0, busy=False, load_seconds=1, use=1):
    return Candidate(name, size, busy, used_at, load_seconds, use)


def victims(policy, need, *candidates):
    return {victim.name for victim in POLICIES[policy](candidates, need)}


def test_lru_takes_the_oldest():
    assert victims("lru", Need(1, 0), candidate("new", 9, used_at=2), candidate("old", 1, used_at=1)) == {"old"}


def test_largest_takes_the_largest_and_the_older_of_equals():
    candidates = candidate("small", 1), candidate("newer", 5, used_at=2), candidate("older", 5, used_at=1)
    assert victims("largest", Need(1, 0), *candidates) == {"older"}


def test_cost_takes_two_cheap_models_rather_than_one_dear_one():
    candidates = candidate("dear", 4, load_seconds=30), candidate("x", 2, used_at=1), candidate("y", 2, used_at=2)
    assert victims("cost", Need(0, 4), *candidates) == {"x", "y"}


def test_cost_takes_a_slow_loader_that_is_hardly_used():
    candidates = candidate("rare", 4, used_at=9, load_seconds=10, use=0.1), candidate("popular", 4, use=20)
    assert victims("cost", Need(0, 4), *candidates) == {"rare"}


@pytest.mark.parametrize("policy", POLICIES)
@settings(derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_every_policy_frees_enough_takes_no_needless_victim_and_prefers_idle_ones(policy, data):
    numbers = st.integers(1, 9)
    rows = data.draw(st.lists(st.tuples(numbers, numbers, st.booleans(), numbers, numbers), min_size=1, max_size=14))
    candidates = [candidate(str(index), *row) for index, row in enumerate(rows)]
    need = Need(data.draw(st.integers(0, len(rows))), data.draw(st.integers(1, sum(row[0] for row in rows))))
    chosen = POLICIES[policy](candidates, need)
    assert need.met_by(chosen)
    assert not any(need.met_by([other for other in chosen if other is not victim]) for victim in chosen)
    if need.met_by([each for each in candidates if not each.busy]):
        assert not any(victim.busy for victim in chosen)
