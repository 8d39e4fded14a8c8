"""Who is served when, on real processes."""

import json
import time

import httpx
import pytest

from tests.support.router import CHAT, is_running, wait_for

pytestmark = pytest.mark.slow


def one_slot(router, *names, **registry):
    return router.start(max_resident_models=1, models={name: router.standin(name) for name in names}, **registry)


def timing(response):
    parts = (part.strip().split(";dur=") for part in response.headers["Server-Timing"].split(","))
    return {name: float(milliseconds) / 1000 for name, milliseconds in parts}


def test_twenty_first_requests_by_name_and_alias_share_one_process(router, threads):
    router.start(models={"a": router.standin("a", "--start-seconds", 1, aliases=["other"])})
    answers = list(threads.map(router.ask, ["a", "other"] * 10))
    assert [answer.status_code for answer in answers] == [200] * 20
    assert {answer.json()["pid"] for answer in answers} == {each["pid"] for each in router.events("started")}
    assert len(router.events("started")) == 1


def test_with_no_cap_and_no_ttl_nothing_is_evicted(router):
    router.start(models={name: router.standin(name) for name in "abc"})
    pids = [router.ask(name).json()["pid"] for name in "abc"]
    assert all(map(is_running, pids))
    assert router.model("a")["expires_in_seconds"] is None


def test_the_flag_beats_the_variable_and_the_least_recently_used_worker_goes(router):
    models = {name: router.standin(name) for name in "abc"}
    router.start("--max-resident-models", 2, env={"MLX_AUDIO_MAX_RESIDENT_MODELS": "1"}, models=models)
    pids = {name: router.ask(name).json()["pid"] for name in "abac"}
    assert [name for name, pid in pids.items() if is_running(pid)] == ["a", "c"]
    assert router.metric("evictions_total", model="b", reason="capacity") == 1


def test_a_stream_ends_whole_before_its_worker_stops_and_the_next_starts_after_that_exit(router, threads):
    models = {"a": router.standin("a", "--exit-seconds", 1), "b": router.standin("b")}
    router.start(max_resident_models=1, fair_wait=0, models=models)
    with router.stream("a", chunks=20, interval=0.1) as stream:
        other = threads.submit(router.ask, "b")
        lines = [line for line in stream.iter_lines() if line]
    assert [json.loads(line[6:])["index"] for line in lines[:-1]] == list(range(20))
    assert lines[-1] == "data: [DONE]"
    answer = other.result()
    order = [f"{each['name']} {each['event']}" for each in router.events()]
    assert order[2:6] == ["a answered", "a sigterm", "a exited", "b started"]
    assert timing(answer)["queue"] > 1
    assert timing(answer)["load"] > 0
    assert timing(router.ask("b"))["load"] == 0


def test_a_request_that_arrives_while_its_worker_stops_is_served_by_the_next(router, threads):
    router.start(models={"a": router.standin("a", "--exit-seconds", 1.5)})
    old = router.ask("a").json()["pid"]
    unloading = threads.submit(router.unload, "a")
    router.wait_until("a", state="stopping")
    assert router.ask("a").json()["pid"] != old
    assert unloading.result().status_code == 204
    assert not is_running(old)


def test_overlapping_requests_for_one_model_do_not_hold_off_another(router, threads):
    one_slot(router, "a", "b", fair_wait=1)
    served = []

    def keep_a_busy(offset):
        time.sleep(offset)
        statuses = []
        while not served and len(statuses) < 200:
            statuses.append(router.ask("a", sleep=0.4).status_code)
        return statuses

    clients = [threads.submit(keep_a_busy, index / 10) for index in range(4)]
    router.wait_until("a", in_flight=4)
    asked_at = time.time()
    served.append(router.ask("b"))
    assert served[0].status_code == 200
    assert {status for client in clients for status in client.result()} == {200}
    # In one fair_wait, each client can begin three requests. The rest of the bound is slack for a slow machine.
    b_started_at = router.events("started", "b")[0]["time"]
    assert len([each for each in router.events("request", "a") if asked_at < each["time"] < b_started_at]) <= 24


def test_ninety_interleaved_requests_for_three_models_cause_three_loads(router, threads):
    models = {name: router.standin(name) for name in ("a", "b", "c", "gate")}
    router.start(max_resident_models=1, models=models)
    with router.stream("gate", chunks=2, hang_after=1):  # holds the slot until all ninety have arrived
        answers = [threads.submit(router.ask, name) for name in "abc" * 30]
        wait_for(lambda: router.metric("queued_requests") == 90)
    assert [answer.result().json()["name"] for answer in answers] == list("abc" * 30)
    assert router.metric("loads_total") - router.metric("loads_total", model="gate") == 3


