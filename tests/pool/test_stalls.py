"""The stall clock, with the time passed in."""

from types import SimpleNamespace

import pytest

from router.pool.stalls import Stalls

TIMEOUT_SECONDS = 10


class Scene:
    def __init__(self):
        self.wedged, self.cut = [], []
        self.stalls = Stalls(self.wedged.append)
        self.worker = type("AnyWorker", (), {"id": 1, "progress_at": 0.0})()

    def request(self, at, **state):
        model = SimpleNamespace(name="a", entry=SimpleNamespace(stall_timeout=TIMEOUT_SECONDS))
        fields = {"granted_at": at, "progress_at": at, "watched": True, "writing": False, **state}
        return SimpleNamespace(model=model, worker=self.worker, label="a request", end=self.cut.append, **fields)

    def give_up(self, began, ended, others=(), **state):
        self.stalls.leaving(self.request(began, **state), lambda: others, ended)


@pytest.fixture
def scene():
    return Scene()


def test_the_waits_of_clients_that_give_up_add_up_and_the_time_between_them_does_not_count(scene):
    for began in (0, 1000, 2000):
        scene.give_up(began, began + 3)
    assert not scene.wedged
    scene.give_up(3000, 3001)
    assert [event.worker for event in scene.wedged] == [1]


def test_clients_that_wait_at_the_same_time_count_once(scene):
    for _ in range(20):
        scene.give_up(0, 9)
    assert not scene.wedged


@pytest.mark.parametrize("sign", ["an answer", "the worker's report", "another stream"])
def test_any_progress_starts_the_clock_again(scene, sign):
    scene.give_up(0, 9)
    others = [scene.request(5, progress_at=25)] if sign == "another stream" else []
    if sign == "an answer":
        scene.give_up(10, 11, progress_at=11)
    elif sign == "the worker's report":
        scene.worker.progress_at = 11
    scene.give_up(20, 29, others)
    assert not scene.wedged


@pytest.mark.parametrize("state", [{"watched": False}, {"writing": True}], ids=["silent socket", "slow reader"])
def test_a_wait_that_is_not_the_workers_doing_does_not_count(scene, state):
    scene.give_up(0, 100, **state)
    assert not scene.wedged


def test_a_request_that_finds_the_clock_nearly_run_out_still_gets_its_whole_timeout(scene):
    scene.give_up(0, 9)
    request = scene.request(20)
    scene.stalls.check_all([request], 22)
    assert (len(scene.wedged), scene.cut) == (1, [])
    scene.stalls.check_all([request], 30)
    assert [error.code for error in scene.cut] == ["stalled"]
