"""The scheduler's cost per event as the registry and the queue grow: `python -m tests.bench.scaling`."""

import random
import time

from router.scheduler.states import PRIORITIES
from tests.support.world import World, profile

EVENTS = 10_000


def microseconds_per_event(model_count, waiting_count, events=EVENTS):
    """Three slots, and a new request for a random model whenever one ends, so that the queue keeps its length.

    Requests have any priority and one of 50 keys, and prefetch is at its most eager.
    """
    rng = random.Random(0)
    names = [f"model{index}" for index in range(model_count)]
    fields = {"max_concurrency": 4, "idle_ttl_seconds": 900, "max_queue": 10**6, "queue_timeout_seconds": 10**6}
    world = World(*(profile(name, **fields) for name in names), max_resident=3, prefetch="swap")

    def fill_queue():
        while len(world.waiting) < waiting_count:
            world.ask(rng.choice(names), priority=rng.choice(list(PRIORITIES)), key=str(rng.randrange(50)))

    fill_queue()
    handle, spent, count = world.scheduler.handle, 0.0, 0

    def timed(event, now):
        nonlocal spent, count
        began = time.process_time()
        answer = handle(event, now)
        spent, count = spent + time.process_time() - began, count + 1
        return answer

    world.scheduler.handle = timed
    while count < events:
        world.wait(0.05)
        process = rng.choice(list(world.processes.values()))
        if process.stop:
            world.exit(process)
        elif not process.ready:
            world.ready(process.model)
        elif process.leases:
            world.leave(min(process.leases))
        fill_queue()
    return spent / count * 1e6


def main():
    print("| Models | Waiting requests | CPU per event | Ratio to the first row |\n|---|---|---|---|")
    first = None
    for models, waiting in ((100, 100), (1000, 100), (100, 1000), (1000, 1000)):
        cost = min(microseconds_per_event(models, waiting) for _ in range(3))
        first = first or cost
        print(f"| {models} | {waiting} | {cost:.0f} µs | {cost / first:.2f} |")


if __name__ == "__main__":
    main()
