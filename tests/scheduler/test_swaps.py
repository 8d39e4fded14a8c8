import math

import pytest

from router.scheduler import events
from router.scheduler.states import TRANSITIONS, IllegalTransition, State
from tests.bench.timeline import Timeline
from tests.support.world import GB, World, profile


def one_slot(*names, **fields):
    return World(*(profile(name, **fields) for name in names), max_resident=1)


def test_many_first_requests_cause_one_start():
    world = one_slot("a")
    tickets = [world.ask("a") for _ in range(20)]
    world.ready("a")
    assert world.loads == ["a"]
    assert all(map(world.granted, tickets))


def test_the_least_recently_used_model_makes_way():
    world = World(*map(profile, "abc"), max_resident=2)
    world.use("a", "b", "a", "c")
    assert world.stops == [("b", "capacity")]


def test_the_next_model_starts_only_after_the_old_one_has_exited():
    world = one_slot("a", "b")
    world.use("a")
    world.ask("b")
    world.wait(100)
    assert world.loads == ["a"]
    world.exit("a")
    assert world.loads == ["a", "b"]


def test_a_model_that_has_just_loaded_serves_its_waiters_before_it_makes_way():
    world = one_slot("a", "b", max_concurrency=1)
    first, second = world.ask("a"), world.ask("a")
    world.ask("b")
    world.wait(60)
    world.ready("a")
    world.leave(first)
    assert world.granted(second)
    late = world.ask("a")
    world.leave(second)
    assert world.stops == [("a", "capacity")]
    assert late in world.waiting


def test_two_models_that_want_one_place_are_served_in_the_order_they_asked():
    world = one_slot("a", "b", "c")
    running = world.run("a")
    for_b, for_c = world.ask("b"), world.ask("c")
    world.leave(running)
    for ticket, leaving, coming in ((for_b, "a", "b"), (for_c, "b", "c")):
        world.exit(leaving)
        world.ready(coming)
        assert world.granted(ticket)
        world.leave(ticket)


def test_a_busy_model_takes_new_work_until_a_waiter_has_waited_fair_wait():
    world = World(profile("a", load_seconds=2), profile("b", load_seconds=3), max_resident=1)
    running = world.run("a")
    world.ask("b")
    world.wait(4.9)
    early = world.ask("a")
    world.wait(0.2)
    late = world.ask("a")
    assert world.granted(early)
    assert late in world.waiting
    world.leave(running)
    assert not world.stops
    world.leave(early)
    assert world.stops == [("a", "capacity")]


def test_the_drain_is_called_off_when_the_waiter_leaves():
    world = one_slot("a", "b")
    world.run("a")
    waiter = world.ask("b")
    world.wait(3)
    held = world.ask("a")
    assert world.state("a") == "draining"
    world.leave(waiter)
    assert world.granted(held)
    assert world.loads == ["a"]


def test_a_worker_that_goes_idle_is_taken_instead_of_the_one_draining():
    world = World(*map(profile, "abc"), max_resident=2)
    world.run("a")
    world.wait(1)
    on_b = world.run("b")
    world.ask("c")
    world.wait(3)
    assert world.state("a") == "draining"
    world.leave(on_b)
    assert world.stops == [("b", "capacity")]
    assert world.state("a") == "ready"


def test_a_request_for_a_stopping_worker_waits_for_its_exit_and_starts_another():
    world = one_slot("a", idle_ttl_seconds=5)
    world.use("a")
    world.wait(5)
    ticket = world.ask("a")
    assert world.loads == ["a"]
    world.exit("a")
    world.ready("a")
    assert world.granted(ticket)


def test_ninety_interleaved_requests_for_three_models_cause_three_loads():
    world = one_slot("a", "b", "c", max_concurrency=2)
    tickets = [world.ask(name) for name in "abc" * 30]
    for name in "abc":
        world.wait(30)
        world.ready(name)
        while leases := world.process(name).leases:
            world.leave(min(leases))
        if name != "c":
            world.exit(name)
    assert world.loads == ["a", "b", "c"]
    assert all(map(world.granted, tickets))


