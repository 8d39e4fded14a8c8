"""Three unequal routers behind a real front and HAProxy."""

import gzip
import json
import random
import subprocess
from collections import Counter

import httpx
import pytest
from websockets.sync.client import connect

from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.models import MINILM, WHISPER, snapshot
from tests.support.router import CHAT, MLX_SWAP, clean_environment, cluster, wait_for
from tests.workers.chat import scripted

pytestmark = pytest.mark.slow

ODD = "org/Odd name;del map x\\n"
AUDIO = bytes(range(256)) * 400
KEYS = {"admin_keys": ["admin"], "api_keys": [{"key": "narrow", "models": ["nick", "only*"]}, "plain"]}
HELLO = [{"role": "user", "content": "[hello]"}]


@pytest.fixture(scope="module")
def front(program, tmp_path_factory):
    program("haproxy")
    script = {"model": str(scripted.build(tmp_path_factory.mktemp("scripted"))), "kind": "chat"}
    snapshot(WHISPER), snapshot(MINILM)

    def registry(budget, index, **real):
        def write(router):
            sizes = {"a": 100, "b": 100, "slow": 100, "fresh": 100, ODD: 100, "large": 1500, "vast": 9000}
            models = {name: router.standin(name, memory=f"{size}MB") for name, size in sizes.items()}
            models["slow"] = router.standin("slow", "--start-seconds", 1, memory="100MB", aliases=["nick", "name"])
            models[f"only{index}"] = router.standin(f"only{index}", memory="100MB")
            return {"memory_budget": budget, "models": models | real, **KEYS}

        return write

    registries = [
        registry("350MB", 0),
        registry("1200MB", 1, script=script, embed={"model": MINILM}),
        registry("4GB", 2, script=script, whisper={"model": WHISPER}),
    ]
    with cluster(tmp_path_factory.mktemp("cluster"), *registries, key="admin") as front:
        yield front
        assert "ERROR" not in front.log


def starts(front):
    return Counter(event["name"] for router in front.routers for event in router.events("started"))


def as_key(key):
    return {"Authorization": f"Bearer {key}"}


def carried_by_haproxy(front, send):
    """Once the front has told HAProxy of the model. Returns the answer."""

    def attempt():
        before = front.metric("front_requests_total", through="front")
        answer = send()
        return front.metric("front_requests_total", through="front") == before and answer

    return wait_for(attempt, 10, 0.1)


def test_twenty_first_requests_under_all_of_a_models_names_load_it_once(front, threads):
    names = ["slow", "nick", "name", "SLOW", "nick:latest"] * 4
    assert len({answer.json()["pid"] for answer in threads.map(front.ask, names)}) == 1
    assert starts(front)["slow"] == 1
    for name in names[:5]:
        carried_by_haproxy(front, lambda name=name: front.ask(name))


def test_a_model_goes_only_where_it_is_known_and_fits_and_else_the_507_has_each_machines_figures(front):
    for name, index in (("large", 2), ("only0", 0), ("only1", 1)):
        assert {front.ask(name).headers["X-Machine"] for _ in range(3)} == {front.routers[index].name}
    refusal = front.ask("vast")
    assert refusal.status_code == 507
    for router, budget in zip(front.routers, ("350 MB", "1.2 GB", "4.0 GB"), strict=True):
        assert (
            f"On {router.name}, 'vast' needs 9.0 GB, but the budget is {budget}" in refusal.json()["error"]["message"]
        )
    assert front.ask("made-up").status_code == 404 and front.client.post(CHAT, content=b'{"model": ').status_code == 400


def form(*parts):
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--edge--\r\n"
    return {"content": body, "headers": {"Content-Type": "multipart/form-data; boundary=edge"}}


