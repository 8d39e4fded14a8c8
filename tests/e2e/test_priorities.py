"""Backlogs, priorities, keys, wishes and prefetch, on real processes."""

import json

import pytest

from tests.support.router import CHAT, is_running, wait_for

pytestmark = pytest.mark.slow


def hold(router, model, **fields):
    """A request that runs until its block ends."""
    return router.stream(model, chunks=2, hang_after=1, **fields)


def test_a_backlog_is_interrupted_for_another_model_and_then_served_in_full(router, threads):
    models = {name: router.standin(name, max_concurrency=1) for name in ("batch", "other", "gate")}
    router.start(max_resident_models=1, fair_wait=0, models=models)
    with hold(router, "gate"):  # so that the whole backlog waits for its model's load
        backlog = [threads.submit(router.ask, "batch", sleep=0.05) for _ in range(30)]
        router.wait_until("batch", queued=30)
        other = threads.submit(router.ask, "other")
        router.wait_until("other", queued=1)
    assert {answer.result().status_code for answer in (*backlog, other)} == {200}
    assert [each["name"] for each in router.events("answered")][:3] == ["batch", "other", "batch"]


def test_a_queue_is_served_by_priority_and_shared_among_keys(router, threads):
    keys = [{"key": "first-secret", "name": "batch"}, {"key": "second-secret", "name": "person"}]
    router.start(api_keys=keys, key="first-secret", models={"a": router.standin("a", max_concurrency=1)})

    def ask(key, **fields):
        body = {"model": "a", "chunks": 1, **fields}
        answer = router.client.post(CHAT, json=body, headers={"Authorization": f"Bearer {key}-secret"})
        return json.loads(answer.text.splitlines()[0].removeprefix("data: "))["sent_at"]

    requests = {
        "flex": ("first", {"service_tier": "flex"}),
        "batch 1": ("first", {}),
        "batch 2": ("first", {}),
        "person": ("second", {}),
        "urgent": ("first", {"service_tier": "priority"}),
    }
    served_at = {}
    with hold(router, "a"):
        for name, (key, fields) in requests.items():
            served_at[name] = threads.submit(ask, key, **fields)
            status = router.wait_until("a", queued=len(served_at))
    assert status["queued_by_priority"] == {"high": 1, "normal": 3, "low": 1}
    order = sorted(served_at, key=lambda name: served_at[name].result())
    assert order == ["urgent", "batch 1", "person", "batch 2", "flex"]


def test_low_work_leaves_a_place_free_and_high_work_does_not_sit_out_fair_wait(router, threads):
    models = {"batch": router.standin("batch", max_concurrency=2, priority="low"), "voice": router.standin("voice")}
    router.start(max_resident_models=1, fair_wait="4m", models=models)
    with hold(router, "batch"):
        queued = threads.submit(router.ask, "batch")
        assert "kept for work of a higher priority" in router.wait_until("batch", queued=1)["waiting_for"]
        assert router.ask("batch", service_tier="priority").status_code == 200
        urgent = threads.submit(router.ask, "voice", service_tier="priority", keep_alive=0)
        router.wait_until("batch", state="draining")
    assert urgent.result().status_code == queued.result().status_code == 200
    assert [each["name"] for each in router.events("answered")] == ["batch", "voice", "batch"]


@pytest.mark.parametrize(("mode", "slots"), [("free", 3), ("swap", 2)])
def test_the_next_step_of_a_pipeline_is_loaded_while_the_present_one_works(router, mode, slots):
    router.start(prefetch=mode, max_resident_models=slots, models={name: router.standin(name) for name in "abc"})
    for name in "abcabc":
        router.ask(name, keep_alive=0 if mode == "free" else "1h")
    if mode == "free":
        router.wait_until("c", state="unloaded")
    for present, following in ("ab", "bc"):
        with hold(router, present):
            guess = router.wait_until(following, state="ready", prefetched=True)
    assert router.ask("c").json()["pid"] == guess["pid"]
    assert [router.metric("prefetches_total", model=name, result="used") for name in "bc"] == [1, 1]


def test_a_wish_waits_for_room_with_no_request_open_and_an_unload_cancels_it(router):
    router.start(max_resident_models=1, fair_wait=0, models={name: router.standin(name) for name in "abc"})
    with hold(router, "a"):
        for name in "bc":
            assert router.client.post("/v1/models", params={"model_name": name, "wait": "false"}).status_code == 202
        assert router.model("b")["wished"]
        assert router.unload("b").status_code == 204
    pid = router.wait_until("c", state="ready", wished=False)["pid"]
    assert is_running(pid)
    assert not router.events("started", "b")


def test_a_model_that_can_never_fit_shows_why_before_it_is_asked_for_and_only_while_that_holds(router):
    models = {"large": router.standin("large", memory="9GB")}
    router.start(memory_budget="2GB", models=models)
    assert "needs 9.0 GB, but the budget is 2.0 GB" in router.model("large")["error"]
    router.write(memory_budget="10GB", models=models)
    wait_for(lambda: router.model("large")["error"] is None)
