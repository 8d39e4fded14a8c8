"""The router downloads from a stand-in for the hub, with the hub's real client."""

import signal

import pytest

from tests.support.hub import HELD_AT_BYTES, Hub, fake_model
from tests.support.models import RERANKER, snapshot
from tests.support.router import CHAT, is_running, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        yield hub


def chat(router, name):
    return router.client.post(CHAT, json={"model": name, "messages": [{"role": "user", "content": "Hello"}]})


def downloaders(router):
    return [each.pid for each in router.tree() if "router.models.hub_client" in each.cmdline()]


def test_a_model_is_downloaded_with_progress_and_later_starts_without_the_hub(router, hub, threads):
    files = {path.name: path.read_bytes() for path in snapshot(RERANKER).iterdir() if path.is_file()}
    hub.publish("acme/ranker", files)
    hub.hold()
    models = {"ranker": {"model": "acme/ranker"}, "a": router.standin("a")}
    router.start(env=hub.env, models=models, max_resident_models=1, spare_workers=0)
    pid = router.ask("a").json()["pid"]

    def rank():
        body = {"model": "ranker", "query": "capital of France", "documents": ["Cats purr.", "Paris is in France."]}
        return router.client.post("/v1/rerank", json=body).raise_for_status().json()["results"][0]["index"]

    answers = [threads.submit(rank) for _ in range(3)]
    wait_for(lambda: (router.model("ranker")["download"] or {}).get("done_bytes", 0) > HELD_AT_BYTES * 0.9)
    model = router.wait_until("ranker", state="downloading", queued=3)
    assert model["download"]["done_bytes"] < model["download"]["total_bytes"] == sum(map(len, files.values()))
    assert router.ask("a").json()["pid"] == pid, "nothing is evicted until the files are there"

    hub.release()
    assert [answer.result() for answer in answers] == [1, 1, 1]
    assert hub.transfers() == sorted(files) and not is_running(pid)

    router.stop()
    hub.requests.clear()
    router.start(env=hub.env)
    assert rank() == 1
    assert not hub.requests


def test_a_download_may_outlast_the_load_timeout(router, hub, threads):
    hub.publish("acme/slow", fake_model(large=True))
    hub.hold()
    router.start(env=hub.env, models={"slow": {"model": "acme/slow", "load_timeout": 0.2}}, spare_workers=0)
    answer = threads.submit(router.load, "slow")
    assert hub.holding.wait(60)
    waited = router.model("slow")["oldest_wait_seconds"]
    wait_for(lambda: router.model("slow")["oldest_wait_seconds"] > waited + 1.5)
    assert router.model("slow")["state"] == "downloading" and not answer.done()
    hub.release()
    wait_for(lambda: "downloaded slow (13 MB)" in router.log)
    assert hub.transfers().count("model.safetensors") == 1


def test_a_failed_or_unknown_download_evicts_nothing_and_makes_no_label(router, hub):
    for name in ("acme/listed", "acme/unlisted"):
        hub.publish(name, fake_model())
    hub.broken.add("model.safetensors")
    models = {"a": router.standin("a"), "listed": {"model": "acme/listed"}, "old": {"model": "acme/listed"}}
    models["old"]["revision"] = "v0"
    router.start(env=hub.env, models=models, max_resident_models=1, allow_unlisted=["acme/*"], spare_workers=0)
    pid = router.ask("a").json()["pid"]

    for name, status, cause in [
        ("listed", 502, "downloading acme/listed failed"),
        ("old", 502, "it has no revision 'v0'"),
        ("acme/unlisted", 502, "downloading acme/unlisted failed"),
        ("acme/invented", 404, "the hub has no such model"),
        ("other/forbidden", 404, "There is no model named"),
    ]:
        answer = chat(router, name)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text

    assert router.model("a")["pid"] == pid and router.metric("evictions_total") == 0
    metrics = router.client.get("/metrics").text
    assert "acme/" not in metrics and "forbidden" not in metrics
    assert {model["id"] for model in router.status()["models"]} == models.keys()
    assert not any("forbidden" in path for _, path in hub.requests)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_download_ends_with_the_router_and_is_completed_later(router, hub, ending):
    # The weights arrive whole, so that only the router's own mark tells that the model is not all there.
    hub.publish("acme/big", fake_model() | {"vocab.txt": fake_model(large=True)["model.safetensors"]})
    hub.hold()
    router.start(env=hub.env, models={"big": {"model": "acme/big", "preload": True}}, spare_workers=0)
    assert hub.holding.wait(60)
    wait_for(lambda: len(list(hub.cache.glob("*/snapshots/*/*"))) == 3)
    wait_for(lambda: any(part.stat().st_size == 10 * 2**20 for part in hub.cache.glob("*/blobs/*.kept.incomplete")))
    tree = [each.pid for each in router.tree()]
    assert downloaders(router)
    router.process.send_signal(ending)
    assert router.process.wait(60) == (0 if ending is signal.SIGTERM else -ending)
    wait_for(lambda: not any(map(is_running, tree)))
    router.stop()

    hub.release()
    router.start(env=hub.env)
    wait_for(lambda: "downloaded big" in router.log)
    assert hub.transfers() == ["config.json", "model.safetensors", "tokenizer.json", "vocab.txt", "vocab.txt"]
    assert hub.resumed_at == [10 * 2**20]
    assert not list(hub.cache.rglob("*.incomplete"))


def test_removing_a_model_from_the_registry_ends_its_download(router, hub, threads):
    hub.publish("acme/big", fake_model(large=True))
    hub.hold()
    router.start(env=hub.env, models={"big": {"model": "acme/big"}}, spare_workers=0)
    answer = threads.submit(chat, router, "big")
    assert hub.holding.wait(60)
    [pid] = downloaders(router)
    router.write(models={})
    assert answer.result().status_code == 404
    wait_for(lambda: not is_running(pid))
