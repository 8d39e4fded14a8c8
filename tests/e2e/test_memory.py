"""The budget, on stand-ins that really allocate, as the operating system sees them."""

import contextlib
import json
import random
import re
import subprocess
import sys
import time

import psutil
import pytest

from router import memory
from tests.support.router import is_running, rss_bytes, wait_for

pytestmark = pytest.mark.slow
MB = 10**6


def holding(router, name, megabytes, **entry):
    return router.standin(name, "--memory-mb", megabytes, **entry)


def workers(router):
    found = []
    for process in router.tree()[1:]:
        with contextlib.suppress(psutil.Error):
            found += [process] if "--memory-mb" in process.cmdline() else []
    return found


@pytest.mark.parametrize("sizes", ["declared", "learned"])
def test_under_random_traffic_the_summed_rss_never_passes_the_budget(router, threads, sizes):
    megabytes = {"a": 60, "b": 100, "c": 150, "d": 220, "e": 300}
    declared = {name: {"memory": f"{size + 60}MB"} if sizes == "declared" else {} for name, size in megabytes.items()}
    models = {name: holding(router, name, size, **declared[name]) for name, size in megabytes.items()}
    router.start(memory_budget="550MB", fair_wait=0.2, models=models)
    if sizes == "learned":
        for name in models:
            router.ask(name).raise_for_status()
        router.stop()
        router.start()

    def client(seed):
        rng = random.Random(seed)
        return [router.ask(rng.choice("abcde"), sleep=rng.random() / 20).status_code for _ in range(15)]

    clients = [threads.submit(client, seed) for seed in range(6)]
    peak = 0
    while not all(each.done() for each in clients):
        peak = max(peak, rss_bytes(workers(router)))
        time.sleep(0.01)
    assert {status for each in clients for status in each.result()} == {200}
    assert 400 * MB < peak <= 550 * MB
    assert router.metric("evictions_total", reason="budget") >= 5


def test_sizes_are_estimated_from_weights_then_learned_kept_and_learned_afresh_after_a_change(router):
    weights = router.folder / "model.gguf"
    with weights.open("wb") as file:
        file.truncate(500 * MB)
    router.start(models={"a": router.standin("a", "--memory-mb", 100, "--weights", "model.gguf")})
    assert router.model("a")["expected_bytes"] > 500 * MB
    router.ask("a")
    measured = router.model("a")["memory_bytes"]
    router.stop()
    router.start()
    assert router.model("a")["expected_bytes"] == pytest.approx(measured, rel=0.05)
    router.stop()
    weights.touch()
    router.start()
    assert router.model("a")["expected_bytes"] > 500 * MB


def test_the_auto_budget_is_three_quarters_of_the_machine_and_no_more_than_the_remembered_working_set(router):
    router.start(models={})
    assert router.status()["memory"]["budget_bytes"] == int(memory.meter().system().total_bytes * 0.75)
    router.stop()
    (router.folder / "state").mkdir(exist_ok=True)
    (router.folder / "state" / "learned.json").write_text(json.dumps({"version": 1, "working_set_bytes": 900 * MB}))
    assert router.start().metric("memory_budget_bytes") == 900 * MB


def test_a_worker_that_grows_is_charged_for_it_and_an_idle_one_makes_way(router):
    router.start(memory_budget="500MB", models={name: holding(router, name, 100) for name in ("idle", "grows")})
    idle = router.ask("idle").json()["pid"]
    router.ask("grows", allocate_mb=250)
    wait_for(lambda: router.metric("evictions_total", model="idle", reason="budget"))
    assert not is_running(idle)
    assert router.model("grows")["charged_bytes"] > 350 * MB
    assert router.metric("released_bytes_total", model="idle") == pytest.approx(135 * MB, rel=0.25)
    wait_for(lambda: re.search(r"evicted idle \(budget\): idle .+, freed 1\d\d MB in [\d.]+ m?s", router.log))


def test_a_worker_past_its_memory_limit_finishes_its_answer_and_is_replaced(router):
    router.start(models={"a": holding(router, "a", 10, memory_limit="150MB")})
    with router.stream("a", allocate_mb=200, chunks=40, interval=0.1) as stream:
        pid = router.wait_until("a", state="draining")["pid"]
        assert stream.read().endswith(b"[DONE]\n\n")
    assert router.ask("a").json()["pid"] != pid
    assert router.metric("evictions_total", reason="limit") == 1


def test_a_worker_that_is_too_large_at_readiness_gets_507_until_the_budget_changes(router):
    models = {"a": holding(router, "a", 300)}
    router.start(memory_budget="200MB", models=models)
    assert [router.ask("a").status_code for _ in range(3)] == [507] * 3
    assert len(router.events("started")) == 1
    router.write(memory_budget="500MB", models=models)
    router.client.post("/api/reload").raise_for_status()
    assert router.ask("a").status_code == 200


@contextlib.contextmanager
def hog(megabytes):
    script = f"import sys; held = bytearray(b'1') * {megabytes * MB}; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield


def set_threshold(router, models, threshold):
    """Tests set one that their hog passes by itself, since the machine's other use comes and goes."""
    router.write(memory_pressure_threshold=f"{threshold}B", models=models)
    router.client.post("/api/reload").raise_for_status()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS compresses a hog's pages, so its use doesn't follow them")
class TestPressure:
    def test_a_hog_makes_an_idle_model_go_while_a_pinned_and_a_busy_one_stay(self, router):
        models = {name: holding(router, name, 50, pinned=name == "pin") for name in ("pin", "busy", "idle")}
        router.start(models=models)
        pids = {name: router.ask(name).json()["pid"] for name in models}
        with router.stream("busy", chunks=2, hang_after=1), hog(1500):
            set_threshold(router, models, 1000 * MB)
            wait_for(lambda: "backing off" in router.log)
            assert [name for name, pid in pids.items() if is_running(pid)] == ["pin", "busy"]
            assert router.metric("evictions_total", model="idle", reason="pressure") == 1

    def test_a_hog_that_eviction_cannot_offset_causes_no_loop(self, router):
        models = {name: holding(router, name, 50) for name in "abcd"}
        router.start(models=models)
        for name in models:
            router.ask(name)
        with hog(1500):
            set_threshold(router, models, 1000 * MB)
            wait_for(lambda: "backing off" in router.log)
            for _ in range(5):  # five more rounds of measuring
                assert router.ask("d", sleep=0.2).status_code == 200
                time.sleep(0.8)
            assert router.status()["memory"]["pressure"]
        assert router.metric("evictions_total") == 1
        assert router.log.count("backing off") == 1
        set_threshold(router, models, memory.meter().system().total_bytes)
        wait_for(lambda: not router.status()["memory"]["pressure"])
