import pytest

from router.memory import Level
from router.scheduler import events
from tests.support.world import GB, World, profile


def budget(gigabytes, *profiles, **limits):
    return World(*profiles, budget_bytes=gigabytes * GB, **limits)


def test_loads_that_fit_together_run_together_and_the_next_waits():
    world = budget(5, profile("a", 2), profile("b", 3), profile("c", 1))
    for name in "abc":
        world.ask(name)
    assert world.loads == ["a", "b"]


def test_only_as_many_workers_go_as_the_newcomer_needs():
    world = budget(6, profile("a", 1), profile("b", 3), profile("c", 2), profile("new", 3))
    world.use("a", "b", "c", "new")
    assert world.stops == [("b", "budget")]


def test_a_stopping_worker_keeps_its_charge_until_it_has_exited():
    world = budget(4, profile("a", 1), profile("b", 3))
    world.leave(world.run("a", size=3))
    world.ask("b")
    world.sample(a=0.1)
    assert world.loads == ["a"]


def test_idle_victims_stay_until_the_busy_ones_have_drained():
    world = budget(4, profile("busy", 2), profile("idle", 2), profile("large", 4))
    world.run("busy")
    world.use("idle")
    waiter = world.ask("large")
    world.wait(100)
    world.leave(waiter)
    assert not world.stops
    assert world.state("idle") == world.state("busy") == "ready"


def test_a_model_that_can_never_fit_gets_507_with_the_figures_and_evicts_nothing():
    world = budget(8, profile("pin", 3, pinned=True), profile("a", 1), profile("huge", 6))
    world.use("a")
    refusal = world.refusal(world.ask("huge"))
    assert refusal.status == 507
    for part in ("6.0 GB", "8.0 GB", "(pin) take 3.0 GB", "memory_budget"):
        assert part in refusal.message
    assert not world.stops


def test_an_expected_size_over_the_budget_is_tried_if_the_least_size_fits():
    world = budget(8, profile("a", 20, least_bytes=2 * GB))
    assert world.granted(world.run("a", size=2))


def test_a_model_of_unknown_size_evicts_nothing_in_advance_and_is_charged_as_measured():
    world = budget(4, profile("a", 3), profile("new", None))
    world.use("a")
    world.ask("new")
    assert (world.loads, world.stops) == (["a", "new"], [])
    world.sample(new=2)
    assert world.stops == [("a", "budget")]


def test_loads_of_unknown_size_wait_for_each_other_for_ten_seconds_at_most():
    world = budget(9, profile("a", None), profile("b", None), profile("c", None), profile("known", 1))
    for name in ("a", "b", "c", "known"):
        world.ask(name)
    assert world.loads == ["a", "known"]
    world.ready("a", 1)
    assert world.loads[2:] == ["b"]
    world.wait(10)
    assert world.loads[2:] == ["b", "c"]


def test_growth_past_the_budget_evicts_idle_workers_before_busy_ones():
    world = budget(6, *(profile(name, 2) for name in ("old", "idle", "grows")))
    on_old = world.run("old")
    world.use("idle")
    world.run("grows")
    world.sample(grows=3)
    assert world.stops == [("idle", "budget")]
    world.exit("idle")
    world.sample(grows=5)
    assert world.state("old") == "draining"
    world.leave(on_old)
    assert world.stops[1:] == [("old", "budget")]


@pytest.mark.parametrize(("limit", "size"), [(3, 4), (100, 9)])
def test_a_worker_past_its_limit_or_the_whole_budget_is_drained_and_replaced_with_backoff(limit, size):
    world = budget(8, profile("a", 2, limit_bytes=limit * GB))
    running = world.run("a")
    world.sample(a=size)
    waiter = world.ask("a")
    assert not world.stops
    world.leave(running)
    assert world.stops == [("a", "limit")]
    world.exit("a")
    assert world.loads == ["a"]
    world.wait(1)
    world.ready("a")
    assert world.granted(waiter)


