"""Changing the registry under a running router."""

import json
import signal

import pytest

from tests.support.router import is_running, wait_for

pytestmark = pytest.mark.slow


def reload(router, **registry):
    router.write(**registry)
    return router.client.post("/api/reload").raise_for_status().json()


def names(router):
    return {model["id"] for model in router.status()["models"]}


def registry_error(router):
    return router.status()["registry"]["error"]


@pytest.mark.parametrize("way", ["save", "rename", "link"])
def test_a_saved_file_is_put_in_force_and_unchanged_workers_keep_their_pids(router, way):
    a = router.standin("a")
    router.start(models={"a": a})
    pid, path = router.ask("a").json()["pid"], router.registry_path
    if way != "save":
        router.registry_path = path.with_name("next.yaml")
    router.write(models={"a": a, "b": router.standin("b")})
    if way == "rename":
        router.registry_path.replace(path)
    elif way == "link":
        path.with_name("link").symlink_to(router.registry_path)
        path.with_name("link").replace(path)
    wait_for(lambda: "reloaded the registry: added b" in router.log)
    assert router.ask("b").status_code == 200
    assert router.ask("a").json()["pid"] == pid


def test_sighup_reloads_a_file_that_has_not_changed(router):
    router.start(models={"a": router.standin("a")})
    pid = router.ask("a").json()["pid"]
    router.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "reloaded the registry: no worker is affected" in router.log)
    assert router.ask("a").json()["pid"] == pid


@pytest.mark.parametrize("change", ["changed", "removed"])
def test_a_changed_or_removed_model_finishes_its_stream_first(router, threads, change):
    router.start(models={"a": router.standin("old")})
    pid = router.ask("a").json()["pid"]
    with router.stream("a", chunks=20, interval=0.1) as stream:
        lines = stream.iter_lines()
        next(lines)
        # Stopped, the worker can't finish until the test has seen it drain.
        [worker] = [each for each in router.tree() if each.pid == pid]
        worker.suspend()
        try:
            reload(router, models={"a": router.standin("new")} if change == "changed" else {})
            router.wait_until("a", state="draining", pid=pid)
            later = threads.submit(router.ask, "a")
        finally:
            worker.resume()
        assert [line for line in lines if line][-1] == "data: [DONE]"
    if change == "changed":
        assert later.result().json()["name"] == "new" and not is_running(pid)
        assert router.metric("evictions_total", reason="reload") == 1
    else:
        assert later.result().status_code == 404
        wait_for(lambda: not is_running(pid) and not names(router))


def test_a_change_of_alias_defaults_or_ttl_restarts_nothing_and_takes_effect(router):
    router.start(models={"a": router.standin("a", aliases=["old"])})
    pid = router.ask("old").json()["pid"]
    changes = reload(router, models={"a": router.standin("a", aliases={"new": {"voice": "leo"}}, idle_ttl="1h")})
    assert changes == {"added": [], "removed": [], "restarted": [], "needs_restart": []}
    answer = router.ask("new").json()
    assert (answer["pid"], json.loads(answer["body"])["voice"]) == (pid, "leo")
    assert router.ask("old").status_code == 404

    reload(router, models={"a": router.standin("a")}, idle_ttl=0.1)
    wait_for(lambda: router.metric("evictions_total", reason="idle") == 1)
    assert len(router.events("started")) == 1


def test_a_lower_cap_evicts_and_a_new_pin_loads(router):
    models = {name: router.standin(name) for name in "abc"}
    router.start(models=models)
    pids = [router.ask(name).json()["pid"] for name in "ab"]
    reload(router, models=models | {"c": router.standin("c", pinned=True)}, max_resident_models=2)
    router.wait_until("c", state="ready")
    assert [is_running(pid) for pid in pids] == [False, True]


def test_a_broken_half_written_or_missing_file_leaves_the_registry_in_force(router):
    router.start(models={"a": router.standin("a")})
    pid, good = router.ask("a").json()["pid"], router.registry_path.read_text()
    pins = "memory_budget: 1GB\nmodels: {b: {command: 'sleep ${PORT}', pinned: true, memory: 2GB}}"
    for text, cause in [
        ("", "the file is empty"),
        (good[: good.index("  a:")], "no model is indented"),
        (good[: good.index("\n", good.index("--port"))], "must say where to listen"),
        (good[:-3], "stops in the middle of this line"),
        (good + "idle_tll: 5\n", "Did you mean 'idle_ttl'?"),
        (pins, "registry.yaml:2: models.b.pinned: the pinned models need 2.0 GB"),
    ]:
        router.registry_path.write_text(text)
        answer = router.client.post("/api/reload")
        assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
        assert cause in registry_error(router)
        assert router.ask("a").json()["pid"] == pid

    router.registry_path.unlink()
    wait_for(lambda: "can't read the registry" in registry_error(router))
    router.registry_path.write_text(good)
    wait_for(lambda: registry_error(router) is None)
    assert router.ask("a").json()["pid"] == pid


