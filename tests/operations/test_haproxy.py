import contextlib
import itertools
import json
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from tests.operations.shipped import edited, serving
from tests.support.router import CHAT, Router, free_port, wait_for

pytestmark = pytest.mark.slow

MODELS = ["a", "b", "c", "d", "e", "org/Model 6"]
TRANSCRIBE = "/v1/audio/transcriptions"
AUDIO = bytes(range(256)) * 400


@contextlib.contextmanager
def three_routers(folder):
    def start(router):
        # A slow start, so that a model's first requests all arrive before any is answered.
        models = {name: router.standin(name, "--start-seconds", 1, memory="100MB") for name in MODELS}
        router.start(models=models, shutdown_notice="5s", api_keys=["key"], key="key")

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        routers = [stack.enter_context(Router(folder / str(index))) for index in range(3)]
        list(threads.map(start, routers))
        yield routers


@contextlib.contextmanager
def haproxy(program, folder, routers):
    port = free_port()
    addresses = {f"192.168.1.1{index + 1}:8000": f"127.0.0.1:{each.port}" for index, each in enumerate(routers)}
    path = folder / "haproxy.cfg"
    path.write_text(edited("haproxy/haproxy.cfg", {"127.0.0.1:8080": f"127.0.0.1:{port}", **addresses}))
    assert "192.168" not in path.read_text()
    with serving([program, "-db", "-f", path], port, "/health") as client:
        client.headers["Authorization"] = "Bearer key"
        yield client


@pytest.fixture(scope="module")
def haproxy_program(program):
    return program("haproxy")


@pytest.fixture(scope="module")
def routers(haproxy_program, tmp_path_factory):
    with three_routers(tmp_path_factory.mktemp("routers")) as routers:
        yield routers


@pytest.fixture(scope="module")
def front(haproxy_program, routers, tmp_path_factory):
    """HAProxy, after each model has had six first requests at once."""
    with haproxy(haproxy_program, tmp_path_factory.mktemp("haproxy"), routers) as client:
        with ThreadPoolExecutor(36) as threads:
            answers = threads.map(lambda name: ask(client, name), sorted(MODELS * 6))
            assert {answer.status_code for answer in answers} == {200}
        yield client


def ask(client, name, **fields):
    return client.post(CHAT, json={"model": name, **fields})


def starts(routers):
    return Counter(event["name"] for router in routers for event in router.events("started"))


def form(*parts):
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--edge--\r\n"
    return {"content": body, "headers": {"Content-Type": "multipart/form-data; boundary=edge"}}


def test_models_spread_evenly_and_each_loads_once_though_its_first_requests_came_together(front, routers):
    assert starts(routers) == dict.fromkeys(MODELS, 1)
    assert [len(router.events("started")) for router in routers] == [2, 2, 2]