@pytest.mark.parametrize("change", ["budget", "entry"])
def test_a_worker_that_is_over_at_readiness_gets_507_until_its_entry_or_the_budget_changes(change):
    world = budget(4, profile("a", 1))
    assert world.refusal(world.run("a", size=5)).status == 507
    world.exit("a")
    world.wait(1000)
    world.configure(profile("a", 1))
    assert world.refusal(world.ask("a")).status == 507
    assert world.loads == ["a"]
    world.configure(budget_bytes=6 * GB) if change == "budget" else world.configure(profile("a", 1, revision="new"))
    assert world.granted(world.run("a"))


def test_the_spare_becomes_the_worker_and_is_replaced_after_the_first_answer():
    world = budget(4, profile("a", 2, uses_spare=True), spares=1, max_resident=1)
    spare = world.process(None)
    world.send(events.Warmed(spare.id))
    ticket = world.run("a")
    assert world.process("a") is spare
    assert world.process(None) is None
    world.leave(ticket)
    assert world.process(None)


def test_a_spare_that_is_taken_before_it_is_warm_is_replaced_at_once():
    world = budget(4, profile("a", 2, uses_spare=True), spares=1)
    world.ask("a")
    assert world.process(None)


def test_when_swaps_follow_each_other_closely_the_spare_is_replaced_at_once():
    world = budget(9, profile("a", uses_spare=True), profile("b", uses_spare=True), spares=1)
    world.use("a")
    world.wait(4)
    world.send(events.Warmed(world.process(None).id))
    world.ask("b")
    assert world.process(None)


def test_the_spare_imports_for_the_next_model_while_the_victim_drains():
    world = budget(4, profile("a"), profile("b", uses_spare=True), spares=1, max_resident=1)
    world.use("a")
    world.ask("b")
    assert world.warmed == ["b"]


def test_the_spare_is_dropped_when_that_alone_makes_room_and_returns_when_it_fits():
    world = budget(4, profile("a", 2), profile("b", 2), spares=1)
    world.use("a", "b")
    assert world.stops == [(None, "budget")]
    assert world.process(None) is None
    world.unload("a")
    world.exit("a")
    assert world.process(None)


def test_a_spare_that_dies_is_replaced_with_backoff():
    world = budget(4, spares=1)
    world.die(world.process(None))
    world.exit(world.process(None))
    assert not world.processes
    world.wait(1)
    assert world.process(None)


def test_the_spares_backoff_starts_over_once_one_has_been_of_use():
    world = budget(4, profile("a", uses_spare=True), spares=1)
    for backoff in (1, 2, 4):
        world.die(world.process(None))
        world.exit(world.process(None))
        world.wait(backoff)
    world.send(events.Warmed(world.process(None).id))
    world.use("a")
    world.die(world.process(None))
    world.exit(world.process(None))
    world.wait(1)
    assert world.process(None)


def pressed(*names, **limits):
    world = budget(50, *(profile(name, 4) for name in names), pressure_threshold_bytes=95 * GB, **limits)
    world.use(*names)
    return world


def keep_sampling(world, seconds, others, **fields):
    for _ in range(seconds):
        world.sample(others, **fields)
        for process in [process for process in world.processes.values() if process.stop]:
            world.exit(process)
        world.wait(1)


def test_pressure_evicts_the_spare_and_then_idle_workers_one_at_a_time_down_to_a_lower_mark():
    world = pressed("a", "b", "c", "d", spares=1)
    world.sample(80)
    world.sample(80)
    assert world.stops == [(None, "pressure")]
    keep_sampling(world, 10, others=80)
    assert world.stops == [(None, "pressure"), ("a", "pressure"), ("b", "pressure")]
    assert world.process(None), "the spare returns once the pressure has cleared"


