"""Seconds that requests wait for loads, with and without prefetch: `python -m tests.bench.simulate_prefetch`.

One client sends each trace through the real scheduler, one request after another, against a simulated clock. Models are
drawn as in `simulate`. A step's work takes 0.5 to 2 times a mean load, so many loads can only partly be hidden.

Prefetch was tuned on the traces of `simulate` and on a fixed cycle of three. These were written after that, and
changed nothing in it.
"""

import argparse
import dataclasses
import random
import statistics
from unittest.mock import patch

from router.scheduler.policies import POLICIES
from tests.bench.simulate import draw_model, plain_lru, zipf
from tests.bench.timeline import Timeline

SETTINGS = {
    "plain LRU": {"policy": "plain LRU", "prefetch": "off"},
    "off": {"prefetch": "off"},
    "free": {"prefetch": "free"},
    "swap": {"prefetch": "swap"},
}


def draw_models(rng, count, **fields):
    return [dataclasses.replace(draw_model(rng, f"model{index}", 1, 6), **fields) for index in range(count)]


def room_for(count, models):
    """A budget in which any `count` of the models fit."""
    return sum(sorted(model.expected_bytes for model in models)[-count:])


def ingest(rng):
    """Documents pass four stages, with 1 to 3 requests to each. One in ten skips a stage. Any two fit."""
    models = draw_models(rng, 4)

    def job():
        skipped = rng.choice(models) if rng.random() < 0.1 else None
        return [model.name for model in models if model is not skipped for _ in range(rng.randint(1, 3))]

    return models, room_for(2, models), job, 5


def shifts(rng):
    """A pipeline of three out of six models, replaced by another after 20 jobs on average. Any two fit."""
    models = draw_models(rng, 6)
    stages = rng.sample(models, 3)

    def job():
        if rng.random() < 0.05:
            stages[:] = rng.sample(models, 3)
        return [model.name for model in stages]

    return models, room_for(2, models), job, 5


def hourly(rng):
    """A job of four stages once an hour, by when its models have expired. All of them fit."""
    models = draw_models(rng, 4, idle_ttl_seconds=300)
    return models, room_for(4, models), lambda: [model.name for model in models], 3600


def uniform(rng):
    """Any of five models, of which any two fit."""
    models = draw_models(rng, 5)
    return models, room_for(2, models), lambda: [rng.choice(models).name], 5


def favourites(rng):
    """Runs of 1 to 4 requests for one of eight models, some far more popular than others. Any three fit."""
    models = draw_models(rng, 8, idle_ttl_seconds=120)
    return models, room_for(3, models), lambda: zipf(rng, models) * rng.randint(1, 4), 20


PIPELINES, RANDOM = (ingest, shifts, hourly), (uniform, favourites)


def waited_seconds(make, seed, length, settings):
    rng = random.Random(seed)
    models, budget_bytes, job, pause_seconds = make(rng)
    mean_load = statistics.mean(model.load_seconds for model in models)
    steps = []
    while len(steps) < length:
        for index, name in enumerate(job()):
            steps.append((0 if index else pause_seconds, name, mean_load * rng.uniform(0.5, 2)))
    with patch.dict(POLICIES, {"plain LRU": plain_lru}):
        timeline = Timeline(*models, budget_bytes=budget_bytes, **settings)
        timeline.follow(steps)
        timeline.play()
    return sum(timeline.waits.values())


def simulate(make, seeds, length):
    """The mean seconds waited under each of the settings."""
    return {
        name: statistics.mean(waited_seconds(make, seed, length, settings) for seed in seeds)
        for name, settings in SETTINGS.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--length", type=int, default=500)
    args = parser.parse_args()
    print("| Trace | " + " | ".join(SETTINGS) + " |\n|" + "---|" * (len(SETTINGS) + 1))
    for make in (*PIPELINES, *RANDOM):
        row = simulate(make, range(args.seeds), args.length)
        cells = (f"{seconds:.0f} s ({seconds / row['plain LRU']:.3f})" for seconds in row.values())
        print(f"| {make.__name__} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
