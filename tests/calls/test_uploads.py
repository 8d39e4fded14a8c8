"""Large and many bodies: what they cost the router, what they leave behind, and where the limits are."""

import contextlib
import gzip
import hashlib
import json
import os
import resource
import sys
import threading

import psutil
import pytest

from router.calls import body as bodies
from router.calls.decoding import zstd
from router.errors import ApiError
from tests.calls.support import (
    dial,
    error_of,
    exchange,
    head,
    read_answer,
    script,
    scripted_server,
    shared_router,
)
from tests.support.router import CHAT, wait_for

pytestmark = pytest.mark.slow

MB = 10**6
UPLOAD = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
FILE_HEAD = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
MODEL_LAST = b'\r\n--edge\r\nContent-Disposition: form-data; name="model"\r\n\r\necho\r\n--edge--\r\n'


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, scripted_server() as url:
        router.spool = tmp_path_factory.mktemp("spool")
        echo = router.standin("echo", max_concurrency=1, aliases={"voiced": {"voice": "v"}})
        router.start(env={"TMPDIR": str(router.spool)}, models={"echo": echo, "raw": {"url": url}})
        router.ask("echo").raise_for_status()
        yield router


@pytest.fixture(autouse=True)
def _nothing_is_left(shared):
    yield
    wait_for(lambda: not spooled(shared))
    assert not [path for path in shared.spool.iterdir() if path.is_file()]
    shared.wait_until("echo", in_flight=0, queued=0)


def spooled(router):
    """The router's open files in its temporary folder. They have no name, so only Linux can list them."""
    links = []
    for number in os.listdir(folder := f"/proc/{router.process.pid}/fd") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"{folder}/{number}"))
    return [link for link in links if link.startswith(str(router.spool)) and link.endswith("(deleted)")]


@contextlib.contextmanager
def memory_grows_by_less_than(router, limit_bytes):
    process, done = psutil.Process(router.process.pid), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    print(f"the router grew by {(max(samples) - samples[0]) / MB:.1f} MB")
    assert max(samples) - samples[0] < limit_bytes


def upload(megabytes):
    return [FILE_HEAD, *[bytes(range(250)) * 4000] * megabytes, MODEL_LAST]


def test_a_300_mb_upload_with_the_model_last_adds_under_32_mb(shared):
    blocks, digest = upload(300), hashlib.sha256()
    for block in blocks:
        digest.update(block)
    with memory_grows_by_less_than(shared, 32 * MB):
        response = shared.client.post(UPLOAD, content=iter(blocks), headers=FORM)
    assert response.json()["sha256"] == digest.hexdigest()


def test_a_50_mb_json_body_gets_its_defaults_without_being_held_in_memory(shared):
    raw = json.dumps({"image": "A" * 50 * MB, "model": "voiced"}).encode()
    with memory_grows_by_less_than(shared, 32 * MB):
        response = shared.client.post(CHAT, content=raw)
    assert response.json()["sha256"] == hashlib.sha256(raw[:-1] + b', "voice": "v"}').hexdigest()


def test_finding_the_model_among_millions_of_values_takes_no_process_and_holds_up_no_other_body(shared, threads):
    raw = b'{"a": [' + b"{}," * 21 * MB + b'0], "model": "echo"}'
    photo = {"model": "echo", "messages": [{"content": "data:image/jpeg;base64," + "A" * 2 * MB}]}
    processes = {each.pid for each in shared.tree()}
    with memory_grows_by_less_than(shared, 48 * MB):
        dense = threads.submit(shared.client.post, CHAT, content=raw)
        wait_for(lambda: spooled(shared) or sys.platform != "linux")
        photos = 0
        while not dense.done():
            photos += shared.client.post(CHAT, json=photo).is_success
            assert {each.pid for each in shared.tree()} == processes
    assert dense.result().json()["sha256"] == hashlib.sha256(raw).hexdigest() and photos > 2


def test_300_mb_of_queued_json_bodies_stay_bounded_and_all_arrive(shared):
    raw = json.dumps({"model": "echo", "text": "x" * MB}).encode()
    with contextlib.ExitStack() as stack:
        with memory_grows_by_less_than(shared, 150 * MB), shared.stream("echo", chunks=2, hang_after=1):
            request = head(f"POST {CHAT}", {"Content-Length": len(raw)}) + raw
            waiters = []
            for _ in range(30):  # in batches, since a connection's own buffers count while it uploads
                waiters += [stack.enter_context(dial(shared, request)) for _ in range(10)]
                shared.wait_until("echo", queued=len(waiters))
        digests = {json.load(read_answer(waiter))["sha256"] for waiter in waiters}
    assert digests == {hashlib.sha256(raw).hexdigest()}


def test_an_abandoned_upload_reaches_no_worker_and_leaves_nothing(shared):
    asked, left = len(shared.events("request")), shared.metric("requests_total", status="499")
    with dial(shared, head(f"POST {UPLOAD}", FORM | {"Content-Length": 10 * MB}) + b"".join(upload(3)[:-1])):
        wait_for(lambda: sys.platform != "linux" or spooled(shared))
    wait_for(lambda: shared.metric("requests_total", status="499") > left)
    assert len(shared.events("request")) == asked


