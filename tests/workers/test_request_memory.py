"""Reading a request and holding its answer stay within the charge, on real workers. The test plays the router."""

import http.client
import json
import os
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from websockets.frames import Frame, Opcode

from tests.support.audio import tiny_soprano
from tests.support.models import MINILM, SMOLLM, snapshot
from tests.support.peak import Peak, held_bytes
from tests.workers.audio.checkpoints import tiny_nemotron
from tests.workers.audio.clients import error_of, serving, wait_until
from tests.workers.chat.clients import goes_idle

pytestmark = pytest.mark.slow

MB = 10**6
# For each kind that takes JSON: its route, a small request, and the field that holds its text.
ROUTES = {
    "chat": ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, "prompt"),
    "embedding": ("/v1/embeddings", {"input": "Hi"}, "input"),
    "tts": ("/v1/audio/speech", {"input": "Hi."}, "input"),
}


class Budgeted:
    """A worker that is granted all that it asks for, up to `most_bytes`."""

    def __init__(self, kind, served):
        self.kind, self.served, self.worker, self.pid = kind, served, served.worker, served.worker.process.pid
        self.most_bytes, self.largest_charge = None, 0
        self._asked = {"serial": 0, "bytes": 0}
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self):
        with suppress(OSError, ValueError):
            for message in self.worker.messages:
                if message["op"] in ("want", "rest"):
                    self._asked = message
                    self.limit(self.most_bytes)

    def limit(self, most_bytes):
        self.most_bytes, size = most_bytes, min(self._asked["bytes"], most_bytes or 10**12)
        self.largest_charge = max(self.largest_charge, size)
        terms = {"most_bytes": most_bytes, "coming": False, "make_way": False}
        self.worker.send("allow", serial=self._asked["serial"], bytes=size, **terms)

    def post(self, bulk="null", **fields):
        route, usual, _ = ROUTES[self.kind]
        return self.served.http.post(route, content=json.dumps(usual | fields)[:-1] + f', "metadata": {bulk}}}')

    def reset(self):
        assert goes_idle(self.worker)
        self.limit(None)
        self.largest_charge = 0
        self.resting_bytes = held_bytes(self.pid)
        return self

    def wait_until_it_has_shrunk(self):
        wait_until(lambda: held_bytes(self.pid) < self.resting_bytes + 20 * MB)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Starts each kind when it is first asked for, and has it answer once, which brings its code into memory."""
    folders = {
        "chat": lambda: snapshot(SMOLLM),
        "embedding": lambda: snapshot(MINILM),
        "tts": lambda: tiny_soprano(tmp_path_factory.mktemp("model")),
        "stt": lambda: tiny_nemotron(tmp_path_factory.mktemp("model")),
    }
    started = {}

    def worker(kind):
        if kind not in started:
            spec = {"float32": True, "options": {"batch_size": 512}} if kind == "embedding" else {}
            served = stack.enter_context(serving(kind, folders[kind](), charge_bytes=10**10, **spec))
            started[kind] = Budgeted(kind, served)
            if kind in ROUTES:
                started[kind].post().raise_for_status()
        return started[kind].reset()

    with ExitStack() as stack:
        yield worker


def empty_objects(count):
    return "[" + "{}," * (count - 1) + "{}]"


@pytest.mark.parametrize("kind", ROUTES)
def test_a_body_is_parsed_only_within_the_charge(workers, kind):
    worker = workers(kind)
    worker.limit(worker.resting_bytes + 100 * MB)
    with Peak(worker.pid) as peak:
        assert "at most 2,000,000" in error_of(worker.post(empty_objects(7_000_000)), 413)
        assert "the most that it can get" in error_of(worker.post(empty_objects(900_000)), 507)
        assert "the most that it can get" in error_of(worker.post(json.dumps("a" * 60 * MB)), 507)
    assert peak.bytes < worker.resting_bytes + 20 * MB

    worker.reset()
    with Peak(worker.pid) as peak:
        assert worker.post(empty_objects(900_000)).status_code == 200
    assert worker.resting_bytes + 50 * MB < peak.bytes < worker.largest_charge
    worker.wait_until_it_has_shrunk()


@pytest.mark.parametrize("kind", ROUTES)
def test_refused_requests_leave_a_worker_no_larger(workers, kind):
    worker, text = workers(kind), "word " * 2 * MB
    for _ in range(12):
        assert worker.post(**{ROUTES[kind][2]: text}, truncate=False).status_code == 400
    worker.wait_until_it_has_shrunk()


def test_tokenizing_a_long_text_for_its_vector_is_charged(workers):
    worker, text = workers("embedding"), " " * 20_000 + "a b " * 120_000
    with Peak(worker.pid) as peak:
        assert worker.post(input=text).status_code == 200
    assert worker.resting_bytes + 20 * MB < peak.bytes < worker.largest_charge
    worker.wait_until_it_has_shrunk()
    worker.limit(worker.resting_bytes + 60 * MB)
    assert [worker.post(input=each).status_code for each in (text, "a b")] == [507, 200]


def test_a_form_with_a_huge_list_is_refused_before_it_is_split(workers):
    worker = workers("stt")
    with Peak(worker.pid) as peak:
        response = worker.served.upload("transcriptions", timestamp_granularities="ab," * MB)
    assert "10,000" in error_of(response, 400)
    assert peak.bytes < worker.resting_bytes + 20 * MB


def test_a_message_on_a_socket_is_charged_too_and_the_session_goes_on(workers):
    worker = workers("stt")
    worker.limit(worker.resting_bytes + 100 * MB)
    with worker.served.socket("/v1/realtime") as client, Peak(worker.pid) as peak:
        client.recv()
        for count, code in [(5_000_000, "too_many_values"), (900_000, "insufficient_memory")]:
            client.send(f'{{"type": "session.update", "metadata": {empty_objects(count)}}}')
            assert json.loads(client.recv(timeout=60))["error"]["code"] == code
        client.send('{"type": "session.update"}')
        assert json.loads(client.recv(timeout=60))["type"] == "session.updated"
    assert peak.bytes < worker.most_bytes
    worker.wait_until_it_has_shrunk()


@contextmanager
def unread(worker, head, body=b""):
    """A client that sends a request, and reads nothing."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(worker.worker.socket_path)
        client.sendall(f"{head} HTTP/1.1\r\nHost: w\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        yield client


@pytest.mark.skipif(sys.platform != "linux", reason="it finds a file that has no name")
def test_speech_that_is_not_read_waits_on_disk_and_holds_up_nobody(workers):
    worker = workers("tts")
    fields = {"input": "a\n" * 30, "response_format": "pcm", "speed": 0.25}
    with unread(worker, "POST /v1/audio/speech", json.dumps(fields).encode()) as client:
        client.recv(1, socket.MSG_PEEK)
        assert worker.post().status_code == 200
        on_disk = 0
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                on_disk += link.stat().st_size if os.readlink(link).startswith(worker.worker.folder) else 0
        response = http.client.HTTPResponse(client)
        response.begin()
        assert len(response.read()) == on_disk > 2 * MB


def test_vectors_that_are_not_read_are_not_turned_into_text(workers):
    worker = workers("embedding")
    request = ("POST /v1/embeddings", json.dumps({"input": [""] * 2048}).encode())
    with unread(worker, *request) as first, unread(worker, *request) as second:
        for client in (first, second):
            client.recv(1, socket.MSG_PEEK)
        worker.wait_until_it_has_shrunk()  # as text, they would take 33 MB


def test_a_socket_whose_client_does_not_read_is_not_read_either(workers):
    worker = workers("stt")
    handshake = (
        "GET /v1/realtime HTTP/1.1\r\nHost: w\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )

    def frame(**fields):
        return Frame(Opcode.TEXT, json.dumps({"type": "session.update", **fields}).encode()).serialize(mask=True)

    with socket.socket(socket.AF_UNIX) as client:
        client.connect(worker.worker.socket_path)
        client.sendall(handshake.encode())
        client.recv(1)
        # Each later update is answered with the session, and so with this prompt.
        client.sendall(frame(session={"input_audio_transcription": {"prompt": "a" * 100_000}}))
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            client.sendall(frame() * 500_000)
        assert held_bytes(worker.pid) < worker.resting_bytes + 20 * MB
