"""Ollama's own command line, and its pull, against a router and a stand-in for the hub."""

import os
import subprocess

import ollama
import pytest

from tests.dialects.protocols import Clients
from tests.support.hub import HELD_AT_BYTES, Hub
from tests.workers.chat import scripted

pytestmark = pytest.mark.slow

REPO = "acme/tiny"


@pytest.fixture
def hub(tmp_path):
    folder = scripted.build(tmp_path / "model", architectures=["LlamaForCausalLM"])
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    with Hub(tmp_path) as hub:
        hub.publish(REPO, files | {"notes.txt": bytes(2 * HELD_AT_BYTES)})
        yield hub


def test_the_command_line_pulls_runs_lists_shows_and_stops(router, hub, program, tmp_path):
    router.start(env=hub.env, allow_unlisted=["acme/*"], spare_workers=0, discover=False)

    def run(*words, status=0):
        env = {"OLLAMA_HOST": router.url, "HOME": str(tmp_path), "PATH": os.defpath}
        done = subprocess.run(
            [program("ollama"), *words], env=env, input="", capture_output=True, text=True, timeout=120
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    assert REPO not in run("list")
    assert run("run", REPO, "[hello]").strip() == scripted.HELLO
    assert f"{REPO}:latest" in run("list") and f"{REPO}:latest" in run("ps")
    assert "llama" in run("show", REPO)
    run("stop", REPO)
    assert REPO not in run("ps") and router.model(REPO)["state"] == "unloaded"
    assert "mlx-swap rm" in run("rm", REPO, status=1)


def test_a_pull_shows_progress_loads_nothing_and_obeys_the_rules_of_any_download(router, hub):
    client = Clients(router.start(env=hub.env, allow_unlisted=["acme/*"], spare_workers=0, discover=False)).ollama
    with pytest.raises(ollama.ResponseError, match="no model named"):
        client.pull("other/tiny")
    assert not hub.requests
    with pytest.raises(ollama.ResponseError) as caught:
        client.pull("acme/nonesuch")
    assert caught.value.status_code == 404
    hub.hold()
    lines = client.pull(REPO, stream=True)
    assert next(line for line in lines if line.completed).completed < 2 * HELD_AT_BYTES
    hub.release()
    *_, whole, last = lines
    assert (whole.completed, last.status, router.model(REPO)["state"]) == (whole.total, "success", "unloaded")
    assert client.pull(f"{REPO}:latest").status == "success"
