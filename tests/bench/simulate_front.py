"""The front's placement beside dealing by count, on unequal machines: `python -m tests.bench.simulate_front`.

Each machine evicts its least recently used models, and each has the files of most models. Requests come one a second,
with Zipf's popularity, and take no time.
"""

import itertools
import random
import time
from collections import Counter

from router.front.placement import Placement
from router.front.protocol import Copy, Offer, Report

GB = 10**9


class Machine:
    def __init__(self, budget_bytes, known):
        self.budget_bytes, self.known = budget_bytes, known
        self.used_at = {}  # the least recently used first

    def refusal(self, model):
        return 404 if model not in self.known else 507 if self.known[model] > self.budget_bytes else None

    def serve(self, model, now):
        if refusal := self.refusal(model):
            return refusal
        outcome = "load" if self.used_at.pop(model, None) is None else "hit"
        while sum(map(self.known.get, self.used_at)) + self.known[model] > self.budget_bytes:
            del self.used_at[next(iter(self.used_at))]
        self.used_at[model] = now
        return outcome

    def copy(self, model, now):
        state, size_bytes = "ready" if model in self.used_at else "unloaded", self.known[model]
        idle_seconds = now - self.used_at.get(model, now)
        return Copy(model, (), state, size_bytes, 1 + size_bytes / GB, idle_seconds=idle_seconds)

    def report(self, now):
        return Report(self.budget_bytes, tuple(self.copy(model, now) for model in self.used_at))


def by_placement(machines):
    placement = Placement()

    def choose(model, now):
        if holders := [number for number, machine in machines.items() if model in machine.used_at]:
            return holders[0], None  # HAProxy's part
        placement.observe({number: machine.report(now) for number, machine in machines.items()}, now)
        offers = {
            number: Offer(model, machine.copy(model, now), too_large=machine.refusal(model) and "too large")
            for number, machine in machines.items()
            if model in machine.known
        }
        began = time.process_time()
        return placement.choose(model, offers), time.process_time() - began

    return choose


def by_count(machines):
    turns, dealt = itertools.cycle(machines), {}
    return lambda model, now: (dealt.get(model) or dealt.setdefault(model, next(turns)), None)


def simulate(strategy, seed, model_count=500, machine_count=50, requests=20_000):
    """How many requests had each outcome, and the seconds that each decision took."""
    draw = random.Random(seed)
    sizes = {f"m{index}": int(min(60, draw.lognormvariate(1.2, 1)) * GB) for index in range(model_count)}
    machines = {
        number: Machine(
            draw.choice([6, 12, 12, 24, 48, 96]) * GB,
            {model: size for model, size in sizes.items() if draw.random() < 0.9},
        )
        for number in range(1, machine_count + 1)
    }
    choose, outcomes, decisions = strategy(machines), Counter(), []
    for now, model in enumerate(
        draw.choices(list(sizes), [1 / rank for rank in range(1, model_count + 1)], k=requests)
    ):
        number, seconds = choose(model, now)
        outcome = machines[number].serve(model, now) if number else 507
        could_serve = any(not machine.refusal(model) for machine in machines.values())
        outcomes[outcome if outcome in ("hit", "load") else "needless refusal" if could_serve else "refusal"] += 1
        decisions += [] if seconds is None else [seconds]
    return outcomes, decisions


def main(seeds=3):
    print("| | Loads | Refusals that a machine could have served | CPU for a decision |\n|---|---|---|---|")
    for name, strategy in (("Placement", by_placement), ("Dealing by count", by_count)):
        runs = [simulate(strategy, seed) for seed in range(seeds)]
        outcomes, decisions = sum((run[0] for run in runs), Counter()), [each for run in runs for each in run[1]]
        cost = f"{sum(decisions) / len(decisions) * 1000:.1f} ms" if decisions else "next to none"
        print(f"| {name} | {outcomes['load'] / seeds:,.0f} | {outcomes['needless refusal'] / seeds:,.0f} | {cost} |")


if __name__ == "__main__":
    main()
