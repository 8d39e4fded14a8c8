"""Each call's line in the log, its id, and the counters of what it used."""

import json
import re
import wave
from collections import Counter

import pytest

from router.calls.records import FAILURES_AT_ONCE
from tests.support.audio import CLIP
from tests.support.models import MINILM, WHISPER, snapshot
from tests.support.router import CHAT, wait_for
from tests.support.tiny_gguf import write_gguf
from tests.workers.chat import scripted

pytestmark = pytest.mark.slow

KEYS = {
    "admin_keys": ["secret-admin"],
    "api_keys": [{"key": f"secret-{name}", "name": name} for name in ("ann", "bob")],
}
HELLO = [{"role": "user", "content": "[hello]"}]


def as_key(name):
    return {"Authorization": f"Bearer secret-{name}"}


def line_of(router, answer):
    request_id = answer.headers["X-Request-Id"]
    [line] = wait_for(lambda: [each for each in router.log.splitlines() if f"INFO    request {request_id} " in each])
    return line


def test_a_request_is_found_in_the_log_by_the_id_that_its_client_saw(router):
    models = {
        "a": router.standin("a", aliases=["nick"]),
        "b": router.standin("b"),
        "vast": router.standin("c", memory="2GB"),
    }
    router.start(models=models, max_resident_models=1, memory_budget="1GB", key="secret-ann", **KEYS)
    own = router.client.post(CHAT, json={"model": "nick", "prompt": "private"}, headers={"X-Request-Id": "job-7"})
    assert ("x-request-id", "job-7") in [(name.lower(), value) for name, value in own.json()["headers"]]
    times = r"queue=[\d.]+s load=[\d.]+s first_byte=[\d.]+s total=[\d.]+s$"
    assert re.search(rf"job-7 status=200 key=ann model=a alias=nick route={CHAT} {times}", line_of(router, own))
    for answer, told in [
        (router.ask("absent"), "status=404 code=model_not_found key=ann"),
        (router.ask("vast"), "status=507 code=insufficient_memory key=ann model=vast"),
        (router.client.post("/api/chat", json={}, headers=as_key("wrong")), "status=401 code=invalid_api_key route"),
        (router.client.post("/v1/messages", content=b"{"), "status=400 code=invalid_json"),
        (router.ask("a", crash_after=0), "status=502 code=worker_failed"),
    ]:
        assert told in line_of(router, answer) and f'"request_id": "{answer.headers["X-Request-Id"]}"' in answer.text
    router.ask("b"), wait_for(lambda: router.ask("a").is_success)
    evicting = router.ask("b").headers["X-Request-Id"]
    wait_for(lambda: re.search(rf"evicted a .* for b \(request {evicting}\)", router.log))
    assert "secret-" not in router.log and "private" not in router.log


def test_a_clients_text_forges_no_line_and_a_flood_hides_nobody_elses(router):
    router.start(models={"a": router.standin("a")}, key="secret-ann", **KEYS)
    forged = router.client.post(
        "/v1/x%0A2026-01-01 INFO status=1", json={"model": "a"}, headers={"X-Request-Id": "a b"}
    )
    assert line_of(router, forged).count("status=") == 2 and 'route="/v1/x\\n2026' in line_of(router, forged)
    assert re.fullmatch(r"[0-9a-f]{16}", forged.headers["X-Request-Id"]) and "\n2026-01-01" not in router.log
    for _ in range(3 * FAILURES_AT_ONCE):
        router.client.post(CHAT, headers=as_key("wrong"))
    assert "model_not_found" in line_of(router, router.ask("absent"))
    assert FAILURES_AT_ONCE <= router.log.count("invalid_api_key") < 2 * FAILURES_AT_ONCE
    seen = {
        name: router.client.get("/api/requests", headers=as_key(name)).json()["requests"] for name in ("ann", "bob")
    }
    assert [each["status"] for each in seen["ann"]] == [200, 404] and not seen["bob"]


