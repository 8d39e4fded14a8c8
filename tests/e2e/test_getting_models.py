"""The verdict before a download, cancelling one, GGUF from the hub, and Ollama's store."""

import json
import shutil
import signal
import subprocess

import httpx
import pytest

from tests.bench import peers
from tests.support.hub import Hub, fake_model, whisper_conversion
from tests.support.router import CHAT, MLX_SWAP, clean_environment, wait_for
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.slow

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        hub.env["HOME"] = str(tmp_path)
        yield hub


def refusal(answer):
    return answer.status_code, answer.json()["error"]["message"]


def test_a_request_that_cannot_succeed_fetches_no_weights(router, hub, tmp_path):
    unknown = {"config.json": b'{"model_type": "unheard_of", "architectures": ["XForCausalLM"]}'}
    hub.publish("acme/large", fake_model(large=True))
    hub.publish("acme/unknown", fake_model() | unknown)
    hub.publish("acme/tiny-GGUF", {"tiny-Q8_0.gguf": write_gguf(tmp_path / "t.gguf").read_bytes()})
    hub.publish("acme/whisper", whisper_conversion())
    models = {"large": {"model": "acme/large"}, "ears": {"model": "acme/whisper", "memory": "50MB"}}
    env = hub.env | {"PATH": "/nowhere"}
    router.start(env=env, models=models, allow_unlisted=["acme/*"], memory_budget="100MB", spare_workers=0)
    for name, status, cause in [
        ("large", 507, "but the budget is 100 MB"),
        ("large", 507, "but the budget is 100 MB"),
        ("acme/large@main", 507, "but the budget is 100 MB"),
        ("acme/unknown", 502, "has no architecture 'unheard_of'"),
        ("acme/tiny-GGUF:Q8_0", 502, "brew install llama.cpp"),
        ("ears", 400, "a model of kind stt"),
    ]:
        found, message = refusal(router.ask(name, **HELLO))
        assert found == status and cause in message, message
    assert router.client.post("/api/pull", json={"model": "large", "stream": False}).status_code == 507
    assert not hub.transfers()


def test_a_model_that_is_larger_than_the_free_disk_is_not_begun(router, hub):
    files = fake_model() | {"vocab.txt": b""}
    hub.publish("acme/vast", files)
    sizes = {name: len(data) for name, data in files.items()} | {
        "vocab.txt": 2 * shutil.disk_usage(router.folder).total
    }
    hub.about["acme/vast"] = {"siblings": [{"rfilename": name, "size": size} for name, size in sizes.items()]}
    router.start(env=hub.env, spare_workers=0, allow_unlisted=["*"])
    status, message = refusal(router.ask("acme/vast", **HELLO))
    assert status == 507 and "of disk" in message and not hub.transfers()


@pytest.fixture
def held(router, hub):
    """A router whose model `big` stops in the middle of its download."""
    hub.publish("acme/big", fake_model(large=True))
    hub.hold()
    return router.start(env=hub.env, models={"big": {"model": "acme/big"}}, spare_workers=0)


def wait_for_part(hub):
    wait_for(lambda: any(part.stat().st_size >= 10 * 2**20 for part in hub.cache.glob("*/blobs/*.kept.incomplete")))


def is_downloading(router):
    return any("router.models.hub_client" in each.cmdline() for each in router.tree())


def test_unload_cancels_a_download_that_no_request_waits_for_and_the_next_goes_on_from_there(held, hub):
    with httpx.Client(base_url=held.url, trust_env=False) as client, pytest.raises(httpx.ReadTimeout):
        client.post(CHAT, json={"model": "big", **HELLO}, timeout=0.5)
    wait_for_part(hub)
    held.wait_until("big", state="downloading", queued=0)
    assert held.unload("big").status_code == 204
    assert not is_downloading(held) and held.wait_until("big", state="unloaded", download=None, error=None)
    hub.release()
    assert held.client.post("/api/pull", json={"model": "big", "stream": False}).status_code == 200
    assert hub.resumed_at == [10 * 2**20]


def test_only_force_cancels_a_download_that_a_request_waits_for(held, hub, threads):
    answer = threads.submit(held.ask, "big", **HELLO)
    with held.client.stream("POST", "/api/pull", json={"model": "big"}):
        wait_for_part(hub)
        held.wait_until("big", queued=1)
    assert held.unload("big").status_code == 409 and is_downloading(held)
    assert held.unload("big", force=True).status_code == 204
    assert answer.result().status_code == 503 and not is_downloading(held)


def test_a_download_ends_when_the_client_that_pulls_it_leaves(held, hub):
    with held.client.stream("POST", "/api/pull", json={"model": "big"}):
        wait_for_part(hub)
    wait_for(lambda: "cancelled the download of big" in held.log and not held.model("big")["download"])