WAYS = {
    "in JSON after a long prompt": lambda name: {"json": {"messages": [{"content": "x" * 500_000}], "model": name}},
    "in JSON past the buffer": lambda name: {"json": {"input": "x" * 3_000_000, "model": name}},
    "in JSON before more than the buffer": lambda name: {"json": {"model": name, "input": "x" * 3_000_000}},
    "compressed": lambda name: {
        "content": gzip.compress(json.dumps({"model": name}).encode()),
        "headers": {"Content-Encoding": "gzip"},
    },
    "in the query": lambda name: {"params": {"model": name}, "json": {}},
    "in a form": lambda name: {"data": {"model": name}},
    "before a large file": lambda name: {"data": {"model": name}, "files": {"file": AUDIO * 300}},
    "after a large file": lambda name: form(
        b'name="file"; filename="model"\r\n\r\n' + AUDIO * 300, b'name="model"\r\n\r\n' + name.encode()
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_request_reaches_its_model_wherever_it_names_it(front, way):
    for name in ("only1", ODD):
        pid = carried_by_haproxy(front, lambda name=name: front.ask(name)).json()["pid"]
        assert front.client.post("/v1/audio/transcriptions", **WAYS[way](name)).json()["pid"] == pid


def test_streams_sockets_and_upstream_routes_pass(front):
    pid = carried_by_haproxy(front, lambda: front.ask("only0")).json()["pid"]
    with front.stream("only0", chunks=2, hang_after=1) as response:
        assert json.loads(next(response.iter_lines()).removeprefix("data: "))["pid"] == pid
    assert front.client.get("/upstream/only0/props").json()["pid"] == pid
    for path, name in (("/v1/realtime?model=only0", None), ("/v1/audio/transcriptions/realtime", "only0")):
        with connect(f"ws://127.0.0.1:{front.port}{path}", additional_headers=as_key("plain"), proxy=None) as socket:
            if name:
                socket.send(json.dumps({"model": name}))
                socket.recv()
            socket.send(AUDIO)
            assert socket.recv() == AUDIO
            socket.send("describe")
            assert json.loads(socket.recv())["pid"] == pid


def test_each_dialect_answers_and_a_stored_response_is_found_on_its_machine(front):
    post = front.client.post
    assert scripted.HELLO in post("/v1/messages", json={"model": "script", "messages": HELLO, "max_tokens": 9}).text
    assert scripted.HELLO in post("/api/chat", json={"model": "script", "messages": HELLO, "stream": False}).text
    assert scripted.HELLO in post("/chat/completions", json={"model": "script", "messages": HELLO}).text
    for router in front.routers[1:] * 2:
        made = router.client.post("/v1/responses", json={"model": "script", "input": "[hello]"}).json()
        reference = {"type": "item_reference", "id": made["output"][0]["id"]}
        for fields in ({"previous_response_id": made["id"], "input": HELLO}, {"input": [*HELLO, reference, *HELLO]}):
            answer = post("/v1/responses", json={"model": "script", **fields})
            assert (answer.status_code, answer.headers["X-Machine"]) == (200, router.name)


def test_the_listings_are_the_union_and_a_key_sees_only_its_part(front):
    def listed(key, path="/v1/models", field="data", name="id"):
        return [each[name] for each in front.client.get(path, headers=as_key(key)).json()[field]]

    everything = {card["id"] for router in front.routers for card in router.client.get("/v1/models").json()["data"]}
    assert sorted(listed("plain")) == sorted(everything) and listed("plain") == listed("plain")
    assert {"only0:latest", "only2:latest", "embed:latest"} < set(listed("plain", "/api/tags", "models", "name"))
    assert sorted(listed("narrow")) == ["nick", "only0", "only1", "only2"]
    assert sorted(listed("narrow", "/api/status", "models")) == ["only0", "only1", "only2", "slow"]


def test_the_routers_check_each_key_and_a_bad_one_places_nothing(front):
    carried_by_haproxy(front, lambda: front.ask("only1"))
    with httpx.Client(base_url=front.url, trust_env=False) as client:
        for name in ("fresh", "only1"):
            for headers in ({}, as_key("wrong")):
                assert client.post(CHAT, json={"model": name}, headers=headers).status_code == 401
        for path in ("/v1/models", "/api/status", "/api/events", "/metrics", "/api/tags", "/api/logs?model=a"):
            assert client.get(path).status_code == 401
        assert client.post(CHAT, json={"model": "fresh"}, headers=as_key("narrow")).status_code == 404
        assert client.delete("/v1/models?model_name=only1", headers=as_key("plain")).status_code == 403
        foreign = as_key("plain") | {"Origin": "https://example.org"}
        assert client.post(CHAT, json={"model": "only1"}, headers=foreign).status_code == 403
        assert client.get("/health").status_code == client.get("/ui").status_code == 200
    assert not starts(front)["fresh"] and "fresh" not in front.log


def test_the_commands_work_against_it_and_show_the_machine(front):
    def mlx_swap(*arguments):
        command = [MLX_SWAP, *arguments, "--url", front.url, "--api-key", "admin"]
        return subprocess.check_output(command, env=clean_environment(), stdin=subprocess.DEVNULL, text=True)

    name = front.routers[2].name
    assert mlx_swap("load", "only2").startswith(f"loaded only2 on {name}")
    lines = mlx_swap("ps").splitlines()
    assert next(line for line in lines if line.startswith("only2")).endswith(name)
    assert any(line.startswith(f"{name}: up.") and "4.0 GB budget" in line for line in lines)
    assert mlx_swap("unload", "only2").startswith(f"unloaded only2 on {name}")
    assert mlx_swap("run", "script", "[hello]") == f"{scripted.HELLO}\n"
    assert CLIP_WORDS.split()[1] in mlx_swap("run", "whisper", CLIP).lower()


def test_its_metrics_are_valid_and_are_those_that_the_manual_lists(front, program):
    from tests.operations.shipped import ROOT

    text = front.client.get("/metrics").text
    assert subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True).returncode == 0
    manual = (ROOT / "docs/several-machines.md").read_text()
    assert all(f"`{line.split()[2]}`" in manual for line in text.splitlines() if line.startswith("# TYPE"))
    assert front.metric("front_machine_up") == 3


def test_a_thousand_mixed_requests_get_no_refusal(front, threads):
    weights = {"a": 20, "b": 20, "nick": 10, "only0": 10, "only1": 10, "only2": 10, "large": 5, "script": 8, "embed": 7}
    names = random.Random(0).choices(list(weights), list(weights.values()), k=1000)

    def ask(name):
        if name == "embed":
            return front.client.post("/v1/embeddings", json={"model": name, "input": "Hello"}).status_code
        return front.ask(name, messages=HELLO).status_code

    before = front.sent_by_haproxy()
    statuses = threads.map(lambda start: Counter(map(ask, names[start::8])), range(8))
    assert sum(statuses, Counter()) == {200: 1000} and front.sent_by_haproxy() - before > 500
