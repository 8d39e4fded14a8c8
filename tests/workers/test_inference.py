import queue
import threading
from types import SimpleNamespace

import pytest

from workers.runtime.inference import InferenceThread


@pytest.fixture
def host():
    events = queue.Queue()
    memory = SimpleNamespace(rest=lambda: events.put("rest"))
    host = SimpleNamespace(events=events, memory=memory, stopping=threading.Event(), fail=events.put)
    host.on_stop, host.progress = lambda _: None, lambda: None
    yield host
    host.stopping.set()


def next_events(host, count):
    return [host.events.get(timeout=30) for _ in range(count)]


def test_the_thread_that_loads_runs_posted_actions_between_its_steps_and_then_rests(host):
    thread, work = InferenceThread(host), []
    loader = thread.load(threading.current_thread)

    def step():
        if not work:
            return False
        host.events.put((work.pop(), threading.current_thread() is loader))
        thread.post(lambda: host.events.put("posted"))
        return True

    thread.run(step)
    thread.post(lambda: work.extend("ba"))
    assert next_events(host, 5) == [("a", True), "posted", ("b", True), "posted", "rest"]


def test_a_load_that_fails_raises_in_its_caller(host):
    with pytest.raises(ZeroDivisionError):
        InferenceThread(host).load(lambda: 1 / 0)


def test_a_step_that_raises_fails_the_worker(host):
    thread = InferenceThread(host)
    thread.run(lambda: {}["x"])
    thread.post(lambda: None)
    assert next_events(host, 1) == ["the inference thread died: KeyError: 'x'"]