@pytest.mark.parametrize("command", [["load", "big"], ["run", "big", "Hello"]])
def test_ctrl_c_cancels_the_download_that_a_command_waits_for(held, hub, command):
    command = [MLX_SWAP, *command, "--url", held.url]
    with subprocess.Popen(command, env=clean_environment(), stdin=subprocess.DEVNULL) as process:
        wait_for_part(hub)
        process.send_signal(signal.SIGINT)
    assert not is_downloading(held) and not held.model("big")["download"]


@pytest.mark.parametrize("repo_id", ["acme/tiny-GGUF", "acme/tiny"])
def test_the_usual_quantization_that_fits_is_fetched_and_answers(router, hub, tmp_path, program, repo_id):
    program("llama-server")
    weights = write_gguf(tmp_path / "t.gguf").read_bytes()
    files = {"t-Q4_K_M.gguf": weights, "t-Q8_0.gguf": weights, "t-Q2_K.gguf": weights, "README.md": b""}
    hub.publish(repo_id, files)
    sizes = {name: len(data) for name, data in files.items()} | {"t-Q4_K_M.gguf": 10**9}
    hub.about[repo_id] = {"siblings": [{"rfilename": name, "size": size} for name, size in sizes.items()]}
    router.start(env=hub.env, models={"m": {"model": repo_id}}, memory_budget="500MB", spare_workers=0)
    answer = router.client.post("/v1/messages", json={"model": "m", **HELLO})
    assert answer.json()["usage"]["output_tokens"] == 2, answer.text
    assert hub.transfers() == ["t-Q8_0.gguf"] and "chose Q8_0 for m" in router.log


def test_one_quantization_comes_with_its_shards_and_projector_and_outlasts_anothers_download(hub, tmp_path, program):
    program("llama-server")
    weights = write_gguf(tmp_path / "t.gguf").read_bytes()
    shards = [f"Q8_0/t-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    others = ["mmproj-F16.gguf", "mmproj-F32.gguf", "t-Q4_0.gguf"]
    files = {name: weights + name.encode() for name in shards + others}

    def mlx_swap(*arguments):
        return subprocess.check_output([MLX_SWAP, *arguments], env=clean_environment() | hub.env, text=True)

    def listed():
        rows = json.loads(mlx_swap("list", "--json"))["models"]
        return {row["name"]: (row["kind"], row["state"]) for row in rows}

    hub.env["MLX_SWAP_PORT"] = "0"  # no router is asked
    hub.publish("acme/t-GGUF", files)
    mlx_swap("pull", "acme/t-GGUF:Q8_0")
    assert hub.transfers() == [*shards, "mmproj-F16.gguf"]
    hub.publish("acme/t-GGUF", files | {"README.md": b"news"})
    mlx_swap("pull", "acme/t-GGUF:Q4_0")
    assert listed() == dict.fromkeys(["acme/t-GGUF/t-Q4_0", "acme/t-GGUF/t-Q8_0"], ("vlm", "on disk"))
    mlx_swap("rm", "acme/t-GGUF:Q8_0", "--yes")
    assert list(listed()) == ["acme/t-GGUF/t-Q4_0"] and len(list(hub.cache.glob("*/blobs/*"))) == 2


def test_a_store_that_ollama_made_is_served_under_its_names_with_its_settings(router, hub, tmp_path, program):
    program("ollama"), program("llama-server")
    tiny, own = write_gguf(tmp_path / "t.gguf"), write_gguf(tmp_path / "own.gguf", architecture="gptoss")
    modelfiles = {
        "tiny": f"FROM {tiny}\nPARAMETER num_predict 3\nPARAMETER temperature 0",
        "me/brief:v1": f'FROM {tiny}\nSYSTEM "Be brief."\nPARAMETER num_predict 5',
        "hf.co/acme/t-GGUF:Q8_0": f"FROM {tiny}",
        "own": f"FROM {own}",
    }
    store = peers.ollama_store(tmp_path / "ollama", modelfiles)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    router.start(env=hub.env | {"OLLAMA_MODELS": str(store)})

    def usage(name, **fields):
        answer = router.ask(name, messages=HELLO["messages"], ignore_eos=True, **fields).raise_for_status().json()
        return answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]

    (plain, three), (with_system, five) = usage("tiny"), usage("me/brief:v1")
    assert (three, five) == (3, 5) and with_system >= plain + len("Be brief.")
    assert usage("acme/t-GGUF:Q8_0", max_tokens=7) == (plain, 7) and router.metric("loads_total") == 1
    names = {model["name"] for model in router.client.get("/api/tags").json()["models"]}
    assert names == {"tiny:latest", "me/brief:v1", "hf.co/acme/t-GGUF:Q8_0"}
    assert "which is Ollama's own" in refusal(router.ask("own", **HELLO))[1]
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")} and not hub.requests
