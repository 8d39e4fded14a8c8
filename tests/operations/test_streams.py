"""/api/events and /api/logs."""

import contextlib
import json
import signal

import pytest

from tests.support.router import wait_for

pytestmark = pytest.mark.slow

UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
WATCHER = {"Authorization": "Bearer watcher"}


@pytest.fixture
def started(router):
    models = {name: router.standin(name, env=UNBUFFERED) for name in "ab"}
    router.registry = {"models": models, "max_resident_models": 1, "api_keys": ["watcher"], "admin_keys": ["admin"]}
    return router.start(**router.registry, key="admin")


@contextlib.contextmanager
def events(router, headers=None, **params):
    with router.client.stream("GET", "/api/events", params=params, headers=headers) as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        lines = filter(None, response.iter_lines())
        yield ((line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))) for line in lines)


def take(stream, wanted, count=1):
    found = (data for name, data in stream if name == wanted)
    return [next(found) for _ in range(count)]


def test_events_tell_the_past_and_then_each_happening_once(started):
    started.ask("a")
    with events(started) as stream:
        past = take(stream, "happening", 2)
        assert take(stream, "status")[0]["models"][0]["state"] == "ready"
        started.ask("b")
        told = [(each["type"], each["model"], each["reason"]) for each in past + take(stream, "happening", 3)]
    assert told == [
        ("loading", "a", None),
        ("loaded", "a", None),
        ("evicted", "a", "capacity"),
        ("loading", "b", None),
        ("loaded", "b", None),
    ]


def test_events_carry_the_output_of_the_chosen_model_only(started):
    with events(started, logs="a") as stream:
        started.ask("b", print_lines=1, print_text="from b")
        started.ask("a", print_lines=1, print_text="\x1b[31mfrom a")
        assert take(stream, "log") == [{"model": "a", "lines": ["line 0 from a"]}]


def test_events_go_on_through_a_shutdown_and_end_with_its_last_worker(started):
    with events(started) as stream:
        with started.stream("a", chunks=2, hang_after=1):
            started.process.send_signal(signal.SIGTERM)
            wait_for(lambda: take(stream, "status")[0]["shutting_down"])
            assert [status["models"][0]["in_flight"] for status in take(stream, "status", 2)] == [1, 1]
        assert [data["type"] for name, data in stream if name == "happening"] == ["stopped"]
    assert started.process.wait(60) == 0


def test_logs_outlive_the_worker_and_can_be_followed_across_its_removal(started):
    started.ask("a", print_lines=1, print_text="first")
    started.unload("a")
    assert started.client.get("/api/logs", params={"model": "a"}).text == "line 0 first\n"
    with started.client.stream("GET", "/api/logs", params={"model": "a", "follow": "true"}) as response:
        lines = response.iter_lines()
        assert next(lines) == "line 0 first"
        for models in ({}, started.registry["models"]):
            started.write(**started.registry | {"models": models})
            assert started.client.post("/api/reload").is_success
        started.ask("a", print_lines=1, print_text="second")
        assert next(lines) == "line 0 second"


def test_logs_need_an_admin_key_and_a_real_model(started):
    get = started.client.get
    assert get("/api/logs?model=a", headers=WATCHER).status_code == 403
    assert get("/api/events?logs=a", headers=WATCHER).status_code == 403
    assert get("/api/logs").status_code == 400
    assert get("/api/logs?model=c").status_code == get("/api/events?logs=c").status_code == 404
    assert [get("/api/status", headers=each).json()["admin"] for each in (WATCHER, None)] == [False, True]


def test_a_stream_ends_when_a_reload_withdraws_or_limits_its_key(started):
    with events(started, WATCHER) as watching, events(started, logs="a") as reading, events(started) as demoted:
        started.write(**started.registry | {"api_keys": ["admin"], "admin_keys": ["new"]})
        started.process.send_signal(signal.SIGHUP)
        for stream in (watching, reading, demoted):
            assert {name for name, _ in stream} <= {"status"}
    with events(started) as demoted:
        assert not take(demoted, "status")[0]["admin"]