def test_a_server_that_answers_before_it_has_read_the_upload_is_heard(shared):
    refusal = "HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno"
    headers = script(refusal, {"wait": str(gate := shared.folder / "gate")}) | {"X-Unread": "1"}
    response = shared.client.post("/upstream/raw/x", content=bytes(30 * MB), headers=headers)
    gate.touch()
    assert (response.status_code, response.text) == (413, "no")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can set another process's limits")
def test_a_full_disk_gives_507_with_the_folder_and_spares_small_requests(shared):
    process = psutil.Process(shared.process.pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (2 * MB, before[1]))
    try:
        response = shared.client.post(UPLOAD, content=b"".join(upload(5)), headers=FORM)
        assert shared.ask("echo").status_code == 200
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, before)
    assert (*error_of(response), str(shared.spool) in response.text) == (507, "disk_full", True)
    assert shared.client.post(UPLOAD, content=b"".join(upload(5)), headers=FORM).status_code == 200


def test_a_small_body_stays_in_memory_however_much_others_hold():
    spool = bodies.Spool()
    spool.memory_bytes = bodies.ALL_IN_MEMORY_BYTES
    body = bodies.Body(spool, MB)
    assert [body.append(bytes(bodies.SMALL_BYTES)), body.append(b"x")] == [False, True]


async def test_bodies_on_disk_are_bounded_in_total(monkeypatch):
    monkeypatch.setattr(bodies, "ON_DISK_FLOOR_BYTES", 0)
    spool = bodies.Spool()
    *fitting, last = held = [bodies.Body(spool, 100) for _ in range(bodies.ON_DISK_BODIES + 1)]
    for body in held:
        body.append(bytes(100))
    for body in fitting:
        await body.flush()
    with pytest.raises(ApiError, match="Try again shortly"):
        await last.flush()
    for body in held:
        body.close()
    assert (spool.memory_bytes, spool.disk_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("headers", "start"),
    [
        ({"Content-Length": 10**9 + 1}, b""),
        ({"Content-Length": 10**9 + 1, "Expect": "100-continue"}, b""),
        ({"Content-Length": 64 * MB + 1}, b"{"),
    ],
    ids=["upload", "expect", "json"],
)
def test_a_declared_size_over_the_limit_gets_413_before_the_body_is_sent(shared, headers, start):
    with dial(shared, head(f"POST {CHAT}", headers) + start) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_json_that_decompresses_past_the_limit_gets_413_without_the_memory(shared, name, pack):
    packed = pack(b'{"a": "') + pack(b"a" * 10 * MB) * 100
    with memory_grows_by_less_than(shared, 32 * MB):
        response = shared.client.post(CHAT, content=packed, headers={"Content-Encoding": name})
    assert error_of(response) == (413, "too_large")


@pytest.mark.parametrize("levels", [129, 5000, MB])
def test_json_nested_too_deep_gets_400(shared, levels):
    response = shared.client.post(CHAT, content='{"model":"echo","a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}")
    assert (*error_of(response), "128 levels" in response.text) == (400, "invalid_json", True)


@pytest.mark.parametrize(
    ("request_options", "code"),
    [
        ({"files": [("model", (None, "echo"))] * 1001}, "invalid_form"),
        ({"data": {"model": ["echo"] * 1001}}, "invalid_form"),
        ({"content": b"--edge\r\nX: " + b"x" * 20_000 + b"\r\n\r\n" + MODEL_LAST, "headers": FORM}, "invalid_form"),
        ({"content": MODEL_LAST, "headers": {"Content-Type": "multipart/form-data"}}, "invalid_form"),
        ({"json": {"model": "echo"} | dict.fromkeys(map(str, range(1000)))}, "invalid_json"),
    ],
    ids=["parts", "pairs", "part head", "no boundary", "fields"],
)
def test_a_body_with_too_much_structure_gets_400(shared, request_options, code):
    assert error_of(shared.client.post(UPLOAD, **request_options)) == (400, code)


def test_max_body_size_and_stall_timeout_bound_an_upload_of_unknown_length(router):
    router.start(max_body_size="2MB", stall_timeout=1, models={"echo": router.standin("echo")})
    packed = {"content": gzip.compress(b"".join(upload(3))), "headers": FORM | {"Content-Encoding": "gzip"}}
    assert error_of(router.client.post(UPLOAD, **packed)) == (413, "too_large")
    assert error_of(router.client.post(UPLOAD, content=iter(upload(3)), headers=FORM)) == (413, "too_large")
    assert error_of(router.client.post("/upstream/echo/x", content=iter(upload(3)))) == (413, "too_large")
    assert exchange(router, head(f"POST {CHAT}", {"Transfer-Encoding": "chunked"}) + b"1\r\n{\r\n").status == 408
    assert not router.events("started")
