"""Real models that are already there are served with no entry."""

import shutil

import pytest

from tests.support.hub import PROCESSOR_FILES, Hub, fake_model, put_in_cache, whisper_conversion, write_files
from tests.support.models import SMOLLM, WHISPER, snapshot
from tests.support.router import CHAT, wait_for
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        hub.env["HOME"] = str(tmp_path)
        yield hub


def listed(router):
    return {model["id"] for model in router.client.get("/v1/models").json()["data"]}


def chat(router, name, text="Hello"):
    body = {"model": name, "messages": [{"role": "user", "content": text}], "max_tokens": 2, "temperature": 0}
    return router.client.post(CHAT, json=body)


def test_a_bare_router_lists_and_serves_them_and_a_speech_request_stops_no_chat_model(router, hub, tmp_path):
    shutil.copytree(snapshot(SMOLLM), tmp_path / "Disk [1]/shelf/smol")
    router.start(env=hub.env | {"MLX_SWAP_DISCOVER": str(tmp_path / "Disk [1]")})
    assert wait_for(lambda: listed(router)) == {"shelf/smol"}
    put_in_cache(hub.cache, "acme/pulled", fake_model())
    assert listed(router) == {"shelf/smol", "acme/pulled"}
    assert not any(model["pid"] for model in router.status()["models"])

    assert chat(router, "smol").json()["choices"][0]["message"]["content"]
    pid = router.model("shelf/smol")["pid"]
    answer = router.client.post("/v1/audio/speech", json={"model": "smol", "input": "Hello"})
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "wrong_kind")
    assert (router.model("shelf/smol")["pid"], router.model("shelf/smol")["kind"]) == (pid, "chat")
    assert not hub.requests


def test_a_gguf_model_is_run_by_llama_server_and_keeps_its_prompt_over_an_eviction(router, hub, tmp_path, program):
    program("llama-server")
    write_gguf(tmp_path / ".lmstudio/models/studio/tiny-GGUF/tiny-F32.gguf")
    vectors = write_gguf(tmp_path / "Disk [1]/vectors.gguf", pooling="MEAN")
    router.start(env=hub.env, discover=True, max_resident_models=1, models={"vectors": {"model": str(vectors)}})
    first = chat(router, "tiny-GGUF", "word " * 20).raise_for_status().json()

    assert router.client.post("/v1/audio/speech", json={"model": "vectors", "input": "a"}).status_code == 400
    answer = router.client.post("/v1/embeddings", json={"model": "vectors", "input": "a"})
    assert len(answer.json()["data"][0]["embedding"]) == 64
    assert router.model("studio/tiny-GGUF/tiny-F32")["state"] == "unloaded"

    second = chat(router, "tiny-F32", "word " * 20).json()
    assert second["choices"][0]["message"] == first["choices"][0]["message"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] - 1 > 50


def test_the_processor_that_a_whisper_folder_lacks_is_fetched_before_any_eviction(router, hub, tmp_path):
    models = {"a": router.standin("a"), "ears": {"model": str(write_files(tmp_path / "ears", whisper_conversion()))}}
    router.start(env=hub.env, models=models, max_resident_models=1, spare_workers=0)
    pid = router.ask("a").json()["pid"]
    assert "it lacks a tokenizer" in router.client.post("/v1/models", params={"model_name": "ears"}).text
    assert router.model("a")["pid"] == pid

    hub.publish(WHISPER, {name: (snapshot(WHISPER) / name).read_bytes() for name in PROCESSOR_FILES})
    wait_for(lambda: not router.model("ears")["retry_in_seconds"])
    router.client.post("/v1/models", params={"model_name": "ears"})
    assert hub.transfers() == sorted(PROCESSOR_FILES) and "loading ears" in router.log