FILE_PART = b'name="file"; filename="model"\r\n\r\n' + AUDIO
WAYS = {
    "in JSON after a long prompt": lambda name: {"json": {"messages": [{"content": "x" * 500_000}], "model": name}},
    "in JSON before more than fits the buffer": lambda name: {"json": {"model": name, "input": "x" * 2_000_000}},
    "in JSON that curl calls a form": lambda name: {
        "content": json.dumps({"model": name}),
        "headers": {"Content-Type": "application/x-www-form-urlencoded"},
    },
    "in another case": lambda name: {"json": {"model": name.upper()}},
    "in the query": lambda name: {"params": {"model": name}, "json": {}},
    "in a form": lambda name: {"data": {"model": name}},
    "before a large file": lambda name: {"data": {"model": name}, "files": {"file": AUDIO * 30}},
    "after a small file": lambda name: form(FILE_PART, b'name="model"\r\n\r\n' + name.encode()),
    "in a part with more headers": lambda name: form(b"name=model\r\nContent-Type: text/plain\r\n\r\n" + name.encode()),
    "in the query of an upload": lambda name: {"params": {"model": name}, "files": {"file": AUDIO * 30}},
    "in a header, for a body too long to search": lambda name: {
        "json": {"input": "x" * 2_000_000, "model": name},
        "headers": {"X-Model": name},
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_a_request_reaches_its_models_router_with_the_name(front, routers, way):
    for name in ("a", "org/Model 6"):
        pid = ask(front, name).json()["pid"]
        # Requests whose name isn't found take turns, so one in three would be right by chance.
        assert [front.post(TRANSCRIBE, **WAYS[way](name)).json()["pid"] for _ in range(3)] == [pid] * 3
    assert starts(routers) == dict.fromkeys(MODELS, 1)


def test_loading_and_asking_after_a_model_reach_its_router(front, routers):
    for _ in range(3):
        assert front.post("/v1/models", params={"model_name": "org/Model 6"}).status_code == 200
    assert [front.get("/v1/models/org/Model 6").json()["state"] for _ in range(3)] == ["ready"] * 3
    assert len({front.get("/upstream/b/props").json()["pid"] for _ in range(3)}) == 1
    assert starts(routers) == dict.fromkeys(MODELS, 1)


def test_events_pass_as_they_are_sent(front):
    with front.stream("POST", CHAT, json={"model": "c", "chunks": 2, "hang_after": 1}) as response:
        assert json.loads(next(response.iter_lines()).removeprefix("data: "))["name"] == "c"
    assert ask(front, "c", chunks=3).text.endswith("data: [DONE]\n\n")


def test_a_websocket_reaches_its_models_router(front):
    url = f"ws://127.0.0.1:{front.base_url.port}/v1/realtime?model=d"
    for _ in range(3):
        with connect(url, additional_headers={"Authorization": "Bearer key"}, proxy=None) as socket:
            socket.send(AUDIO)
            assert socket.recv() == AUDIO
            socket.send("describe")
            assert json.loads(socket.recv())["pid"] == ask(front, "d").json()["pid"]


def test_the_routers_still_check_keys_and_bodies(front):
    assert front.post(CHAT, json={"model": "a"}, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert front.post(CHAT, content=b'{"model": ').status_code == 400
    assert ask(front, "made-up").status_code == 404


def test_one_routers_own_pages_are_not_offered(front):
    for path in ("/ui", "/metrics", "/api/status", "/api/prompts"):
        assert "its own address" in front.get(path).json()["error"]["message"]


def test_stopping_a_router_under_traffic_loses_no_request(haproxy_program, tmp_path, threads):
    names, done, served = MODELS[:3], threading.Event(), Counter()

    def keep_asking(front, name):
        for fields in itertools.cycle([{"sleep": 0.05}, {"chunks": 5, "interval": 0.05}]):
            answer = ask(front, name, **fields)
            assert answer.status_code == 200, answer.text
            assert "sleep" in fields or answer.text.endswith("data: [DONE]\n\n")
            served[name] += 1
            if done.is_set():
                return

    with three_routers(tmp_path) as routers, haproxy(haproxy_program, tmp_path, routers) as front:
        try:
            clients = [threads.submit(keep_asking, front, name) for name in names * 2]
            wait_for(lambda: len(served) == 3)
            leaving, *staying = routers
            [moved] = starts([leaving])
            # It outlasts shutdown_notice.
            with front.stream("POST", CHAT, json={"model": moved, "chunks": 14, "interval": 0.5}) as long_stream:
                leaving.process.send_signal(signal.SIGTERM)
                wait_for(lambda: leaving.client.get("/health").status_code == 503)
                assert long_stream.read().endswith(b"data: [DONE]\n\n")
            assert leaving.process.wait(60) == 0
            so_far = served[moved]
            wait_for(lambda: served[moved] > so_far + 4 or any(client.done() for client in clients))
        finally:
            done.set()
        for client in clients:
            client.result()
        assert starts(staying) == dict.fromkeys(names, 1)
