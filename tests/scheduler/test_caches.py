"""Caches take what is free of the budget, and no answer is shortened for another model."""

import pytest

from tests.support.world import BARE_GB, GB, World, profile


def with_cache(*others, **limits):
    """Of a budget of 9 GB, the idle `a` holds 2 and a cache of 6."""
    world = World(profile("a", 2), *others, budget_bytes=9 * GB, **limits)
    ticket = world.run("a")
    world.want("a", 8, least=2)
    world.leave(ticket)
    world.rest("a", 8, cached=6)
    return world


def test_what_a_worker_would_only_like_comes_from_free_room_and_costs_nobody_anything():
    world = World(profile("idle", 2), profile("a", 2), budget_bytes=9 * GB, spares=1)
    world.use("idle")
    world.rest("idle", 3, cached=1)
    world.run("a")
    answer = world.want("a", 20, least=3)
    assert (answer.size_bytes, answer.coming) == (5.85 * GB, False)
    assert (world.stops, world.process("idle").shed) == ([], 0)


def test_a_cache_does_not_take_the_system_past_its_threshold():
    world = World(profile("a", 2), budget_bytes=50 * GB, pressure_threshold_bytes=95 * GB)
    world.run("a")
    world.sample(80)
    assert 2 * GB < world.want("a", 40, least=2).size_bytes <= 15 * GB


@pytest.mark.parametrize("fields", [{}, {"preload": True}, {"pinned": True}], ids=["asked for", "preload", "pin"])
def test_a_cache_is_shed_for_a_load_and_its_model_stays(fields):
    world = with_cache()
    world.configure(profile("b", 4, **fields))
    if not fields:
        world.ask("b")
    assert (world.process("a").shed, world.loads) == (3 * GB, ["a"])
    world.rest("a", 5, cached=3)
    assert (world.loads, world.stops) == (["a", "b"], [])


def test_a_cache_is_shed_for_what_another_worker_cannot_do_without():
    world = with_cache(profile("b", 1))
    world.run("b")
    assert world.want("b", 9, waiting=1, least=3).coming
    assert world.process("a").shed == 2 * GB
    world.rest("a", 6, cached=4)
    assert (world.process("b").allow.size_bytes, world.process("b").allow.coming, world.stops) == (3 * GB, False, [])


def test_a_model_that_must_go_anyway_sheds_nothing_first():
    world = with_cache(profile("b", 8))
    world.ask("b")
    assert (world.stops, world.process("a").shed, world.process("a").saves) == ([("a", "budget")], 0, True)


def test_a_worker_that_does_not_shed_is_evicted_in_the_end():
    world = with_cache(profile("b", 4))
    world.ask("b")
    world.wait(4)
    assert not world.stops
    world.wait(2)
    assert world.stops == [("a", "budget")]


@pytest.mark.parametrize("lowered", ["budget", "limit"])
def test_a_lower_budget_or_limit_costs_only_cache(lowered):
    world = with_cache()
    world.configure(budget_bytes=3 * GB) if lowered == "budget" else world.configure(
        profile("a", 2, limit_bytes=3 * GB)
    )
    world.sample()
    assert (world.process("a").shed, world.stops, world.state("a")) == (5 * GB, [], "ready")


def test_a_pins_cache_gets_no_model_refused():
    world = with_cache(profile("b", 6))
    world.configure(profile("a", 2, pinned=True))
    assert world.ask("b") in world.waiting
    assert world.process("a").shed == 5 * GB


def test_a_cache_is_shed_for_the_spare():
    world = with_cache()
    world.rest("a", 9, cached=7)
    world.configure(spares=1)
    assert world.process("a").shed == 0.15 * GB
    world.rest("a", 8.85, cached=6.85)
    assert world.process(None)


def test_under_pressure_a_cache_goes_before_any_model():
    world = with_cache(pressure_threshold_bytes=95 * GB)
    world.sample(88)
    assert (world.process("a").shed > 0, world.stops) == (True, [])


def both_held_up(budget, least, **limits):
    world = World(profile("old", 2), profile("young", 2), budget_bytes=budget * GB, **limits)
    tickets = [world.run("old")]
    world.wait(0.1)
    tickets.append(world.run("young"))
    for name in ("old", "young"):
        world.want(name, budget / 2)
    for name in ("young", "old"):
        world.want(name, least, waiting=1)
    world.wait(2)
    return world, *tickets


