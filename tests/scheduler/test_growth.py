"""Workers that ask before they grow."""

import pytest

from tests.support.world import GB, World, profile


def budget(gigabytes, *names, **limits):
    return World(
        *(profile(name, 2) if isinstance(name, str) else name for name in names), budget_bytes=gigabytes * GB, **limits
    )


def allowed(world, model):
    return world.process(model).allow.size_bytes / GB


def test_a_worker_learns_the_most_that_it_could_get_as_soon_as_it_is_ready():
    world = budget(9, profile("pin", 3, pinned=True), "a", profile("limited", 2, limit_bytes=3 * GB))
    world.use("a", "limited")
    assert [world.process(name).allow.most_bytes for name in ("a", "limited")] == [6 * GB, 3 * GB]
    assert world.want("limited", 5).size_bytes == 3 * GB


def test_free_room_is_granted_at_once_and_that_of_an_idle_model_after_its_exit():
    world = budget(7, "old", "recent", "a")
    world.use("old", "recent")
    world.run("a")
    assert world.want("a", 3).size_bytes == 3 * GB
    assert not world.stops
    answer = world.want("a", 5)
    assert (answer.size_bytes, answer.coming, world.stops) == (3 * GB, True, [("old", "budget")])
    world.exit("old")
    assert (allowed(world, "a"), world.process("a").allow.coming) == (5, False)


def test_the_spare_goes_before_any_model():
    world = budget(5, "idle", "a", spares=1)
    world.use("idle")
    world.run("a")
    world.want("a", 3)
    assert world.stops == [(None, "budget")]


def test_an_idle_model_goes_if_other_programs_hold_the_room_that_the_budget_counts_as_free():
    world = budget(50, "idle", "a", pressure_threshold_bytes=95 * GB)
    world.use("idle")
    world.run("a")
    world.sample(90)
    assert world.want("a", 5).coming
    world.exit("idle")
    assert (world.stops, allowed(world, "a")) == ([("idle", "pressure")], 5)


def test_a_worker_that_gets_by_takes_what_is_free_and_drains_nobody():
    world = budget(5, "a", "b")
    for name in "aab":
        world.run(name)
    answer = world.want("a", 5, waiting=1)
    for _ in range(20):
        world.wait(25)
        world.use("a")
    assert (answer.size_bytes, answer.coming, world.state("b")) == (3 * GB, False, "ready")


def test_a_worker_that_counts_only_some_of_its_stuck_requests_drains_a_neighbour_in_the_end():
    world = budget(4, "a", "b")
    for name in "aab":
        world.run(name)
    world.want("a", 3, waiting=1)
    world.wait(32)
    assert world.state("b") == "draining"


def test_requests_that_fail_at_once_do_not_make_a_worker_that_is_held_up_wait_longer():
    world = budget(4, "a", "b")
    for name in "ab":
        world.run(name)
    world.want("a", 3, waiting=1)
    for _ in range(3):
        world.wait(1)
        world.use("a")
    assert world.state("b") == "draining"


@pytest.mark.parametrize(("declared", "charge"), [(False, 1), (True, 2)])
def test_an_idle_workers_charge_falls_to_its_size_or_to_what_was_declared(declared, charge):
    world = budget(9, profile("a", 2, declared=declared))
    ticket = world.run("a")
    world.want("a", 8)
    world.want("a", 5)
    assert world.scheduler.table.charged_bytes == 5 * GB
    world.leave(ticket)
    world.rest("a", 1)
    assert world.scheduler.table.charged_bytes == charge * GB


@pytest.mark.parametrize("rests", [True, False])
def test_a_worker_that_has_just_gone_idle_gets_a_moment_to_rest_before_it_is_evicted(rests):
    world = budget(5, "a", "b")
    ticket = world.run("a")
    world.want("a", 5)
    world.leave(ticket)
    world.ask("b")
    world.wait(1)
    if rests:
        world.rest("a", 2)
    world.wait(2)
    assert (world.loads, world.stops) == ((["a", "b"], []) if rests else (["a"], [("a", "budget")]))


