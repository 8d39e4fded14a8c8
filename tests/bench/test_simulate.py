from tests.bench.simulate import mean_ratio, simulate


def test_the_cost_policy_spends_less_time_loading_than_lru_and_more_than_a_clairvoyant():
    results = simulate(seeds=range(3), length=400)
    assert mean_ratio(results, "clairvoyant") < mean_ratio(results, "cost") < mean_ratio(results, "lru") < 1
