"""Backlogs, keys and priorities."""

import pytest

from tests.bench.timeline import Timeline
from tests.support.world import World, profile


def served_order(world, model, running):
    """Ends one request after another on a model with one place, and returns the tickets as they got it."""
    order = []
    while world.waiting:
        world.leave(running)
        (running,) = world.process(model).leases
        order.append(running)
    return order


def one_place(**fields):
    world = World(profile("a", max_concurrency=1, **fields))
    return world, world.run("a")


@pytest.mark.parametrize("asks_at", [1, 30], ids=["during its load", "later"])
def test_a_backlog_holds_off_another_model_for_fair_wait_and_the_requests_then_running(asks_at):
    world = Timeline(*(profile(name, load_seconds=3, max_concurrency=2) for name in "ab"), max_resident=1)
    for _ in range(200):
        world.request("a", 1)
    tickets = world.follow([(asks_at, "b", 1)])
    world.play()
    rest_of_load, fair_wait, running, exit_and_load = max(0, 3 - asks_at), 6, 1, 3.1
    assert world.waits[tickets[0]] <= rest_of_load + fair_wait + running + exit_and_load
    assert world.loads == ["a", "b", "a"]


@pytest.mark.parametrize("fair_wait", [None, 0])
@pytest.mark.parametrize(("load_a", "load_b"), [(0.5, 0.5), (3, 3), (1, 10)])
def test_two_backlogs_on_one_slot_alternate_and_spend_at_most_a_fifth_of_the_time_loading(load_a, load_b, fair_wait):
    models = profile("a", load_seconds=load_a, max_concurrency=2), profile("b", load_seconds=load_b, max_concurrency=2)
    world = Timeline(*models, max_resident=1, fair_wait_seconds=fair_wait)
    for name in "ab" * 300:
        world.request(name, 1)
    world.play()
    assert world.loads[:4] == ["a", "b", "a", "b"]
    assert world.loading_seconds <= world.now / 5


def test_keys_share_a_queue_and_each_keeps_its_own_order():
    world, running = one_place()
    batch = [world.ask("a", key="batch") for _ in range(4)]
    person = [world.ask("a", key="person") for _ in range(2)]
    assert served_order(world, "a", running) == [batch[0], person[0], batch[1], person[1], *batch[2:]]


def test_higher_priorities_are_served_first_and_a_request_without_one_has_its_models():
    world, running = one_place(priority="low")
    low, normal, high = (world.ask("a", priority=priority) for priority in (None, "normal", "high"))
    assert served_order(world, "a", running) == [high, normal, low]


def test_a_request_that_is_queued_again_keeps_its_place():
    world, running = one_place()
    first = world.ask("a")
    world.wait(10)
    third, second = world.ask("a"), world.ask("a", waited_seconds=5)
    assert served_order(world, "a", running) == [first, second, third]


@pytest.mark.parametrize(("priority", "timeout", "bound"), [("normal", 600, 30), ("low", 600, 60), ("low", 20, 10)])
@pytest.mark.parametrize("model", ["busy", "other"], ids=["in a queue", "in the line"])
def test_endless_high_work_holds_off_lower_work_only_until_that_has_aged(model, priority, timeout, bound):
    models = (profile(name, max_concurrency=1, queue_timeout_seconds=timeout) for name in ("busy", "other"))
    world = Timeline(*models, max_resident=1)
    for _ in range(2):
        world.follow([(0, "busy", 1)] * 50, priority="high")
    tickets = world.follow([(2, model, 1)], priority=priority)
    world.play()
    assert bound <= world.waits[tickets[0]] <= bound + 2.1  # a running request, an exit and a load


def test_an_aged_backlog_does_not_go_ahead_of_new_high_work():
    world, running = one_place()
    for _ in range(50):
        world.ask("a", priority="low")
    world.wait(500)
    world.leave(running)
    (running,) = world.process("a").leases
    high = world.ask("a", priority="high")
    assert served_order(world, "a", running)[0] == high


def test_a_queue_full_of_lower_work_still_admits_higher_work():
    world, _ = one_place(max_queue=2)
    tickets = [world.ask("a", priority=priority) for priority in ("low", "low", "low", "high")]
    assert [ticket in world.waiting for ticket in tickets] == [True, True, False, True]


def test_low_work_leaves_a_place_free_however_long_it_has_waited():
    world = World(profile("a", max_concurrency=3))
    tickets = [world.ask("a", priority="low") for _ in range(9)]
    world.ready("a")
    world.wait(500)
    assert sum(map(world.granted, tickets)) == 2
    assert world.granted(world.ask("a"))


def test_low_work_takes_the_last_place_beside_higher_work_once_it_has_aged():
    world = World(profile("a", max_concurrency=2))
    world.run("a")
    low = world.ask("a", priority="low")
    world.wait(29)
    assert low in world.waiting
    world.wait(1)
    assert world.granted(low)


def test_the_line_for_room_is_in_order_of_priority_and_a_model_moves_up_with_its_highest_request():
    world = World(*map(profile, "abcd"), max_resident=1)
    running = world.run("a", priority="high")
    for name, priority in (("b", "low"), ("c", "normal"), ("d", "low"), ("d", "high")):
        world.ask(name, priority=priority)
    world.leave(running)
    for _ in range(3):
        world.wait(20)
        world.exit(world.loads[-1])
        world.ready(world.loads[-1])
        for ticket in sorted(world.process(world.loads[-1]).leases):
            world.leave(ticket)
    assert world.loads == ["a", "d", "c", "b"]


def test_a_higher_waiter_drains_lower_work_at_once_and_cuts_none_of_it():
    world = World(profile("equal"), profile("lower", max_concurrency=1), profile("new"), max_resident=2)
    world.run("equal", priority="high")
    world.wait(1)
    running, queued = world.run("lower"), world.ask("lower")
    world.ask("new", priority="high")
    assert (world.state("equal"), world.state("lower")) == ("ready", "draining")
    world.leave(running)
    assert world.stops == [("lower", "capacity")]
    assert queued in world.waiting
    assert not world.cuts


@pytest.mark.parametrize(("used_by", "stays_for"), [("high", 20), ("normal", 20), ("low", 0)])
def test_low_work_does_not_evict_a_model_that_higher_work_has_just_used(used_by, stays_for):
    world = World(*map(profile, "ab"), max_resident=1)
    world.use("a", priority=used_by)
    world.ask("b", priority="low")
    if stays_for:
        world.wait(stays_for - 1)
        assert not world.stops
        world.wait(1)
    assert world.stops == [("a", "capacity")]


def test_low_work_evicts_another_idle_model_rather_than_wait_for_one_just_used():
    world = World(*map(profile, "abc"), max_resident=2)
    world.use("a", priority="high")
    world.use("b", "c", priority="low")
    assert world.stops == [("b", "capacity")]


def test_a_high_conversation_beside_a_batch_waits_for_its_own_loads_and_one_running_request_at_most():
    def seconds_of_a_spoken_turn(batch):
        models = (profile(name, max_concurrency=4) for name in ("stt", "chat", "tts"))
        world = Timeline(*models, max_resident=2)
        for _ in range(batch):
            world.request("chat", 3)
        tickets = world.follow([(70, "stt", 1), (0, "chat", 1), (0, "tts", 1)], priority="high")
        world.play()
        return sum(1 + world.waits[ticket] for ticket in tickets)

    assert seconds_of_a_spoken_turn(200) <= seconds_of_a_spoken_turn(0) + 3
