import pytest

from tests.bench import simulate_prefetch
from tests.bench.simulate import mean_ratio, simulate

pytestmark = pytest.mark.slow


def test_the_cost_policy_spends_less_time_loading_than_lru_and_more_than_a_clairvoyant():
    results = simulate(seeds=range(3), length=400)
    assert mean_ratio(results, "clairvoyant") < mean_ratio(results, "cost") < mean_ratio(results, "lru") < 1


@pytest.mark.parametrize("make", simulate_prefetch.PIPELINES)
def test_on_pipelines_swap_waits_at_most_six_tenths_as_long_as_plain_lru(make):
    # In some seeds three small models fit and there is nothing to hide, so a few seeds would not do.
    waited = simulate_prefetch.simulate(make, seeds=range(10), length=200)
    assert waited["swap"] <= 0.6 * waited["plain LRU"]


@pytest.mark.parametrize("make", simulate_prefetch.RANDOM)
def test_on_random_traffic_prefetch_adds_no_more_than_chance_does(make):
    waited = simulate_prefetch.simulate(make, seeds=range(3), length=300)
    assert max(waited["free"], waited["swap"]) <= 1.01 * waited["off"]
