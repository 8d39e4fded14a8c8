"""What the tests of the proxy and of the guards share: servers to put behind a router, and raw HTTP."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from websockets.sync.client import connect

from tests.support.router import STANDIN, Router, wait_for

SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted.py"))]
SCRIPTED_ENTRY = {"command": [*SCRIPTED, "${PORT}"]}


@contextlib.contextmanager
def shared_router(tmp_path_factory):
    """A router for a whole module, which must log no error of its own."""
    with Router(tmp_path_factory.mktemp("router")) as router:
        yield router
    assert not [line for line in router.log.splitlines() if line[20:].startswith("ERROR")], router.log


@contextlib.contextmanager
def _server(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            connections = psutil.Process(process.pid).net_connections
            yield f"http://127.0.0.1:{wait_for(connections)[0].laddr.port}"
        finally:
            process.kill()


def scripted_server():
    """Yields its address, for a `url` model."""
    return _server([*SCRIPTED, "0"])


def standin_server(router):
    """Yields its address, for a `url` model. Its events have the name `remote`."""
    return _server([sys.executable, STANDIN, "--port", "0", "--name", "remote", "--events", router.events_path])


def impatient_program(folder, silence_seconds):
    """An `mlx-swap` that gives a sign of life after a shorter silence."""
    lines = ["import router.api.client, router.cli", f"router.api.client.SILENCE_SECONDS = {silence_seconds}"]
    (program := folder / "impatient").write_text("\n".join([f"#!{sys.executable}", *lines, "router.cli.main()"]))
    program.chmod(0o700)
    return str(program)


def script(*steps):
    return {"X-Script": json.dumps(steps)}


def head(request_line, headers=(), host="127.0.0.1"):
    pairs = headers.items() if isinstance(headers, dict) else headers
    version = "" if " HTTP/" in request_line else " HTTP/1.1"
    lines = [request_line + version, f"Host: {host}", *(f"{name}: {value}" for name, value in pairs)]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def dial(router, data=b""):
    connection = socket.create_connection(("127.0.0.1", router.port), timeout=60)
    connection.sendall(data)
    return connection


def read_answer(connection, method="GET"):
    """Returns once the head has come."""
    answer = http.client.HTTPResponse(connection, method=method)
    answer.begin()
    return answer


def exchange(router, data):
    """Send these very bytes, and return the answer with its body as `content`."""
    with dial(router, data) as connection, read_answer(connection, data.split()[0].decode()) as answer:
        answer.content = answer.read()
        return answer


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def headers_seen(response):
    """What a stand-in says it was sent."""
    return {name.lower(): value for name, value in response.raise_for_status().json()["headers"]}


def open_socket(router, path, **options):
    options = {"proxy": None, "max_size": None, "open_timeout": 60, "ping_interval": None, **options}
    return connect(f"ws://127.0.0.1:{router.port}{path}", **options)
