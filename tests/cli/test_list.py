"""`list` and `rm`."""

import json
import os
import pty

import pytest

from tests.support.hub import fake_model, put_in_cache, write_files
from tests.support.router import standin_command

pytestmark = pytest.mark.slow


@pytest.fixture
def env(hub, tmp_path):
    return hub.env | {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}


def test_list_gives_each_models_kind_size_and_state_without_a_router_or_the_hub(cli, env, hub, tmp_path):
    assert "No model is on disk" in cli("list", env=env).stdout
    for repo_id in ("acme/one", "acme/named"):
        put_in_cache(hub.cache, repo_id, fake_model())
    put_in_cache(hub.cache, "acme/half", {"model-00001-of-00002.safetensors": bytes(5000)})
    put_in_cache(hub.cache, "acme/tokenizer", {"tokenizer.json": b"{}"})
    write_files(tmp_path / ".lmstudio/models/studio/cut", fake_model() | {"model.safetensors": b"<html>"})
    write_files(tmp_path, {".config/mlx-swap/registry.yaml": b"models: {mine: {model: acme/named}, new: {model: a/b}}"})

    rows = json.loads(cli("list", "--json", env=env).stdout)["models"]
    size_bytes = len(fake_model()["model.safetensors"])
    assert [(row["name"], row["kind"], row["size_bytes"], row["state"], row["place"]) for row in rows] == [
        ("mine", "chat", size_bytes, "on disk", "registry"),
        ("new", None, 0, "not downloaded", "registry"),
        ("acme/half", None, 5000, "incomplete", "hub cache"),
        ("acme/one", "chat", size_bytes, "on disk", "hub cache"),
        ("studio/cut", "chat", 6, "unusable", "LM Studio"),
    ]
    assert "studio/cut: " in (shown := cli("list", env=env).stdout) and "is not a safetensors file" in shown
    assert not hub.requests


def test_rm_shows_what_it_will_delete_and_asks(cli, env, hub):
    snapshot, other = (put_in_cache(hub.cache, repo_id, fake_model()) for repo_id in ("acme/one", "acme/two"))
    assert "add --yes" in cli("rm", "one", env=env, status=1).stderr
    for answer, status in ((b"\n", 1), (b"y\n", 0)):
        assert snapshot.exists()
        keyboard, terminal = pty.openpty()
        asking = cli.start("rm", "ONE", env=env, stdin=terminal)
        os.write(keyboard, answer)
        shown, _ = asking.communicate(timeout=120)
        os.close(keyboard)
        os.close(terminal)
        assert asking.returncode == status and f"acme/one: 1 KB in {snapshot.parents[1]}\nDelete it?" in shown
    assert not snapshot.parents[1].exists() and other.exists()


def test_rm_touches_only_the_hub_cache_and_only_one_repo(cli, env, hub, tmp_path):
    outside = write_files(tmp_path / ".lmstudio/models/studio/own", fake_model())
    for repo_id in ("acme/twin", "other/twin"):
        snapshot = put_in_cache(hub.cache, repo_id, fake_model())
    (snapshot / "link").symlink_to(outside)
    (hub.cache / "models--acme--moved").symlink_to(outside)
    for name, cause in [
        ("own", "deletes nothing else"),
        (outside, "deletes nothing else"),
        ("acme/moved", "is a link"),
        ("twin", "could be 'acme/twin' or 'other/twin'"),
        ("acme/twim", "Did you mean 'acme/twin'?"),
    ]:
        assert cause in cli("rm", name, "--yes", env=env, status=1).stderr
    cli("rm", "other/twin", "--yes", env=env)
    assert not snapshot.exists() and len(list(outside.iterdir())) == 3


def test_rm_refuses_a_model_that_any_router_has_loaded(cli, env, hub, router):
    snapshot = put_in_cache(hub.cache, "acme/one", fake_model())
    router.start(env=env, models={"a": {"command": [*standin_command("acme/one")]}})
    router.load("a")
    assert "is loaded" in cli("rm", "acme/one", "--yes", env=env, status=1).stderr and snapshot.exists()
    listed = cli("list", "--json", "-c", router.registry_path, "--url", router.url, env=env).stdout
    assert json.loads(listed)["models"][0]["state"] == "loaded"
    cli("unload", "a", "--url", router.url)
    cli("rm", "acme/one", "--yes", env=env)
    assert not snapshot.exists()
