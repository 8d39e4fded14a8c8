"""Seconds spent loading under each eviction policy, on the real scheduler: `python -m tests.bench.simulate`.

Each seed draws a machine: models of 0.3 to 16 GB, load times of a fixed part (0.3 to 4 s, for imports and set-up) plus
0.3 to 1.5 s a GB, and a budget of half their total. Requests come one after another.
"""

import argparse
import bisect
import dataclasses
import math
import random
import statistics
from unittest.mock import patch

from router.scheduler.policies import POLICIES, cost
from tests.support.world import GB, World, profile


def draw_model(rng, name, smallest=0.3, largest=16):
    size = math.exp(rng.uniform(math.log(smallest), math.log(largest)))
    return profile(name, size, load_seconds=rng.uniform(0.3, 4) + size * rng.uniform(0.3, 1.5))


def zipf(rng, models, count=1):
    return [model.name for model in rng.choices(models, [1 / rank for rank in range(1, len(models) + 1)], k=count)]


def skewed(rng, length):
    """Independent requests, with a few models getting most."""
    models = [draw_model(rng, f"model{index}") for index in range(12)]
    return models, zipf(rng, models, length)


def bursty(rng, length):
    """Runs of 1 to 20 requests for one model, with the favourites changing four times."""
    models = [draw_model(rng, f"model{index}") for index in range(12)]
    trace = []
    for phase in range(1, 6):
        ranked = rng.sample(models, len(models))
        while len(trace) < length * phase:
            trace += zipf(rng, ranked) * rng.randint(1, 20)
    return models, trace


def voice(rng, length):
    """Conversations of 1 to 8 turns, each turn STT, chat, TTS. A conversation keeps its three models."""
    stages = [
        [draw_model(rng, f"stt{index}", 0.3, 3) for index in range(2)],
        [draw_model(rng, f"chat{index}", 2, 16) for index in range(3)],
        [draw_model(rng, f"tts{index}", 0.3, 6) for index in range(6)],
    ]
    trace = []
    while len(trace) < length:
        trace += [zipf(rng, stage)[0] for stage in stages] * rng.randint(1, 8)
    return [model for stage in stages for model in stage], trace


TRACES = (skewed, bursty, voice)


def plain_lru(candidates, need):
    """The textbook policy, which doesn't give back a victim that turned out to be needless."""
    victims = []
    for candidate in sorted(candidates, key=lambda each: each.last_used_at):
        if not need.met_by(victims):
            victims.append(candidate)
    return victims


def load_seconds(policy, models, trace):
    uses = {model.name: [index for index, name in enumerate(trace) if name == model.name] for model in models}
    position = 0

    def nearness(name):
        later = bisect.bisect(uses[name], position)
        return 1 / (uses[name][later] - position) if later < len(uses[name]) else 0

    def clairvoyant(candidates, need):
        """`cost`, knowing when each model is next wanted. The true optimum is NP-hard, and lower still."""
        return cost([dataclasses.replace(each, recent_use=nearness(each.name)) for each in candidates], need)

    sizes = [model.expected_bytes for model in models]
    with patch.dict(POLICIES, {"plain LRU": plain_lru, "clairvoyant": clairvoyant}):
        world = World(*models, budget_bytes=max(sum(sizes) / 2, max(sizes) + GB), policy=policy)
        for position in range(len(trace)):
            world.use(trace[position])
    return sum(world.profiles[name].load_seconds for name in world.loads)


def simulate(seeds, length):
    """For each trace and policy: the mean seconds spent loading, and their ratio to plain LRU's."""
    results = {}
    for make in TRACES:
        cases = [make(random.Random(seed), length) for seed in seeds]
        policies = ["plain LRU", *POLICIES, "clairvoyant"]
        seconds = {policy: statistics.mean(load_seconds(policy, *case) for case in cases) for policy in policies}
        results[make.__name__] = {policy: (each, each / seconds["plain LRU"]) for policy, each in seconds.items()}
    return results


def mean_ratio(results, policy):
    return statistics.mean(row[policy][1] for row in results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--length", type=int, default=2000)
    args = parser.parse_args()
    results = simulate(range(args.seeds), args.length)
    policies = list(results["skewed"])
    print("| Trace | " + " | ".join(policies) + " |\n|" + "---|" * (len(policies) + 1))
    for trace, row in results.items():
        print(f"| {trace} | " + " | ".join(f"{seconds:.0f} s ({ratio:.2f})" for seconds, ratio in row.values()) + " |")
    print("| mean ratio | " + " | ".join(f"{mean_ratio(results, policy):.2f}" for policy in policies) + " |")


if __name__ == "__main__":
    main()
