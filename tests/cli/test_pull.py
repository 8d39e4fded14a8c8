import contextlib
import os
import pty
import signal

import pytest

from router.models.sources.hub import cached_snapshot
from tests.support.hub import HELD_AT_BYTES, PROCESSOR_FILES, fake_model, whisper_conversion
from tests.support.models import MINILM
from tests.support.router import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_cache(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))


def test_a_real_model_is_pulled_into_a_cache_that_the_hubs_client_can_use(cli, hub):
    from huggingface_hub import try_to_load_from_cache

    assert cli("pull", MINILM).stdout == f"downloaded {MINILM}: 92 MB\n"
    weights = try_to_load_from_cache(MINILM, "model.safetensors", cache_dir=hub.cache)
    assert weights == str(cached_snapshot(MINILM) / "model.safetensors")


def test_only_what_mlx_reads_is_fetched_and_only_once(cli, hub):
    others = dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "modeling.py", "demo.mp4"], b"unwanted")
    hub.publish("acme/one", fake_model() | others)
    assert cli("pull", "acme/one", env=hub.env).stdout.startswith("downloaded acme/one")
    assert cli("pull", "acme/one", env=hub.env).stdout == "acme/one is up to date\n"
    assert hub.transfers() == ["config.json", "model.safetensors", "tokenizer.json"]


def test_a_registry_is_pulled_by_alias_or_whole_and_a_failure_stops_no_other(cli, hub, tmp_path):
    hub.publish("acme/one", fake_model() | {"modeling.py": b"pass"}, branch="v2")
    hub.publish("acme/gated", fake_model())
    hub.gated["acme/gated"] = "its-token"
    (tmp_path / "registry.yaml").write_text(
        """
        models:
          lost: {model: acme/absent}
          one: {model: acme/one, revision: v2, aliases: [first], trust_remote_code: true}
          gated: {model: acme/gated, env: {HF_TOKEN: its-token}}
          far: {url: 'http://127.0.0.1:9'}
        """
    )
    assert "Did you mean 'first'?" in cli("pull", "frist", "-c", "registry.yaml", env=hub.env, status=1).stderr
    cli("pull", "first", "-c", "registry.yaml", env=hub.env)
    assert (cached_snapshot("acme/one", "v2") / "modeling.py").exists() and not cached_snapshot("acme/gated")

    result = cli("pull", "-c", "registry.yaml", env=hub.env, status=1)
    assert "acme/absent failed: the hub has no such model" in result.stderr
    assert "far is a url, so there is nothing to download" in result.stdout
    assert cached_snapshot("acme/gated")


def test_each_kind_of_failure_says_what_to_do(cli, hub, closed_port):
    hub.publish("acme/gated", fake_model())
    hub.gated["acme/gated"] = "its-token"
    hub.publish("acme/torch", {"pytorch_model.bin": b"x"})
    hub.publish("acme/escape", fake_model() | {"../../../outside.json": b"{}"})
    errors = cli("pull", "acme/gated", "acme/torch", "acme/escape", "acme/torch@v9", env=hub.env, status=1).stderr
    for advice in ("Accept its terms", "no weights for MLX", "could lead outside the cache", "no revision 'v9'. The"):
        assert advice in errors
    assert not hub.transfers() and not list(hub.cache.parent.parent.rglob("outside.json"))
    for refusal, advice in [
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "Set a valid HF_TOKEN"),
        ((429, {}), "rate limit was reached. Wait"),
    ]:
        hub.refusal = refusal
        assert advice in cli("pull", "acme/gated", env=hub.env, status=1).stderr
    offline = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"}
    assert "the hub can't be reached" in cli("pull", "acme/torch", env=offline, status=1).stderr
    assert "Name a model" in cli("pull", env=hub.env, status=1).stderr


def test_a_failed_update_leaves_the_cached_version_in_use(cli, hub):
    old = hub.publish("acme/one", fake_model("1"))
    cli("pull", "acme/one", env=hub.env)
    new = hub.publish("acme/one", fake_model("2"))
    hub.broken.add("model.safetensors")
    cli("pull", "acme/one", env=hub.env, status=1)
    assert cached_snapshot("acme/one").name == old
    hub.broken.clear()
    cli("pull", "acme/one", env=hub.env)
    assert cached_snapshot("acme/one").name == new


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_terminal_shows_a_bar_and_ctrl_c_ends_a_stalled_download(cli, hub, lists_sizes):
    hub.publish("acme/one", fake_model(large=True))
    hub.lists_sizes = lists_sizes
    hub.hold()
    screen, terminal = pty.openpty()
    with contextlib.closing(os.fdopen(screen, "rb", buffering=0)) as screen:
        pulling = cli.start("pull", "acme/one", env=hub.env | {"TERM": "xterm", "COLUMNS": "100"}, stderr=terminal)
        os.close(terminal)
        shown = b""
        while b"10.5/12.5 MB" not in shown:
            shown += screen.read(4096)
        pulling.send_signal(signal.SIGINT)
        assert pulling.wait(60) == 130
    assert cached_snapshot("acme/one") is None

    hub.release()
    cli("pull", "acme/one", env=hub.env)
    assert (cached_snapshot("acme/one") / "model.safetensors").read_bytes() == fake_model(large=True)[
        "model.safetensors"
    ]


@pytest.mark.parametrize("trouble", [None, "spoilt part", "no ranges", "broken again"])
def test_a_file_whose_transfer_failed_goes_on_where_it_stopped(cli, hub, trouble):
    files = fake_model(large=True)
    hub.publish("acme/one", files)
    hub.gated["acme/one"] = "its-token"
    env = hub.env | {"HF_TOKEN": "its-token"}
    hub.hold()
    pulling = cli.start("pull", "acme/one", env=env)
    wait_for(lambda: any(part.stat().st_size >= 10 * 2**20 for part in hub.cache.glob("*/blobs/*.kept.incomplete")))
    hub.broken.add("model.safetensors")
    hub.drop()
    assert pulling.wait(60) == 1
    [part] = hub.cache.rglob("*.incomplete")
    hub.broken.clear()
    hub.requests.clear()
    hub.sends_ranges = trouble != "no ranges"
    if trouble == "spoilt part":
        part.write_bytes(bytes(part.stat().st_size))
    if trouble == "broken again":
        os.truncate(part, 1000)  # so that the rest is long enough to be held
        hub.hold()

    pulling = cli.start("pull", "acme/one", env=env)
    if trouble == "broken again":
        assert hub.holding.wait(60)
        hub.drop()
    assert pulling.wait(60) == 0
    starts = {"no ranges": [], "broken again": [1000, 1000 + HELD_AT_BYTES]}.get(trouble, [10 * 2**20])
    assert hub.resumed_at == starts and hub.transfers() == ["model.safetensors"] * (2 if trouble else 1)
    assert (cached_snapshot("acme/one") / "model.safetensors").read_bytes() == files["model.safetensors"]
    assert not list(hub.cache.rglob("*.incomplete"))


def test_a_whisper_conversion_is_pulled_with_the_processor_that_it_lacks(cli, hub):
    hub.publish("acme/whisper-mlx", whisper_conversion())
    hub.publish("openai/whisper-tiny", {name: name.encode() for name in (*PROCESSOR_FILES, "model.safetensors")})
    assert "from openai/whisper-tiny" in cli("pull", "acme/whisper-mlx", env=hub.env).stdout
    assert hub.transfers() == sorted([*whisper_conversion(), *PROCESSOR_FILES])
    assert cli("pull", "acme/whisper-mlx", env=hub.env).stdout == "acme/whisper-mlx is up to date\n"