@pytest.mark.parametrize("pinned", [False, True])
def test_of_two_workers_that_wait_on_each_other_the_later_makes_way_and_both_live_on(pinned):
    world = budget(6, *(profile(name, 2, pinned=pinned, drain_timeout_seconds=99) for name in "ab"))
    first = world.run("a")
    world.wait(0.1)
    world.run("b")
    for size, waiting in ((3, 0), (4, 1)):
        for name in "ba":
            world.want(name, size, waiting)
    world.wait(2)
    assert [world.process(name).allow.make_way for name in "ab"] == [False, True]
    (again,) = world.hand_back("b")
    world.rest("b", 2)
    assert allowed(world, "a") == 4
    assert world.granted(again)
    world.want("b", 4, waiting=1)
    world.leave(first)
    world.rest("a", 2)
    assert (allowed(world, "b"), world.stops) == (4, [])


def test_a_neighbour_that_made_way_is_evicted_if_its_growth_was_not_enough():
    world = budget(6, "a", "b")
    world.run("a")
    world.wait(0.1)
    world.run("b")
    world.want("b", 5, waiting=1)
    world.want("a", 6, waiting=1)
    world.wait(2)
    world.hand_back("b")
    world.rest("b", 2)
    world.wait(2)
    world.exit("b")
    assert allowed(world, "a") == 6


def test_a_waiting_model_gets_the_room_that_was_freed_for_it_though_a_worker_wants_to_grow():
    world = budget(4, "grows", "leaves", "new")
    world.run("grows")
    world.use("leaves")
    world.ask("new")
    world.want("grows", 4)
    world.exit("leaves")
    assert (world.loads[-1], allowed(world, "grows")) == ("new", 2)


def test_a_waiting_model_drains_a_worker_that_keeps_growing_and_has_it_hand_back_its_backlog():
    world = budget(4, "a", "b")
    running, *_ = [world.run("a") for _ in range(3)]
    world.want("a", 9, waiting=2)
    waiter = world.ask("b")
    world.wait(2)
    assert world.process("a").allow.make_way
    world.hand_back("a")
    world.leave(running)
    world.rest("a", 2)
    world.ready("b")
    assert world.granted(waiter)
    assert not world.stops


def test_a_draining_worker_may_still_grow_into_free_room_to_finish_its_answer():
    world = budget(6, "a", profile("large", 6))
    world.run("a")
    world.ask("large")
    world.wait(3)
    assert (world.state("a"), world.want("a", 3).size_bytes) == ("draining", 3 * GB)


def test_a_pins_burst_gets_no_model_refused_and_the_pin_is_paused_rather_than_evicted():
    world = budget(5, profile("pin", 2, pinned=True, drain_timeout_seconds=1), "b")
    ticket = world.run("pin")
    world.want("pin", 5)
    waiter = world.ask("b")
    world.wait(10)
    held = world.ask("pin")
    assert {waiter, held} <= world.waiting.keys()
    world.leave(ticket)
    world.rest("pin", 2)
    world.ready("b")
    assert world.granted(waiter)
    assert world.granted(held)
    assert not world.stops


@pytest.mark.parametrize(("size", "state"), [(4.3, "ready"), (4.5, "draining")])
def test_a_worker_that_asked_is_replaced_only_if_it_overshoots_the_budget_by_a_tenth(size, state):
    world = budget(4, "a")
    world.run("a")
    world.want("a", 4)
    world.sample(a=size)
    assert world.state("a") == state


def just_after_a_burst(*others, **limits):
    """`a` holds 5 GB and has just gone idle. At rest it holds 2."""
    world = budget(9, *others, "a", **limits)
    world.use(*(name for name in others if name == "idle"))
    ticket = world.run("a")
    world.want("a", 5)
    world.sample(80, a=5)
    world.leave(ticket)
    return world


@pytest.mark.parametrize("rests", [True, False])
def test_a_lower_budget_evicts_no_worker_that_fits_once_it_has_rested(rests):
    world = just_after_a_burst()
    world.configure(budget_bytes=3 * GB)
    world.sample()
    assert not world.stops
    if rests:
        world.rest("a", 2)
    world.wait(3)
    assert world.stops == ([] if rests else [("a", "budget")])


