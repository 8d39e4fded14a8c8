"""How the `chat` and `vlm` workers start, report, stop and fail."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile

import httpx2
import pytest

from tests.support.models import MINILM, SMOLLM, snapshot
from tests.support.worker import DirectWorker
from tests.workers.chat import scripted
from tests.workers.chat.clients import connect, error_of, goes_idle, user
from tests.workers.chat.scripted import HELLO

pytestmark = pytest.mark.slow

FOREVER = {"messages": user("[forever]"), "max_tokens": 900_000}

# A model's own code. It leaves a mark when it runs, and exits its thread once a file appears.
MODEL_CODE = """
import pathlib
from {package}.models.llama import *
from {package}.models.{layers} import MLP

pathlib.Path({folder!r}, "ran").touch()
call = MLP.__call__

def fragile(self, x):
    if pathlib.Path({folder!r}, "break").exists():
        raise SystemExit("the model broke")
    return call(self, x)

MLP.__call__ = fragile
"""
TOKENIZER_CODE = """
import pathlib
from transformers import PreTrainedTokenizerFast

pathlib.Path({folder!r}, "ran").touch()

class Own(PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture(scope="module", params=["chat", "vlm"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def api(kind, model):
    with connect(kind, model) as clients:
        yield clients


@pytest.fixture(autouse=True)
def own_modules_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


def with_model_code(kind, folder):
    scripted.build(folder, model_file="own.py")
    names = (
        {"package": "mlx_lm", "layers": "llama"}
        if kind == "chat"
        else {"package": "mlx_vlm", "layers": "llama.language"}
    )
    (folder / "own.py").write_text(MODEL_CODE.format(folder=str(folder), **names))
    return folder


def with_tokenizer_code(kind, folder):
    scripted.build(
        folder, tokenizer_config={"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    )
    (folder / "own.py").write_text(TOKENIZER_CODE.format(folder=str(folder)))
    return folder


@contextlib.contextmanager
def under_way(worker, body):
    """A request that the worker has reported progress on, over a connection that closes afterwards."""
    content = json.dumps(body).encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(worker.socket_path)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: w\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        for _ in range(4):  # earlier requests may have left a report or two unread
            worker.expect("progress")
        yield connection


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stream": True},
        {"seed": 1},
        {"messages": user("x" * 500_000)},
        {"messages": user("x" * 500_000), "seed": 1},
    ],
    ids=["whole", "stream", "seeded", "in the prompt", "seeded, in the prompt"],
)
def test_work_is_reported_while_it_runs_and_stops_when_the_client_leaves(api, fields):
    with under_way(api.worker, FOREVER | fields):
        pass
    assert goes_idle(api.worker)
    assert api.say("[hello]") == HELLO


def test_a_request_joins_one_that_is_under_way(api):
    with under_way(api.worker, FOREVER):
        assert api.say("[hello]") == HELLO


def test_one_connection_serves_answers_streams_and_errors(api):
    responses = [api.chat("[hello]"), api.chat("[hello]", stream=True), api.chat("[hello]", n=9), api.chat("[hello]")]
    assert len({id(response.extensions["network_stream"]) for response in responses}) == 1


def test_sigterm_in_the_middle_of_a_stream_exits_cleanly_and_breaks_the_stream(kind, model, capfd):
    with connect(kind, model) as api:
        api.say("[hello]")
        error_of(api.chat("reject"), 400)
        with api.http.stream("POST", "/v1/chat/completions", json=FOREVER | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            assert capfd.readouterr() == ("", ""), "requests, good or bad, aren't logged"
            api.worker.process.terminate()
            with pytest.raises(httpx2.RemoteProtocolError):
                for line in lines:
                    assert "[DONE]" not in line
        assert api.worker.process.wait(10) == 0


@pytest.mark.parametrize("build", [with_model_code, with_tokenizer_code])
def test_a_models_own_code_does_not_run_untrusted(kind, build, tmp_path):
    with DirectWorker() as worker, pytest.raises(RuntimeError, match="trust_remote_code: true"):
        worker.load(kind, build(kind, tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_trusted_tokenizer_runs(kind, tmp_path):
    with connect(kind, with_tokenizer_code(kind, tmp_path), trust_remote_code=True) as api:
        assert api.say("[hello]") == HELLO
    assert (tmp_path / "ran").exists()


def test_a_worker_whose_inference_thread_dies_says_why_and_exits(kind, tmp_path):
    with connect(kind, with_model_code(kind, tmp_path), trust_remote_code=True) as api:
        assert api.say("[hello]") == HELLO
        (tmp_path / "break").touch()
        with contextlib.suppress(httpx2.TransportError):
            assert api.chat("again[hello]").status_code == 500
        assert "the model broke" in api.worker.expect("failed")["message"]
        assert api.worker.process.wait(10) == 1


def test_an_unknown_option_fails_the_load_and_lists_the_known_ones(kind, model):
    with DirectWorker() as worker, pytest.raises(RuntimeError, match=r"unknown option 'kv_bit'.*kv_bits"):
        worker.load(kind, model, options={"kv_bit": 4})


def test_an_unknown_architecture_fails_the_load_by_name(kind, tmp_path):
    with DirectWorker() as worker, pytest.raises(RuntimeError, match="nonesuch not supported"):
        worker.warm((kind, "nonesuch"))
        worker.load(kind, scripted.build(tmp_path, model_type="nonesuch"))


# Stands in for a spare, and lists what a load and a first request import and where they connect.
SPARE = """
import importlib, json, os, socket, sys, threading
from workers.runtime.host import Host
from workers.contract.kinds import KINDS
from workers.contract.protocol import LoadSpec

kind, architecture, path, socket_path, body = sys.argv[1:]
module = importlib.import_module(KINDS[kind].module)
list(module.warm(architecture))
before, reached = set(sys.modules), []

def audit(event, args):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and args[1] != socket_path):
        reached.append(repr(args))

sys.addaudithook(audit)
ours, theirs = socket.socketpair()
threading.Thread(target=module.serve, args=(LoadSpec("m", kind, path, socket_path), Host(theirs)), daemon=True).start()
ours.recv(100)
client = socket.socket(socket.AF_UNIX)
client.connect(socket_path)
route = KINDS[kind].routes[0]
client.sendall(f"POST {route} HTTP/1.1\\r\\nHost: w\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}".encode())
status = client.recv(12).decode()[-3:]
imported = [name for name in set(sys.modules) - before if not name.startswith("encodings.")]
print(json.dumps([status, imported, reached]), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("served_as", "architecture", "repo"),
    [("chat", "llama", SMOLLM), ("vlm", "llama", SMOLLM), ("embedding", "bert", MINILM)],
)
def test_after_warming_a_load_and_a_first_request_import_nothing_and_use_no_network(served_as, architecture, repo):
    body = json.dumps({"messages": user("Hi"), "input": "Hi", "max_tokens": 1})
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = [sys.executable, "-c", SPARE, served_as, architecture, snapshot(repo), f"{folder}/s", body]
        output = subprocess.run(command, stdout=subprocess.PIPE, timeout=120, check=True).stdout
    assert json.loads(output) == ["200", [], []]