def test_a_large_model_is_not_starved_by_a_stream_of_small_ones():
    small = [f"small{index}" for index in range(6)]
    world = World(profile("large", 4), *map(profile, small), budget_bytes=4 * GB)
    running = [world.run(name) for name in small[:3]]
    large = world.ask("large")
    for step in range(20):
        running.append(world.ask(small[step % 6]))
        world.wait(0.5)
        for process in list(world.processes.values()):
            if process.stop:
                world.exit(process)
            elif not process.ready:
                world.ready(process.model)
        if leased := [ticket for ticket in running if world.granted(ticket)]:
            running.remove(leased[0])
            world.leave(leased[0])
    assert world.granted(large)


def test_an_endless_request_delays_no_model_that_can_take_another_place():
    world = World(*map(profile, "abc"), max_resident=2)
    world.run("a")
    world.use("b")
    world.unload("a")
    assert world.granted(world.run("c"))
    assert world.stops == [("b", "capacity")]


def test_an_endless_request_does_not_keep_a_waiter_from_another_busy_workers_place():
    world = World(*map(profile, "abc"), max_resident=2)
    world.run("a")
    world.wait(1)
    on_b = world.run("b")
    waiter = world.ask("c")
    for _ in range(10):  # b's requests overlap, so it is never idle by itself
        world.wait(1)
        previous, on_b = on_b, world.ask("b")
        world.leave(previous)
    assert world.stops == [("b", "capacity")]
    world.exit("b")
    world.ready("c")
    assert world.granted(waiter)


def large_model_behind(begin):
    """`large` needs the room of `slow` and of `quick`, and the rest of the budget too."""
    world = World(profile("large", 3), *map(profile, ("slow", "quick", "other")), budget_bytes=3 * GB)
    world.use("quick")
    tickets = begin(world, "slow"), world.ask("large")
    world.wait(3)
    return world, *tickets


@pytest.mark.parametrize("begin", [World.run, World.ask], ids=["a long request", "a slow load"])
def test_a_slow_victim_holds_up_only_the_model_that_needs_its_memory(begin):
    world, _, waiter = large_model_behind(begin)
    held = [world.ask("quick"), world.ask("other")]
    assert held == [ticket for ticket in world.waiting if ticket != waiter][-2:]
    world.wait(5)
    world.ready("other")
    assert all(map(world.granted, held))
    assert world.ask("slow") in world.waiting
    assert not world.stops


def test_victims_that_served_on_beside_a_slow_one_get_no_second_reprieve():
    world, slow, waiter = large_model_behind(World.run)
    world.wait(5)
    late = world.ask("quick")
    assert world.granted(late)
    world.leave(slow)
    world.wait(100)
    assert {world.ask(name) for name in ("slow", "quick", "other")} <= world.waiting.keys()
    world.leave(late)
    world.exit("slow")
    world.exit("quick")
    world.ready("large")
    assert world.granted(waiter)


def test_queue_timeout_names_the_request_in_the_way_and_calls_off_the_drain():
    world = World(profile("a"), profile("b", queue_timeout_seconds=60), max_resident=1)
    world.ask("a", label="POST /v1/long")
    world.ready("a")
    first = world.ask("b")
    world.wait(30)
    second, held = world.ask("b"), world.ask("a")
    world.wait(30)
    refusal = world.refusal(first)
    assert (refusal.status, refusal.code) == (503, "queue_timeout")
    assert "'a' has been running POST /v1/long for 1m" in refusal.message
    assert world.granted(held)
    world.wait(3)
    assert second in world.waiting
    assert world.state("a") == "draining"


def test_a_download_or_a_load_does_not_count_toward_queue_timeout():
    world = one_slot("a", fetched=False, queue_timeout_seconds=10)
    ticket = world.ask("a")
    world.wait(1000)
    world.fetched("a")
    world.wait(100)
    world.ready("a")
    assert world.granted(ticket)