def test_an_edit_that_only_shortens_the_file_is_put_in_force(router):
    router.registry_path.write_text("models: {}\nidle_ttl: 15m\nmax_queue: 100\n")
    router.start()
    for text in ("models: {}\nidle_ttl: 15m\nmax_queue: 10\n", "models: {}\nidle_ttl: 15m", "models: {}\n"):
        router.registry_path.write_text(text)
        assert router.client.post("/api/reload").status_code == 200


def test_a_key_that_needs_a_restart_says_so_and_the_rest_takes_effect(router):
    router.start(models={})
    assert reload(router, host="localhost", models={"a": router.standin("a")})["needs_restart"] == ["host"]
    assert router.status()["registry"]["needs_restart"] == ["host"] and names(router) == {"a"}
    wait_for(lambda: "a change of host needs a restart" in router.log)
    assert reload(router, models={})["needs_restart"] == []


def test_reloads_in_quick_succession_never_run_two_workers_for_one_model(router, threads):
    def version(number):
        return {"a": router.standin(f"v{number}", "--exit-seconds", 0.2, pinned=True)}

    router.start(models=version(0))
    router.wait_until("a", state="ready")
    posts = []
    for number in range(1, 5):
        router.write(models=version(number))
        router.process.send_signal(signal.SIGHUP)
        posts += [threads.submit(router.client.post, "/api/reload") for _ in range(2)]
    assert {post.result().status_code for post in posts} <= {200, 400}  # one may read the file as it is written

    def settled():
        assert sum(is_running(each["pid"]) for each in router.events("started")) <= 1
        return router.events("started", "v4") and router.model("a")["state"] == "ready"

    wait_for(settled)
    assert router.ask("a").json()["name"] == "v4" and len(router.events("started", "v4")) == 1


def test_removing_the_keys_together_with_the_host_cannot_open_the_router(router):
    # 127.1 is loopback to the system, but the router treats any address that it can't vouch for as a public one.
    router.start(host="127.1", api_keys=["secret"], models={}, key="secret")
    router.write(models={})
    answer = router.client.post("/api/reload")
    assert answer.status_code == 400 and "Set api_keys" in answer.json()["error"]["message"]
    assert router.client.get("/v1/models", headers={"Authorization": ""}).status_code == 401


def test_a_replaced_key_stops_working_at_once(router):
    router.start(api_keys=["old"], models={}, key="old")
    router.write(api_keys=["new"], models={})
    wait_for(lambda: router.client.get("/v1/models").status_code == 401)
    assert router.client.get("/v1/models", headers={"Authorization": "Bearer new"}).status_code == 200


def test_without_a_registry_there_is_nothing_to_reload(router):
    router.start(env={"MLX_SWAP_SPARE_WORKERS": "0"})
    router.process.send_signal(signal.SIGHUP)
    assert "--config FILE" in router.client.post("/api/reload").json()["error"]["message"]
    assert registry_error(router) is None


def test_json_logs_are_one_object_a_line_with_the_facts_as_fields(router):
    router.start("--log-format", "json", models={"a": router.standin("a")})
    router.ask("a", print_lines=1, print_text='"quoted"')
    wait_for(lambda: "quoted" in router.log)
    reload(router, models={})
    router.registry_path.write_text("one: 1\ntwo: 2\n")
    wait_for(lambda: registry_error(router) and not names(router))
    router.stop()

    lines = [json.loads(line) for line in router.log.splitlines()]
    assert all(line.keys() >= {"time", "level", "message"} for line in lines)
    by_type = {line.get("type"): line for line in lines}
    assert (by_type["evicted"]["model"], by_type["evicted"]["reason"]) == ("a", "reload")
    assert by_type["reload_failed"]["level"] == "warning"
    assert any(line["message"] == 'line 0 "quoted"' and line["model"] == "a" for line in lines)
