"""Checks before an eviction, wishes, preloads, and when prompts are saved."""

import dataclasses

import pytest

from router.memory import Level
from router.scheduler import events
from tests.support.world import GB, World, profile


def one_slot(**fields):
    return World(*(profile(name, **fields) for name in "ab"), max_resident=1)


@pytest.mark.parametrize("begin", [World.use, World.run], ids=["idle", "busy"])
def test_a_model_that_can_no_longer_load_evicts_and_drains_nothing(begin):
    world = one_slot()
    begin(world, "a")
    world.broken["b"] = "its weights have gone"
    refusal = world.refusal(world.ask("b"))
    world.wait(100)
    assert (refusal.status, refusal.message) == (502, "its weights have gone")
    assert (world.state("a"), world.state("b")) == ("ready", "failed")


def test_files_that_go_during_a_long_drain_are_noticed_before_the_stop():
    world = one_slot()
    running, waiter = world.run("a"), world.ask("b")
    world.wait(60)
    world.broken["b"] = "its weights have gone"
    world.leave(running)
    assert (world.refusal(waiter).status, world.state("a")) == (502, "ready")


def test_a_check_that_finds_files_to_download_evicts_nothing_meanwhile():
    world = one_slot()
    world.use("a")
    world.holds_checks = True
    world.ask("b")
    world.configure(dataclasses.replace(world.profiles["b"], fetched=False))
    world.checked("b")
    assert (world.fetching, world.stops) == ({"b"}, [])


def test_a_check_that_hangs_holds_up_another_model_for_two_seconds_at_most():
    world = World(*map(profile, "abc"), max_resident=1)
    world.use("a")
    world.holds_checks = True
    world.ask("b")
    world.ask("c")
    assert world.checking == {"b"}
    world.wait(2)
    world.checked("c")
    world.exit("a")
    assert world.loads == ["a", "c"]


def test_a_wish_evicts_like_a_request_and_outlasts_queue_timeout():
    world = one_slot(queue_timeout_seconds=10)
    running = world.run("a")
    world.wish("b")
    world.wait(1000)
    world.leave(running)
    world.exit("a")
    world.ready("b")
    world.use("a")
    world.wait(1000)
    assert world.loads == ["a", "b", "a"], "a wish that was met is over"


def test_an_unload_cancels_a_wish_that_waits_and_calls_off_its_drain():
    world = one_slot()
    running = world.run("a")
    world.wish("b")
    world.wait(3)
    world.unload("b")
    world.leave(running)
    assert (world.state("a"), world.loads) == ("ready", ["a"])


def test_an_unload_stops_a_wished_model_whose_start_hangs():
    world = one_slot()
    world.wish("a")
    world.unload("a")
    world.exit("a")
    assert (world.stops, world.loads) == ([("a", "manual")], ["a"])


def test_an_unload_lets_those_who_wait_for_the_load_be_served_first():
    world = one_slot()
    ticket = world.ask("a")
    world.unload("a")
    world.ready("a")
    world.leave(ticket)
    assert world.granted(ticket)
    assert world.stops == [("a", "manual")]


def test_a_wish_whose_load_fails_is_not_tried_again():
    world = one_slot()
    world.wish("a")
    world.die(world.process("a"))
    world.exit("a")
    world.wait(1000)
    assert (world.loads, world.state("a")) == (["a"], "failed")


def test_a_preload_evicts_nothing_when_the_system_is_near_its_threshold():
    world = World(profile("a", 4), spares=1, pressure_threshold_bytes=95 * GB)
    world.use("a")
    world.sample(88)
    world.configure(profile("early", 4, preload=True))
    assert (world.loads, world.stops) == (["a"], [])


ENDINGS = {
    "evicted": (lambda world: world.ask("b"), True),
    "expired": (lambda world: world.wait(100), True),
    "unloaded": (lambda world: world.unload("a"), True),
    "shut down": (lambda world: world.shut_down(30), True),
    "unloaded by force": (lambda world: world.unload("a", force=True), False),
    "crashed": (lambda world: world.die(world.process("a")), False),
    "hung": (lambda world: world.send(events.Hung(world.process("a").id, "it hung")), False),
    "pressed by other programs": (lambda world: world.sample(95), True),
    "at critical pressure": (lambda world: world.sample(10, level=Level.CRITICAL), False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_prompts_are_saved_unless_the_worker_is_broken_or_has_to_go_at_once(ending):
    world = one_slot(idle_ttl_seconds=100)
    world.configure(pressure_threshold_bytes=95 * GB)
    world.use("a")
    end, saves = ENDINGS[ending]
    end(world)
    assert world.process("a").stop
    assert world.process("a").saves == saves