def test_a_limited_key_does_not_learn_the_name_of_a_model_that_was_removed(router):
    models = {name: router.standin(name) for name in ("open", "private")}
    keys = {"api_keys": ["all", {"key": "narrow", "models": ["open"]}], "max_resident_models": 1}
    router.start(models=models, key="all", **keys)
    router.ask("open"), router.ask("private")
    router.write(models={"open": models["open"]}, **keys)
    wait_for(lambda: "removed private" in router.log)
    with router.client.stream("GET", "/api/events", headers={"Authorization": "Bearer narrow"}) as stream:
        told = next(stream.iter_text())
    assert "for another model" in told and "private" not in told


def told_in(answer):
    """The prompt, cached and generated tokens that the client was told of, in whatever dialect."""
    usage = {}
    for line in answer.raise_for_status().text.splitlines():
        if (text := line.removeprefix("data: ")).startswith("{"):
            event = json.loads(text)
            inner = event.get("response") or event.get("message") or {}
            usage |= event.get("usage") or inner.get("usage") or (event if event.get("done") else {})
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    reread = usage.get("cache_read_input_tokens") or 0
    return Counter(
        prompt=sum(usage.get(name, 0) for name in ("prompt_tokens", "input_tokens", "prompt_eval_count")) + reread,
        cached=details.get("cached_tokens", 0) + usage.get("prompt_eval_cached_count", 0) + reread,
        generated=sum(usage.get(name, 0) for name in ("completion_tokens", "output_tokens", "eval_count")),
    )


def counted(router, **labels):
    return Counter(
        {name: router.metric(f"{name}_tokens_total", **labels) for name in ("prompt", "cached", "generated")}
    )


@pytest.mark.parametrize("server", ["built-in", "GGUF", "command"])
def test_the_counters_equal_the_usage_that_clients_got_through_each_dialect(router, tmp_path, program, server):
    if server == "built-in":
        entry = {"model": str(scripted.build(tmp_path / "model")), "kind": "chat"}
    else:
        file = str(write_gguf(tmp_path / "m.gguf"))
        command = [program("llama-server"), "--port", "${PORT}", "--model", file, "--jinja"]
        entry = {"model": file} if server == "GGUF" else {"command": command}
    router.start(models={"m": entry}, key="secret-admin", spare_workers=0, **KEYS)
    bodies = {
        CHAT: {"messages": HELLO, "max_tokens": 3, "stream_options": {"include_usage": True}},
        "/v1/responses": {"input": "[hello]", "max_output_tokens": 16},
        "/v1/messages": {"messages": HELLO, "max_tokens": 3},
        "/api/chat": {"messages": HELLO, "options": {"num_predict": 3}},
    }
    for name, stream in (("ann", False), ("bob", True)):
        told = Counter()
        for path, body in bodies.items():
            answer = router.client.post(path, json={"model": "m", "stream": stream, **body}, headers=as_key(name))
            told += (own := told_in(answer))
            assert line_of(router, answer).endswith(
                f"prompt={own['prompt']} cached={own['cached']} generated={own['generated']}"
            )
        assert counted(router, key=name) == told and told["generated"] >= 12
    if server == "built-in":
        before = counted(router)
        told = told_in(router.ask("m", messages=HELLO, n=3))
        assert counted(router) - before == told
    before = counted(router)
    router.ask("m", messages=HELLO, max_tokens=3, stream=True).raise_for_status()
    wait_for(lambda: (counted(router) - before)["generated"] == 3)


def test_vectors_and_seconds_of_audio_are_counted(router):
    snapshot(MINILM), snapshot(WHISPER)
    router.start(models={"embed": {"model": MINILM}, "ears": {"model": WHISPER}}, key="secret-ann", **KEYS)
    usage = router.client.post("/v1/embeddings", json={"model": "embed", "input": ["One", "Two words"]}).json()["usage"]
    heard = router.client.post("/v1/audio/transcriptions", data={"model": "ears"}, files={"file": CLIP.read_bytes()})
    with wave.open(str(CLIP)) as clip:
        seconds = clip.getnframes() / clip.getframerate()
    assert f"audio={seconds:.1f}"[:-1] in line_of(router, heard)
    assert router.metric("audio_seconds_total", model="ears", key="ann") == pytest.approx(seconds, abs=0.01)
    assert router.metric("prompt_tokens_total", model="embed", key="ann") == usage["prompt_tokens"]