def test_an_answer_that_is_set_aside_goes_on_once_the_older_one_has_finished():
    world, old, _ = both_held_up(budget=6, least=5)
    young = world.process("young")
    assert young.allow.make_way
    assert world.want("young", 2, waiting=1, least=5).make_way
    assert not world.want("young", 0.5, waiting=1, least=5).make_way
    assert (world.process("old").allow.size_bytes, young.allow.make_way) == (5 * GB, False)
    world.want("old", 5)
    world.wait(1000)
    world.leave(old)
    world.rest("old", 2)
    world.exit("old")
    assert (young.allow.size_bytes, world.stops, world.cuts) == (5 * GB, [("old", "budget")], {})


def test_a_load_that_needs_the_place_of_a_worker_with_a_begun_answer_lets_that_finish():
    world = World(*(profile(name, 2) for name in ("a", "busy")), profile("new", 4), budget_bytes=4 * GB)
    other, begun = world.run("busy"), world.run("a")
    world.ask("new")
    world.wait(3)
    assert world.want("a", 3, waiting=1).make_way
    world.wait(1.5)
    assert not world.process("a").allow.make_way, "it would free its weights for nothing"
    world.leave(other)
    world.exit("busy")
    assert world.process("a").allow.size_bytes == 3 * GB
    world.leave(begun)
    world.rest("a", 2)
    world.exit("a")
    assert world.loads[-1] == "new"


def play(world, seconds):
    for _ in range(seconds):
        world.let_workers_answer()
        world.wait(1)


def test_if_the_older_does_not_fit_beside_the_others_bare_process_the_younger_goes_first():
    world, *_ = both_held_up(budget=6, least=5)
    for process in world.processes.values():
        process.has_begun = True
    world.want("old", 3, waiting=1, least=6)
    play(world, 30)
    assert (world.process("young").expected, world.process("old").allow.make_way) == (5 * GB, False)
    assert (world.stops, world.notices, world.charged <= 6 * GB) == ([], [], True)


def test_if_neither_fits_beside_the_others_bare_process_the_budget_is_passed_by_that_much():
    world, *_ = both_held_up(budget=6, least=6)
    for process in world.processes.values():
        process.has_begun = True
    play(world, 30)
    assert sorted(process.expected for process in world.processes.values()) == [BARE_GB * GB, 6 * GB]
    assert (world.stops, len(world.notices)) == ([], 1)


def test_the_bare_process_of_a_pinned_model_holds_up_no_answer_for_good():
    world = World(profile("old", 2), profile("pin", None, pinned=True), budget_bytes=6 * GB)
    world.run("old")
    world.wait(0.1)
    world.run("pin")
    world.want("pin", 3)
    for name in ("pin", "old"):
        world.process(name).has_begun = True
        world.want(name, 6, waiting=1)
    play(world, 30)
    assert sorted(process.expected for process in world.processes.values()) == [BARE_GB * GB, 6 * GB]


def test_workers_that_wait_for_each_other_do_not_stand_still_through_fair_wait():
    world, *_ = both_held_up(budget=6, least=5, fair_wait_seconds=60)
    assert world.process("young").allow.make_way


def test_growth_that_took_all_free_room_costs_no_model_when_a_measured_size_drifts():
    world = World(profile("idle", 2), profile("a", 2), budget_bytes=10 * GB)
    world.use("idle")
    world.run("a")
    assert world.want("a", 20, least=3).size_bytes == 8 * GB
    world.sample(idle=2.01)
    assert not world.stops
    world.sample(idle=2.5)
    assert world.stops == [("idle", "budget")]


def test_a_worker_that_made_way_gets_no_scraps_and_is_not_waited_for_again():
    world, *_ = both_held_up(budget=6, least=5.5)
    for process in world.processes.values():
        process.has_begun = True
    play(world, 6)
    world.want("old", 5.5)
    assert world.want("young", 6, waiting=1, least=5.5).size_bytes == BARE_GB * GB
    world.want("old", 6, waiting=1)
    play(world, 20)
    assert world.process("young").expected == 5.5 * GB
