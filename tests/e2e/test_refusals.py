"""A request that can't succeed evicts nothing, also where the files were whole when the router started."""

import json
import shutil
import sys

import pytest

from tests.support.hub import fake_model, safetensors, write_files
from tests.support.router import CHAT, Router
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.slow

NOVEL = json.dumps({"model_type": "novel", "architectures": ["NovelForCausalLM"]}).encode()
ADAPTER = {"adapter_config.json": b"{}", "adapters.safetensors": safetensors(bytes(8))}


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


# For each model: what happens to its folder after the start, and the cause that its client is given.
FAULTS = {
    "deleted": (lambda folder: (folder / "model.safetensors").unlink(), "has no weight files"),
    "cut": (lambda folder: cut(folder / "model.safetensors"), "cut short"),
    "away": (shutil.rmtree, "is not a folder"),
    "no-config": (lambda folder: (folder / "config.json").unlink(), "lacks config.json"),
    "novel": (lambda folder: (folder / "config.json").write_bytes(NOVEL), "no architecture 'novel'"),
    "option": (lambda folder: None, "unknown option 'max_tokns'"),
    "adapter": (lambda folder: shutil.rmtree(folder.with_name("lora")), "adapter_path"),
    "program": (lambda folder: (folder / "serve").unlink(), "is not a program"),
    "argument": (lambda folder: (folder / "a.gguf").unlink(), "a.gguf, which doesn't exist"),
    "gguf": (lambda folder: cut(folder / "a.gguf"), "cut short"),
}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Router(tmp_path_factory.mktemp("refusals")) as router:
        models = {name: {"model": str(write_files(router.folder / name, fake_model()))} for name in FAULTS}
        models["option"]["options"] = {"max_tokns": 1}
        models["adapter"]["options"] = {"adapter_path": str(write_files(router.folder / "lora", ADAPTER))}
        (router.folder / "program/serve").touch(0o755)
        models["program"] = {"command": "program/serve ${PORT}"}
        for name in ("argument", "gguf"):
            models[name] = {
                "command": [sys.executable, "-m", str(write_gguf(router.folder / name / "a.gguf")), "${PORT}"]
            }
        yield router.start(
            models=models | {"healthy": router.standin("healthy")}, max_resident_models=1, spare_workers=0
        )


@pytest.mark.parametrize("name", FAULTS)
def test_a_healthy_model_stays_for_one_that_could_not_load(started, name):
    pid = started.ask("healthy").json()["pid"]
    spoil, cause = FAULTS[name]
    spoil(started.folder / name)
    answer = started.client.post(CHAT, json={"model": name, "messages": [{"role": "user", "content": "Hello"}]})
    assert answer.status_code >= 400 and cause in answer.json()["error"]["message"]
    assert started.model("healthy")["pid"] == pid and started.model("healthy")["state"] == "ready"
