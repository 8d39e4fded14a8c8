"""The figures that a change to the text engine must not lose, beside another checkout's in the same run.

Each takes that checkout's router as `other`, or None. The two sides take turns, since a machine's speed drifts.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.common import Row, beside, in_turn, quick_command, timed
from tests.bench.conversation_speed import Conversation, greet
from tests.bench.swap_speed import one_token
from tests.support.families import WORDS
from tests.support.models import SMOLLM
from tests.support.peak import Peak

MARGIN = 0.05
BUDGET_BYTES = 1000 * 10**6


def _started(*routers, **registry):
    sides = [each.start(**registry) for each in routers if each]
    for each in sides:
        each.client.timeout = 1800
    return sides


def _settle(sides):
    for each in sides:
        each.wait_for_spare()


def resume(router, other, sizes=(4000, 8000), rounds=5):
    """The first token after a swap: of the shorter conversation on both sides, and of the longer beside its reading."""
    sides = _started(router, other, max_resident_models=1, models={name: {"model": SMOLLM} for name in "ab"})

    def measure(tokens, measured):
        talks = {each: Conversation(each.client, tokens) for each in measured}
        _settle(sides)
        afresh = [timed(talk.take_turn) for talk in talks.values()]

        def after_a_swap(each, _):
            _settle(sides)
            greet(each.client, "b")
            _settle(sides)
            return timed(talks[each].take_turn)

        what = f"First token after a swap, {talks[router].sizes[0]:,} tokens"
        return what, afresh[0], in_turn(measured, rounds, after_a_swap)

    what, _, seconds = measure(sizes[0], sides)
    yield beside(what, seconds, " s", "no later", lambda ratio: ratio <= 1)
    what, afresh, (ours,) = measure(sizes[1], sides[:1])
    baseline, sooner = f"reading afresh, {afresh:.1f} s", afresh / ours
    yield Row(what, f"{ours:.2f} s", baseline, f"{sooner:.1f} times sooner", "at least 50", sooner >= 50)


def _ask(router, text, max_tokens):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
    return router.ask("chat", **body).raise_for_status().json()["usage"]["completion_tokens"]


def throughput(router, other, rounds=5, burst_size=32):
    """On a roomy budget and new prompts, whose reading is part of the time."""
    sides = _started(router, other, spare_workers=0, memory_budget="8GB", models={"chat": {"model": SMOLLM}})
    for each in sides:
        _ask(each, "Hello", 2)
    for name, count, max_tokens in (("one request", 1, 48), (f"{burst_size} at once", burst_size, 16)):

        def rate(each, number, count=count, max_tokens=max_tokens):
            stories = (f"Write a long story about {'a lighthouse, ' * (1 + at % 8)}and a ship." for at in range(count))
            texts = [f"{count}{number} {at}. {story}" for at, story in enumerate(stories)]
            began = time.perf_counter()
            with ThreadPoolExecutor(count) as threads:
                return sum(threads.map(lambda text: _ask(each, text, max_tokens), texts)) / (
                    time.perf_counter() - began
                )

        rates = in_turn(sides, rounds, rate)
        yield beside(f"Tokens a second, {name}", rates, "", "at most 5% fewer", lambda ratio: ratio >= 1 - MARGIN)


def first_answer(router, other, rounds=11):
    """One token from a cold model, which evicts another worker and takes a warm spare."""
    models = {"chat": {"model": SMOLLM}, "small": {"command": quick_command("small")}}
    sides = _started(router, other, max_resident_models=1, models=models)

    def cold(each, _):
        each.ask("small").raise_for_status()
        _settle(sides)
        return timed(one_token, each.client, "chat")

    in_turn(sides, 1, cold)  # a model's very first load also fills the system's caches
    seconds = in_turn(sides, rounds, cold)
    yield beside("A cold model's first token", seconds, " s", "at most 5% later", lambda ratio: ratio <= 1 + MARGIN)


def peak(router, other, burst_size=32, long_prompts=4):
    """The worker as the system sees it every 20 ms: many chats at once, then more long prompts than its cache holds."""
    model = {"model": SMOLLM, "options": {"float32": True}}
    peaks = []
    for each in _started(router, other, spare_workers=0, memory_budget=BUDGET_BYTES, models={"chat": model}):
        rng = random.Random(0)
        texts = [" ".join(rng.choices(WORDS, k=1 + at * 80 // burst_size)) for at in range(burst_size)]
        each.load("chat").raise_for_status()
        with Peak(each.model("chat")["pid"]) as held, ThreadPoolExecutor(burst_size) as threads:
            list(threads.map(lambda text, each=each: _ask(each, text, 16), texts))
            for _ in range(long_prompts):
                _ask(each, " ".join(rng.choices(WORDS, k=600)), 4)
        peaks.append(held.bytes)
        each.stop()
    ours, *theirs = peaks
    baseline = f"the other checkout, {theirs[0] / 1e6:,.0f} MB" if theirs else ""
    what = f"Peak on a budget of {BUDGET_BYTES / 1e6:,.0f} MB"
    yield Row(what, f"{ours / 1e6:,.0f} MB", baseline, f"{ours / BUDGET_BYTES:.0%}", "within it", ours <= BUDGET_BYTES)