def test_a_busy_worker_whose_grant_a_lower_budget_overtakes_drains_rests_and_serves_on():
    world = budget(9, "a")
    running = world.run("a")
    world.want("a", 5)
    world.configure(budget_bytes=3 * GB)
    world.sample(a=5)
    held = world.ask("a")
    world.leave(running)
    assert held in world.waiting, "new work would keep it from resting"
    world.rest("a", 2)
    assert world.granted(held)
    assert not world.stops


def test_a_load_that_the_system_lacks_room_for_waits_for_a_rest_that_frees_enough():
    world = just_after_a_burst("idle", "new", pressure_threshold_bytes=88 * GB)
    world.ask("new")
    assert (world.loads, world.stops) == (["idle", "a"], [])
    world.rest("a", 2)
    assert (world.loads, world.stops) == (["idle", "a", "new"], [])


@pytest.mark.parametrize(("others", "stops"), [(90, []), (93, [("idle", "pressure")])])
def test_pressure_evicts_nothing_if_a_rest_that_is_due_will_end_it(others, stops):
    world = just_after_a_burst("idle", pressure_threshold_bytes=95 * GB)
    world.sample(others)
    assert world.stops == stops


def test_what_a_worker_took_before_it_asked_counts_as_growth_too():
    world = budget(5, "a", "b")
    ticket = world.run("a")
    world.sample(a=4)
    world.want("a", 5)
    world.leave(ticket)
    world.ask("b")
    world.rest("a", 2)
    assert (world.loads, world.stops) == (["a", "b"], [])


@pytest.mark.parametrize(("size", "state"), [(1, "loading"), (4, "unloaded")])
def test_the_estimate_for_a_pin_that_is_loading_gets_no_model_refused(size, state):
    world = budget(5, profile("pin", 4, pinned=True, least_bytes=GB), "b")
    waiter = world.ask("b")
    assert waiter in world.waiting
    world.rest("pin", size)
    world.ready("pin")
    assert (world.state("b"), waiter in world.waiting) == (state, state == "loading")


def test_requests_that_were_handed_back_are_not_refused_for_a_full_queue():
    world = budget(4, profile("a", 2, max_queue=0), "b")
    for _ in range(3):
        world.run("a")
    world.want("a", 9, waiting=2)
    world.ask("b")
    world.wait(2)
    assert set(world.hand_back("a")) <= world.waiting.keys()


def test_a_want_that_comes_just_before_its_lease_drains_a_busy_neighbour_all_the_same():
    world = budget(4, "a", "b")
    world.use("a")
    world.run("b")
    world.want("a", 3, waiting=1)
    world.ask("a", uncapped=True)
    world.wait(2)
    assert world.state("b") == "draining"


def test_of_two_that_wait_on_each_other_aged_low_work_does_not_sit_out_the_others_priority():
    world = budget(5, "a", "b")
    world.run("a", priority="low")
    world.wait(100)
    for _ in range(2):
        world.run("b", priority="high")
    world.want("b", 4, waiting=2)
    world.want("a", 3, waiting=1)
    world.wait(2)
    assert world.process("b").allow.make_way
    world.hand_back("b")
    assert world.state("b") == "draining"
    world.rest("b", 2)
    assert (allowed(world, "a"), world.stops) == (3, [])


def test_a_backlog_that_waits_for_memory_gets_no_time_to_make_its_load_worthwhile():
    world = budget(4, *(profile(name, 2, max_concurrency=1) for name in "ab"))
    for name in "aaabbb":
        world.ask(name)
        world.wait(2)
    for name in "ab":
        world.ready(name)
    for name in "ba":
        world.want(name, 3, waiting=1)
    world.wait(2)
    assert world.process("b").allow.make_way


def test_old_low_work_that_waits_for_memory_does_not_keep_a_high_model_waiting_with_it():
    world = budget(4, "batch", "used", profile("next", 3))
    world.run("batch", priority="low")
    world.wait(100)
    world.use("used", priority="high")
    world.want("batch", 3, waiting=1)
    assert not world.stops
    world.ask("next", priority="high")
    assert world.stops == [("used", "budget")]
