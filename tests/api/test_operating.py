"""Loads and unloads that nobody waits for, models removed while busy, and saved prompts."""

import httpx
import pytest

from tests.calls.support import error_of, shared_router
from tests.support.router import is_running, wait_for


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        models = {name: router.standin(name, env={"PYTHONUNBUFFERED": "1"}) for name in ("a", "b", "removed")}
        models["hung"] = router.standin("hung", "--start-seconds", 600)
        router.registry = {"models": models, "max_resident_models": 1, "prefetch": "off"}
        yield router.start(**router.registry)


def wish(router, name):
    return router.client.post("/v1/models", params={"model_name": name, "wait": "false"})


def test_a_wish_is_answered_at_once_and_met_when_there_is_room(router):
    with router.stream("a", chunks=2, hang_after=1):
        assert [wish(router, "b").status_code for _ in range(2)] == [202, 202]
        router.wait_until("b", wished=True, state="unloaded")
    router.wait_until("b", wished=False, state="ready")


def test_an_unload_cancels_a_wish(router):
    with router.stream("a", chunks=2, hang_after=1):
        wish(router, "b")
        assert router.unload("b").status_code == 204
        assert error_of(router.unload("b", wait="false")) == (404, "not_loaded")
    router.wait_until("a", in_flight=0, state="ready")
    assert router.model("b")["state"] == "unloaded"


def test_a_wished_start_that_hangs_can_be_unloaded(router):
    wish(router, "hung")
    pid = router.wait_for_pid("hung")
    assert router.unload("hung").status_code == 204
    assert not is_running(pid) and router.model("hung")["state"] == "unloaded"


def test_an_unload_need_not_be_waited_for(router):
    with router.stream("a", chunks=2, hang_after=1):
        assert router.unload("a", wait="false").status_code == 202
        router.wait_until("a", state="draining")
    router.wait_until("a", state="unloaded")


def test_a_model_removed_while_busy_still_has_a_log_and_can_be_forced_out(router):
    with router.stream("removed", chunks=2, hang_after=1, print_lines=1, print_text="still here") as stream:
        models = {name: entry for name, entry in router.registry["models"].items() if name != "removed"}
        router.write(**router.registry | {"models": models})
        router.client.post("/api/reload").raise_for_status()
        router.wait_until("removed", state="draining")
        wait_for(lambda: "still here" in router.client.get("/api/logs?model=removed").raise_for_status().text, 10)
        assert router.unload("removed", force="true").status_code == 204
        with pytest.raises(httpx.TransportError):
            stream.read()
    assert error_of(router.unload("removed")) == (404, "model_not_found")


def test_a_mistake_in_naming_whose_prompts_to_delete_does_not_mean_all(router):
    assert router.client.delete("/api/prompts").json() == {"model": None, "entries": 0, "bytes": 0}
    assert router.client.delete("/api/prompts?model=A").json()["model"] == "a"
    assert error_of(router.client.delete("/api/prompts?model=nobody")) == (404, "model_not_found")
    for query in ("model=", "model_name=a"):
        assert error_of(router.client.delete(f"/api/prompts?{query}")) == (400, "missing_model")