def test_the_ttl_counts_from_an_answers_end_and_watching_is_not_use(router):
    models = {"a": router.standin("a"), "kept": router.standin("kept", idle_ttl=0), "unused": router.standin("unused")}
    router.start(env={"MLX_AUDIO_MODEL_IDLE_TTL_SECONDS": "1"}, models=models)
    kept = router.ask("kept").json()["pid"]
    pid = router.ask("a", sleep=2).json()["pid"]

    def watched_until_gone():
        for path in ("/metrics", "/health", "/v1/models", "/v1/models/a", "/api/status"):
            router.client.get(path).raise_for_status()
        return not is_running(pid)

    wait_for(watched_until_gone)
    assert router.events("sigterm", "a")[0]["time"] - router.events("answered", "a")[0]["time"] >= 1
    wait_for(lambda: router.metric("evictions_total", model="a", reason="idle") == 1)
    assert is_running(kept)
    assert not router.events(name="unused")


def test_pinned_and_preloaded_models_start_unasked_and_only_the_pin_is_kept(router):
    models = {"pin": router.standin("pin", pinned=True), "early": router.standin("early", preload=True)}
    router.start(max_resident_models=2, models={**models, "late": router.standin("late")})
    pin, early = (router.wait_until(name, state="ready")["pid"] for name in models)
    router.ask("pin", keep_alive=0)
    router.ask("late")
    assert is_running(pin)
    assert not is_running(early)


def test_keep_alive_unloads_after_the_answer_or_lifts_the_ttl(router):
    router.start(idle_ttl=60, models={"a": router.standin("a")})
    router.ask("a", keep_alive="10m")
    assert 500 < router.model("a")["expires_in_seconds"] <= 600
    router.ask("a", keep_alive=-1)
    assert router.model("a")["expires_in_seconds"] is None
    assert router.ask("a", keep_alive="soon").status_code == 400
    pid = router.ask("a", keep_alive=0).json()["pid"]
    router.wait_until("a", state="unloaded")
    assert not is_running(pid)


def test_requests_over_max_concurrency_wait_and_those_over_max_queue_get_429(router, threads):
    router.start(models={"a": router.standin("a", max_concurrency=1, max_queue=1)})
    with router.stream("a", chunks=2, hang_after=1):
        waiter = threads.submit(router.ask, "a")
        assert "max_concurrency" in router.wait_until("a", queued=1)["waiting_for"]
        refused = router.ask("a")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert int(refused.headers["Retry-After"]) >= 1
    assert waiter.result().status_code == 200


def test_at_queue_timeout_the_503_names_the_request_in_the_way_and_the_drain_is_called_off(router):
    one_slot(router, "a", "b", queue_timeout=1)
    with router.stream("a", chunks=2, hang_after=1):
        refused = router.ask("b")
        assert router.ask("a").status_code == 200
    assert refused.status_code == 503
    assert "Retry-After" in refused.headers
    assert f"'a' has been running POST {CHAT}" in refused.json()["error"]["message"]
    assert not router.events("sigterm")


def test_a_load_goes_on_when_its_client_times_out_but_one_not_begun_is_dropped(router):
    router.start(
        max_resident_models=1, models={"a": router.standin("a", "--start-seconds", 3), "b": router.standin("b")}
    )
    for name in "ab":
        with pytest.raises(httpx.TimeoutException):
            router.client.post(CHAT, json={"model": name}, timeout=0.5)
    assert router.ask("a").status_code == 200
    assert [each["name"] for each in router.events("started")] == ["a"]
    assert router.metric("queued_requests") == 0


def test_bad_requests_name_their_cause_and_evict_nothing(router, tmp_path):
    (tmp_path / "empty").mkdir()
    models = {
        "whisper": router.standin("whisper"),
        "no-program": {"command": "no-such-server --port ${PORT}"},
        "no-weights": {"model": "./empty"},
        "too-large": router.standin("too-large", memory="9GB"),
    }
    router.start(max_resident_models=1, memory_budget="2GB", models=models)
    pid = router.ask("whisper").json()["pid"]
    cases = [
        ('{"model": "wisper"}', 404, "Did you mean 'whisper'"),
        ("{}", 400, "names no model"),
        ('{"model": "too-large",}', 400, "line 1 column"),
        ('{"model": "no-program"}', 502, "'no-such-server' is not a program"),
        ('{"model": "no-weights", "messages": [{"role": "user", "content": "Hi"}]}', 502, "has no weight files"),
        ('{"model": "too-large"}', 507, "needs 9.0 GB, but the budget is 2.0 GB"),
    ]
    for body, status, cause in cases:
        answer = router.client.post(CHAT, content=body)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text
    assert router.model("whisper")["pid"] == pid