def test_a_failed_download_evicts_nothing():
    world = World(profile("a"), profile("b", fetched=False), max_resident=1)
    world.use("a")
    ticket = world.ask("b")
    world.fetched("b", "the hub is down")
    assert world.refusal(ticket).message == "the hub is down"
    assert not world.stops


@pytest.mark.parametrize(("max_queue", "let_in"), [(0, 1), (2, 3)])
def test_requests_over_max_queue_get_429(max_queue, let_in):
    world = one_slot("a", max_concurrency=1, max_queue=max_queue)
    world.use("a")
    tickets = [world.ask("a") for _ in range(let_in + 1)]
    assert [ticket in world.waiting or world.granted(ticket) for ticket in tickets] == [True] * let_in + [False]
    assert world.refusal(tickets[-1]).status == 429


def test_idle_time_counts_from_the_end_of_the_last_answer():
    world = one_slot("a", idle_ttl_seconds=5)
    ticket = world.run("a")
    world.wait(100)
    world.leave(ticket)
    world.wait(4.9)
    assert not world.stops
    world.wait(0.2)
    assert world.stops == [("a", "idle")]


@pytest.mark.parametrize(("keep_alive", "stays_for"), [(0, 0), (2, 2), (50, 50), (None, 5)])
def test_keep_alive_replaces_the_ttl(keep_alive, stays_for):
    world = one_slot("a", idle_ttl_seconds=5)
    world.use("a")
    world.leave(world.ask("a", keep_alive_seconds=keep_alive))
    if stays_for:
        world.wait(stays_for - 0.1)
        assert not world.stops
        world.wait(0.2)
    assert world.stops == [("a", "idle")]


def test_an_endless_keep_alive_never_blocks_eviction_for_room():
    world = one_slot("a", "b", idle_ttl_seconds=5)
    world.use("a")
    world.leave(world.ask("a", keep_alive_seconds=math.inf))
    world.wait(1000)
    assert not world.stops
    assert world.granted(world.run("b"))


def test_a_pinned_model_loads_at_once_ignores_ttl_and_keep_alive_and_is_restarted():
    world = one_slot("a", pinned=True, idle_ttl_seconds=5)
    world.ready("a")
    world.leave(world.ask("a", keep_alive_seconds=0))
    world.wait(1000)
    assert not world.stops
    world.die(world.process("a"))
    world.exit("a")
    world.wait(1)
    assert world.loads == ["a", "a"]


def test_an_unloaded_pin_frees_its_place_until_it_is_asked_for():
    world = World(profile("pin", pinned=True), profile("b"), max_resident=1)
    world.ready("pin")
    assert world.refusal(world.ask("b")).status == 507
    world.unload("pin")
    world.use("b", "pin")
    assert world.refusal(world.ask("b")).status == 507


def test_a_preload_takes_free_room_but_evicts_nothing():
    world = one_slot("a", "b", preload=True)
    world.ready("a")
    world.wait(100)
    assert (world.loads, world.stops) == (["a"], [])


def test_a_load_goes_on_after_its_client_left_but_one_not_begun_is_dropped():
    world = one_slot("a", "b")
    tickets = [world.ask("a"), world.ask("b")]
    for ticket in tickets:
        world.leave(ticket)
    world.ready("a")
    world.wait(100)
    assert (world.loads, world.stops) == (["a"], [])


def test_failed_starts_answer_at_once_and_back_off_from_one_second_to_sixty():
    world = one_slot("a")
    for backoff in (1, 2, 4, 8, 16, 32, 60, 60):
        ticket = world.ask("a")
        world.die(world.process("a"), "it exited with status 3.")
        assert world.refusal(ticket).status == 502
        world.exit("a")
        refusal = world.refusal(world.ask("a"))
        assert (refusal.status, refusal.retry_after_seconds) == (503, backoff)
        assert "status 3" in refusal.message
        world.wait(backoff)
    assert world.granted(world.run("a"))


