"""A worker's side of the budget, with the test in the router's place."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from workers.runtime.allowance import Abandoned, Allowance, HandedBack, NeverFits, Verdict

MB = 10**6


class Link:
    """An allowance for a worker of 100 MB, and the messages that it sends."""

    def __init__(self, charge_bytes=100 * MB):
        self.sent = queue.Queue()
        self.memory = Allowance(lambda op, **fields: self.sent.put({"op": op, **fields}), lambda: None)
        self.memory.held_bytes = lambda: 100 * MB
        self.memory.loaded()
        self.memory.begin(charge_bytes)

    def next(self):
        return self.sent.get(timeout=30)

    def answer(self, message, size_bytes, most_bytes=None, coming=False, make_way=False):
        self.memory.allow(message["serial"], size_bytes, most_bytes, coming, make_way)

    def work(self, extra_bytes, cancelled=lambda: False):
        with self.memory.hold(extra_bytes, cancelled):
            return self.memory.charge_bytes


def test_a_question_is_sent_once_and_stands_until_it_is_granted():
    link = Link()
    assert link.memory.ask(300 * MB, waiting=2) is Verdict.COMING
    want = link.next()
    assert (want["op"], want["bytes"], want["waiting"]) == ("want", 300 * MB, 2)
    link.answer(want, 150 * MB)
    assert link.memory.ask(300 * MB, waiting=2) is Verdict.REFUSED
    link.answer(want, 150 * MB, coming=True)
    assert link.memory.ask(300 * MB, waiting=2) is Verdict.COMING
    link.answer(want, 300 * MB)
    assert link.memory.ask(300 * MB, waiting=2) is Verdict.GRANTED
    assert link.sent.empty()


def test_a_worker_gives_up_the_estimate_for_its_load_once_it_has_loaded():
    link = Link(800 * MB)
    link.memory.loaded()
    assert (link.next(), link.memory.charge_bytes) == (
        {"op": "rest", "serial": 1, "bytes": 100 * MB, "cached_bytes": 0},
        100 * MB,
    )


def test_a_grant_that_crossed_a_rest_is_not_used():
    link = Link()
    link.memory.ask(300 * MB)
    want = link.next()
    link.memory.rest()
    link.answer(want, 300 * MB)
    assert (link.next()["op"], link.memory.charge_bytes) == ("rest", 100 * MB)


def test_giving_back_lowers_the_charge_at_once():
    link = Link(500 * MB)
    link.memory.give_back(200 * MB)
    assert link.memory.charge_bytes == link.next()["bytes"] == 200 * MB


def test_work_starts_only_once_the_charge_covers_it():
    link = Link()
    with ThreadPoolExecutor() as threads:
        working = threads.submit(link.work, 50 * MB)
        want = link.next()
        assert (want["bytes"], want["waiting"], working.done()) == (150 * MB, 1, False)
        link.answer(want, 150 * MB)
        assert working.result() == 100 * MB  # what is held isn't offered twice
    assert link.next()["waiting"] == 0


@pytest.mark.parametrize(
    ("answer", "failure"), [({"most_bytes": 120 * MB}, NeverFits), ({"make_way": True}, HandedBack), ({}, Abandoned)]
)
def test_work_that_gives_up_withdraws_its_question(answer, failure):
    link, gone = Link(), []
    with ThreadPoolExecutor() as threads:
        working = threads.submit(link.work, 50 * MB, lambda: bool(gone))
        link.answer(link.next(), 100 * MB, **answer)
        gone += [] if answer else [True]
        assert isinstance(working.exception(), failure)
    withdrawn = link.next()
    assert (withdrawn["bytes"], withdrawn["waiting"]) == (100 * MB, 0)


def test_with_no_scheduler_everything_is_granted_and_nothing_is_sent():
    link = Link(None)
    link.memory.rest()
    assert link.memory.ask(10**15) is Verdict.GRANTED
    assert link.work(10**15) > 0
    assert link.sent.empty()
