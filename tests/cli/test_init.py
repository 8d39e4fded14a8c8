from pathlib import Path

import pytest

from router.config import Sources, load
from tests.support.hub import fake_model, put_in_cache, write_files

LLAMA_SWAP = Path(__file__).parents[1] / "config/llama-swap.yaml"


@pytest.fixture
def env(hub, tmp_path):
    return hub.env | {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}


def test_it_writes_a_registry_of_what_is_on_disk_and_never_overwrites(cli, env, hub, tmp_path):
    for repo_id in ("acme/3.50", "acme/twin", "other/twin"):
        put_in_cache(hub.cache, repo_id, fake_model())
    put_in_cache(hub.cache, "acme/half", {"config.json": b"{}"})
    write_files(tmp_path / ".lmstudio/models/studio/it's: #1 ${X}", fake_model())
    path = tmp_path / ".config/mlx-swap/registry.yaml"
    assert f"wrote {path}" in cli("init", env=env).stdout and path.stat().st_mode & 0o777 == 0o600
    assert list(load(Sources(path, environ={})).models) == ["3.50", "acme/twin", "other/twin", "it's: #1 ${X}"]
    assert cli("check", path, "--strict", env=env).stdout.count(" chat ") == 4

    path.write_text("mine")
    assert "is there already" in cli("init", env=env, status=1).stderr and path.read_text() == "mine"


def test_with_nothing_on_disk_the_registry_still_loads(cli, env, tmp_path):
    (tmp_path / "printed.yaml").write_text(cli("init", "-", env=env).stdout)
    assert load(Sources(tmp_path / "printed.yaml", environ={})).discover == ()


def test_a_llama_swap_config_is_converted_with_its_secrets_left_in_their_variables(cli, env, tmp_path):
    result = cli("init", "new.yaml", "--from", LLAMA_SWAP, env=env | {"SWAP_KEY": "secret"})
    text = (tmp_path / "new.yaml").read_text()
    assert "not carried over: models.boxed.cmdStop" in result.stderr and "# - models.boxed.cmdStop" in text
    assert "${SWAP_KEY}" in text and "secret" not in text
