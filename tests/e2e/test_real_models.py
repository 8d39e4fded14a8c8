"""The main job, and the memory claims, on real MLX weights."""

import shutil
import socket
import sys

import psutil
import pytest

from router import memory
from tests.support import main_job
from tests.support.models import MINILM, SMOLLM, WHISPER, snapshot
from tests.support.router import is_running, rss_bytes, wait_for


def tree_bytes(processes):
    """RSS on Linux. On macOS that misses Metal's memory, and only the meter can tell."""
    return (
        rss_bytes(processes) if sys.platform == "linux" else sum(memory.meter().process_bytes(p.pid) for p in processes)
    )


def settled_tree_bytes(router):
    router.wait_for_spare()
    return tree_bytes(router.tree())


def test_on_one_slot_the_openai_client_transcribes_chats_and_speaks_and_each_earlier_worker_is_gone(router):
    for shadow in ("workers", "router"):  # folders of the user's own, in the working directory
        (router.folder / shadow).mkdir()
        (router.folder / shadow / "__init__.py").write_text("raise SystemExit('shadowed')")
    router.start(max_resident_models=1, models=main_job.models(router.folder))
    main_job.run(router)


@pytest.mark.slow
def test_without_a_registry_a_client_may_name_a_cached_model_and_no_network_is_needed(router):
    snapshot(SMOLLM)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        router.start(env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"})
        spare = router.wait_for_spare()
        answer = router.ask(SMOLLM, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert answer.json()["model"] == SMOLLM
    assert router.model(SMOLLM)["pid"] == spare["pid"]


@pytest.mark.slow
def test_twenty_switches_leave_the_memory_of_the_whole_tree_flat(router):
    router.start(max_resident_models=1, models=main_job.models(router.folder))
    jobs = [
        lambda: router.ask("chat", messages=[{"role": "user", "content": "Hi"}], max_tokens=1),
        lambda: router.load("whisper"),
        lambda: router.client.post("/v1/audio/speech", json={"model": "voice", "input": "Hi", "voice": "alloy"}),
    ]
    sizes = []
    for switch in range(22):
        if switch % 3 == 0:
            router.wait_for_spare()  # a worker that was taken before it had done its imports is smaller
        jobs[switch % 3]().raise_for_status()
        if switch % 3 == 0:
            sizes.append(settled_tree_bytes(router))
    print("tree sizes in MB:", [size // 10**6 for size in sizes])
    assert router.metric("evictions_total") == 21
    assert max(sizes) <= min(sizes) * 1.1


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, WHISPER])
def test_the_reported_size_is_the_operating_systems_and_an_unload_gives_it_back(router, model):
    router.start(models={"m": {"model": str(snapshot(model))}})
    before = settled_tree_bytes(router)
    router.load("m").raise_for_status()
    status = router.model("m")
    seen = tree_bytes([psutil.Process(status["pid"])])
    assert status["memory_bytes"] == pytest.approx(seen, rel=0.1)
    assert settled_tree_bytes(router) > before + 150e6
    assert router.unload("m").status_code == 204
    assert not is_running(status["pid"])
    after = settled_tree_bytes(router)
    print(f"reported {status['memory_bytes']}, seen {seen}; tree before {before}, after {after}")
    assert after == pytest.approx(before, rel=0.05)


@pytest.mark.slow
def test_a_model_that_will_not_load_says_why_and_leaves_a_model_that_fits_beside_it_alone(router):
    broken = router.folder / "broken"
    shutil.copytree(snapshot(SMOLLM), broken, ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(snapshot(MINILM) / "model.safetensors", broken)
    router.start(models={"broken": {"model": "./broken"}, "other": router.standin("other")})
    other = router.ask("other").json()["pid"]
    failed = router.ask("broken", messages=[{"role": "user", "content": "Hi"}])
    assert failed.status_code == 502
    assert "parameters not in model" in failed.json()["error"]["message"]
    wait_for(lambda: router.model("broken")["state"] == "failed")
    assert is_running(other)


@pytest.mark.slow
def test_truncated_weights_evict_nothing_and_load_once_they_are_mended(router):
    voice = main_job.models(router.folder)["voice"]
    weights = router.folder / voice["model"] / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    router.start(max_resident_models=1, models={"voice": voice, "other": router.standin("other")})
    other = router.ask("other").json()["pid"]
    failed = router.load("voice")
    assert failed.status_code == 502
    assert "model.safetensors is cut short by 100 B" in failed.json()["error"]["message"]
    assert is_running(other)
    weights.write_bytes(whole)
    wait_for(lambda: router.load("voice").status_code == 200, interval=0.2)


@pytest.mark.slow
def test_a_model_with_its_own_env_gets_a_fresh_process_and_the_routers_keys_stay_out_of_it(router):
    models = main_job.models(router.folder)
    models["voice"]["env"] = {"GREETING": "hello"}
    router.start(env={"MLX_SWAP_API_KEYS": "secret"}, key="secret", models=models)
    spare = router.wait_for_spare()
    router.load("voice").raise_for_status()
    worker = psutil.Process(router.model("voice")["pid"])
    assert router.wait_for_spare()["pid"] == spare["pid"] != worker.pid
    assert worker.environ()["GREETING"] == "hello"
    assert "secret" not in worker.environ().values()