def test_pressure_spares_busy_and_pinned_workers():
    world = pressed("busy", "idle")
    world.configure(profile("pin", 4, pinned=True))
    world.ready("pin")
    world.run("busy")
    keep_sampling(world, 100, others=88)
    assert world.stops == [("idle", "pressure")]


def test_pressure_that_eviction_cannot_offset_is_reported_once_and_does_not_empty_the_table():
    world = pressed("a", "b", "c", "d")
    for _ in range(20):  # the other program takes whatever is freed
        keep_sampling(world, 1, others=99 - 4 * len(world.processes))
    assert world.stops == [("a", "pressure")]
    keep_sampling(world, 1000, others=99)
    assert len(world.notices) == 1


def test_use_that_hovers_at_the_threshold_does_not_flap():
    world = pressed(spares=1)
    for second in range(100):
        keep_sampling(world, 1, others=95.5 if second % 2 else 94)
    assert world.stops == [(None, "pressure")]


def test_a_warning_that_lasts_ten_seconds_costs_the_spare_and_the_caches_and_no_model():
    world = pressed("a", spares=1)
    world.rest("a", 7, cached=3)
    keep_sampling(world, 10, others=10, level=Level.WARNING)
    assert (world.stops, world.process("a").shed) == ([], 0)
    keep_sampling(world, 1, others=10, level=Level.WARNING)
    assert world.process("a").shed == 3 * GB
    world.rest("a", 4)
    keep_sampling(world, 1000, others=10, level=Level.WARNING, swap=2)
    assert (world.stops, world.notices) == ([(None, "pressure")], [])
    keep_sampling(world, 1, others=10)
    assert world.process(None)


def test_at_a_warning_a_model_goes_once_swap_keeps_growing_and_saves_its_prompts():
    world = pressed("a", "b")
    keep_sampling(world, 30, others=10, level=Level.WARNING)
    first = world.process("a")
    for second in range(1, 6):
        keep_sampling(world, 1, others=10, level=Level.WARNING, swap=0.1 * second)
    keep_sampling(world, 100, others=10, level=Level.WARNING, swap=0.5)
    assert (world.stops, first.saves) == ([("a", "pressure")], True)


def test_swap_that_grows_without_a_warning_evicts_nothing():
    world = pressed("a")
    for second in range(30):
        keep_sampling(world, 1, others=10, swap=second)
    assert not world.stops


def test_at_critical_a_model_goes_at_once_and_the_next_only_if_that_lasts():
    world = pressed("a", "b")
    world.rest("b", 7, cached=3)
    keep_sampling(world, 10, others=10, level=Level.CRITICAL)
    assert world.stops == [("a", "pressure")]
    keep_sampling(world, 2, others=10, level=Level.CRITICAL)
    assert world.stops[1:] == [("b", "pressure")]


def test_with_the_threshold_off_nothing_is_evicted_for_other_programs():
    world = budget(50, profile("a", 4), profile("b", 4))
    world.use("a")
    keep_sampling(world, 30, others=96, level=Level.WARNING)
    world.use("b")
    assert not world.stops


def test_before_a_load_idle_workers_go_if_the_system_lacks_the_room():
    world = pressed("a", "b")
    world.configure(profile("new", 6), profile("huge", 40))
    world.sample(84)
    world.use("new")
    assert world.stops == [("a", "pressure")]
    assert world.granted(world.run("huge")), "it fits the budget, so it loads once nothing more can go"


def test_no_spare_is_started_beside_a_load_that_had_none():
    world = budget(4, profile("large", 4), profile("small", 1, uses_spare=True), spares=1)
    world.use("large")
    world.ask("small")
    world.exit("large")
    assert world.process(None) is None
    world.ready("small")
    assert world.process(None)


def test_a_waiter_is_refused_when_the_cap_is_lowered_to_the_number_of_pins():
    world = World(profile("pin", pinned=True), profile("a"), profile("b"), max_resident=2)
    world.run("a")
    waiter = world.ask("b")
    world.configure(max_resident=1)
    assert world.refusal(waiter).status == 507
