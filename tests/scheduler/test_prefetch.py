"""Guesses at the next model."""

import dataclasses

import pytest

from tests.support.world import GB, World, profile


def taught(steps="abc", others="", **limits):
    """A scheduler that has seen a pipeline twice, and whose workers have since expired."""
    models = (profile(name, idle_ttl_seconds=100) for name in sorted({*steps, *others}))
    world = World(*models, **{"prefetch": "free", **limits})
    world.use(*steps * 2)
    expire(world)
    return world


def expire(world):
    world.wait(100)
    for process in [each for each in world.processes.values() if each.stop]:
        world.exit(process)
    world.loads.clear()
    world.stops.clear()


def test_after_two_repeats_the_next_model_loads_while_the_present_one_works():
    world = taught()
    ticket = world.ask("a")
    assert world.loads == ["a"], "a guess would slow the load that somebody waits for"
    world.ready("a")
    assert world.loads == ["a", "b"]
    world.ready("b")
    world.leave(ticket)
    assert world.granted(world.ask("b"))
    assert (world.loads, world.guesses) == (["a", "b", "c"], [("b", True)])


def test_with_prefetch_off_nothing_is_guessed():
    world = taught(prefetch="off")
    world.run("a")
    assert world.loads == ["a"]


def test_a_pattern_that_stops_is_forgotten_after_one_wasted_guess():
    world = taught(others="x")
    for _ in range(2):
        world.run("a")
        for ticket in list(world.process("a").leases):
            world.leave(ticket)
        if world.process("b"):
            world.ready("b")
        world.use("x")
        expire(world)
    assert world.guesses == [("b", False)]


def test_clients_that_interleave_are_followed_apart():
    world = World(*(profile(name, idle_ttl_seconds=100) for name in "abx"), prefetch="free")
    for name in "abab":
        world.use(name, key="voice")
        world.use("x", key="batch")
    expire(world)
    world.run("a", key="voice")
    assert world.loads == ["a", "b"]


def test_a_guess_expires_like_any_worker_and_is_not_made_again_for_the_same_visit():
    world = taught()
    world.run("a")
    world.ready("b")
    expire(world)
    world.run("a")
    assert (world.loads, world.guesses) == ([], [("b", False)])


@pytest.mark.parametrize(("mode", "stops"), [("free", []), ("swap", [("c", "capacity")])])
def test_only_swap_replaces_an_idle_model(mode, stops):
    world = World(*map(profile, "abc"), max_resident=2, prefetch=mode)
    world.use(*"abcabc")
    ticket = world.ask("a")
    world.exit("b")
    world.stops.clear()
    world.ready("a")
    assert world.granted(ticket)
    assert world.stops == stops


def test_swap_replaces_the_model_that_will_be_wanted_last():
    world = World(*map(profile, "abcd"), max_resident=3, prefetch="swap")
    world.use(*"abcdabcd")
    world.run("a")
    assert world.stops[-1] == ("d", "capacity")


def test_swap_drains_nobody_and_leaves_the_present_model_alone():
    world = taught(others="x", max_resident=2, prefetch="swap")
    world.run("x", key="another")
    world.use("a")
    world.wait(9)
    assert (world.loads, world.stops, world.state("x")) == (["x", "a"], [], "ready")


@pytest.mark.parametrize("is_ready", [False, True], ids=["while it loads", "once it is ready"])
@pytest.mark.parametrize("policy", ["lru", "largest", "cost"])
def test_a_guess_is_the_first_to_go_and_goes_at_once(policy, is_ready):
    world = taught(others="xy", max_resident=3, policy=policy)
    world.use("x", key="another")
    world.run("a")
    if is_ready:
        world.ready("b")
    world.ask("y", key="another")
    assert (world.stops, world.guesses) == ([("b", "capacity")], [("b", False)])
    assert not world.process("b").saves


def test_a_guess_never_downloads():
    world = taught()
    world.configure(dataclasses.replace(world.profiles["b"], fetched=False))
    world.run("a")
    assert (world.loads, world.fetching) == (["a"], set())


@pytest.mark.parametrize("others", [93.5, 96], ids=["near the threshold", "past it"])
def test_nothing_is_guessed_when_the_system_is_short_of_memory(others):
    world = taught(pressure_threshold_bytes=95 * GB)
    world.sample(others)
    world.run("a")
    assert world.loads == ["a"]


def test_an_operators_unload_stands_until_the_model_is_asked_for():
    world = taught()
    world.unload("b")
    world.use("a")
    assert world.loads == ["a"]
    world.use("b", "c")
    expire(world)
    world.run("a")
    assert world.loads == ["a", "b"]


def test_a_guess_that_fails_to_load_costs_a_real_request_no_backoff():
    world = taught()
    world.run("a")
    world.die(world.process("b"))
    world.exit("b")
    assert world.loads == ["a", "b"]
    assert world.granted(world.run("b"))


def test_on_a_tight_budget_a_spare_is_started_for_the_next_model_alone():
    models = (profile(name, uses_spare=True) for name in "abc")
    world = World(*models, budget_bytes=2.14 * GB, spares=1, prefetch="free")
    world.use(*"abcabca")
    assert world.process(None).expected < 0.14 * GB
    assert world.warmed[-1] == "b"


def test_a_spare_that_imported_for_two_models_is_not_taken_for_the_size_of_one():
    world = World(*(profile(name, uses_spare=True) for name in "ab"), profile("c"), budget_bytes=1.14 * GB, spares=1)
    world.use("a", "c")
    spare = world.process(None)
    assert world.warmed[-1] == "a"
    waiter = world.ask("b")
    world.leave(waiter)
    spare.measured = int(0.2 * GB)
    world.sample()
    world.exit("c")
    world.configure(spares=0)
    world.exit(spare)
    world.configure(spares=1)
    world.use("a", "c")
    assert world.process(None)