def test_waiters_of_a_crashed_worker_are_served_by_its_replacement():
    world = one_slot("a", max_concurrency=1)
    world.run("a")
    waiter = world.ask("a")
    world.die(world.process("a"))
    world.exit("a")
    assert world.loads == ["a"]
    world.wait(1)
    world.ready("a")
    assert world.granted(waiter)


def test_a_wedged_worker_finishes_its_other_requests_first():
    world = one_slot("a")
    running = world.run("a")
    world.send(events.Hung(world.process("a").id, "it hung"))
    assert world.ask("a") in world.waiting
    world.leave(running)
    assert world.stops == [("a", "failure")]


def test_drain_timeout_cuts_what_still_runs():
    world = one_slot("a", "b", drain_timeout_seconds=10)
    running = world.run("a")
    world.ask("b")
    world.wait(11.9)
    assert not world.cuts
    world.wait(0.2)
    assert world.cuts[running].code == "drain_timeout"


def test_a_shutdown_serves_every_queue_and_admits_only_requests_that_were_handed_back():
    world = Timeline(*(profile(name, max_concurrency=1) for name in "ab"), max_resident=1, spares=1)
    tickets = [world.request(name, 1) for name in "ab" * 5]
    world.shut_down(30)
    assert world.refusal(world.ask("a")).code == "shutting_down"
    tickets.append(world.request("a", 1, waited_seconds=1))
    world.play()
    assert all(map(world.granted, tickets))
    assert (world.cuts, world.processes) == ({}, {})
    assert world.now < 20


def test_a_shutdown_turns_waiters_away_and_cuts_running_requests_only_at_its_deadline():
    world = one_slot("a", "b")
    running, waiter = world.run("a"), world.ask("b")
    world.shut_down(30)
    world.wait(29)
    assert (world.cuts, waiter in world.waiting) == ({}, True)
    world.wait(1)
    assert world.cuts[running].code == world.refusal(waiter).code == "shutting_down"


def test_a_shutdown_waits_for_no_download_and_for_no_load_that_nobody_asked_for():
    world = World(profile("absent", fetched=False), profile("pin", pinned=True))
    waiter = world.ask("absent")
    world.shut_down(30)
    assert (world.refusal(waiter).code, world.stops) == ("shutting_down", [("pin", "shutdown")])


@pytest.mark.parametrize("models", ["a" * 20, "abcdefghijklmnopqrst"], ids=["in a queue", "in the line"])
def test_a_backlog_that_moves_outlasts_queue_timeout(models):
    fields = {"max_concurrency": 1, "queue_timeout_seconds": 4}
    world = Timeline(*(profile(name, **fields) for name in sorted(set(models))), max_resident=1)
    tickets = [world.request(name, 0.5) for name in models]
    world.play()
    assert all(map(world.granted, tickets))
    assert max(world.waits.values()) > 8


def test_queue_timeout_counts_from_the_last_headway_and_requests_that_pass_the_queue_are_none():
    world = one_slot("a", max_concurrency=1, queue_timeout_seconds=4)
    first, _, last = world.run("a"), world.ask("a"), world.ask("a")
    world.wait(3)
    world.leave(first)
    world.wait(3)
    world.leave(world.ask("a", uncapped=True))
    assert last in world.waiting
    world.wait(1)
    assert world.refusal(last).code == "queue_timeout"


def test_a_changed_entry_drains_its_worker_and_a_changed_ttl_does_not():
    world = one_slot("a")
    running = world.run("a")
    world.configure(profile("a", idle_ttl_seconds=99))
    assert world.state("a") == "ready"
    world.configure(profile("a", revision="new"))
    waiter = world.ask("a")
    world.leave(running)
    assert waiter in world.waiting
    assert world.stops == [("a", "reload")]


def test_an_illegal_transition_raises(monkeypatch):
    monkeypatch.setitem(TRANSITIONS, State.UNLOADED, set())
    with pytest.raises(IllegalTransition):
        one_slot("a").ask("a")
