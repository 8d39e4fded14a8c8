"""`show` and `search`, the verdict of `pull`, and each form of a name in each command."""

import json
import os
import pty

import pytest

from tests.support.hub import fake_model, put_in_cache, safetensors, write_files
from tests.support.models import MINILM, SMOLLM, WHISPER, snapshot
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.slow


@pytest.fixture
def env(hub, tmp_path):
    return hub.env | {"HOME": str(tmp_path)}


def shown(cli, *arguments, env):
    return json.loads(cli("show", *arguments, "--json", env=env).stdout)


def files_of(repo_id):
    folder = snapshot(repo_id)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("repo_id, kind", [(SMOLLM, "chat"), (WHISPER, "stt"), (MINILM, "embedding")])
def test_show_reads_under_2_mb_and_its_figure_is_the_routers_and_near_the_workers(cli, env, hub, router, repo_id, kind):
    hub.publish(repo_id, files_of(repo_id))
    facts = shown(cli, repo_id, env=env)
    assert (facts["kind"], facts["fits"], facts["downloaded"]) == (kind, True, False)
    assert hub.peeked_bytes < 2 * 10**6 and not hub.transfers() and not hub.cache.exists()
    router.start(models={"m": {"model": repo_id}}, spare_workers=0)
    assert router.model("m")["expected_bytes"] == facts["memory_bytes"]
    router.load("m").raise_for_status()
    assert facts["memory_bytes"] == pytest.approx(router.model("m")["memory_bytes"], rel=0.15)


def test_show_describes_a_model_on_disk_without_the_hub_and_beside_the_pins(cli, hub, tmp_path):
    registry = {
        "memory_budget": "1GB",
        "models": {"pin": {"command": "sleep ${PORT}", "pinned": True, "memory": "450MB"}},
    }
    registry["models"]["m"] = {"model": SMOLLM, "options": {"float32": False}}
    (tmp_path / "r.yaml").write_text(json.dumps(registry))
    snapshot(SMOLLM)
    facts = shown(cli, "m", "-c", "r.yaml", env={"HF_ENDPOINT": hub.env["HF_ENDPOINT"]})
    assert (facts["tool_format"], facts["quantization"]) == ("taught", "BF16")
    token_bytes = 30 * 3 * 64 * 2 * 2
    assert facts["context_tokens"] == int(0.9 * (550 * 10**6 - facts["memory_bytes"]) / token_bytes)
    text = cli("show", "m", "-c", "r.yaml", env={"MLX_SWAP_MEMORY_BUDGET": "800MB"}).stdout
    assert "it doesn't fit: it needs 451 MB, but pinned models (pin) leave 350 MB" in text
    assert not hub.requests


def test_the_licence_and_the_tool_format_are_read_from_a_models_own_files(cli, env, tmp_path):
    card = b"\xef\xbb\xbf---\r\nlicense: 'mit'\r\n---\r\nlicense: none"
    template = b"<tool_call>\n<function={{ name }}>\n<parameter={{ key }}>"
    write_files(tmp_path / "own", fake_model() | {"README.md": card, "chat_template.jinja": template})
    facts = shown(cli, "own", env=env)
    assert (facts["license"], facts["tool_format"]) == ("mit", "qwen3_coder")


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_broken_connection_among_the_questions_about_a_models_files_is_made_again(cli, env, hub, method):
    hub.publish("some/model", fake_model())
    hub.lists_sizes, hub.hang_ups[method, "config.json"] = False, 2
    assert shown(cli, "some/model", env=env)["kind"] == "chat"
    assert hub.hang_ups.total() == 0


def test_a_gated_model_shows_what_the_hub_tells_anyone_as_text(cli, env, hub):
    hub.publish("acme/gated", fake_model())
    hub.gated["acme/gated"], hub.about["acme/gated"] = "its-token", {"cardData": {"license": "own\x1b[2J"}}
    text = cli("show", "acme/gated", env=env).stdout
    assert "own\\x1b[2J" in text and "Accept its terms at huggingface.co/acme/gated" in text
    assert shown(cli, "acme/gated", env=env | {"HF_TOKEN": "its-token"})["fits"]


def test_pull_says_that_a_model_does_not_fit_and_asks_where_it_can(cli, env, hub):
    hub.publish("acme/one", fake_model())
    env |= {"MLX_SWAP_MEMORY_BUDGET": "100MB"}
    keyboard, terminal = pty.openpty()
    asking = cli.start("pull", "acme/one", env=env, stdin=terminal)
    os.write(keyboard, b"n\n")
    _, said = asking.communicate(timeout=120)
    os.close(keyboard)
    os.close(terminal)
    assert asking.returncode == 1 and "but the budget is 100 MB" in said and not hub.transfers()
    assert "warning: acme/one won't run here" in cli("pull", "acme/one", env=env).stderr
    assert "model.safetensors" in hub.transfers()


def test_search_lists_what_can_run_here_with_the_most_used_first(cli, env, hub):
    unknown = {"config.json": b'{"model_type": "unheard_of", "architectures": ["XForCausalLM"]}'}
    repos = {
        "a/tiny-small": (fake_model(), 5),
        "a/tiny-large": (fake_model() | {"model.safetensors": safetensors(bytes(30 * 10**6))}, 70),
        "a/tiny-unknown": (fake_model() | unknown, 900),
        "a/tiny-torch": ({"pytorch_model.bin": b""}, 800),
        "a/tiny-gated": (fake_model(), 6),
        "a/other": (fake_model(), 1000),
    }
    for repo_id, (files, downloads) in repos.items():
        hub.publish(repo_id, files)
        hub.about[repo_id] = {"downloads": downloads}
    hub.gated["a/tiny-gated"] = "its-token"
    env |= {"MLX_SWAP_MEMORY_BUDGET": "170MB"}
    rows = json.loads(cli("search", "TINY", "a/", "--json", env=env).stdout)["models"]
    assert [(row["name"], row["fits"]) for row in rows] == [
        ("a/tiny-large", False),
        ("a/tiny-gated", None),
        ("a/tiny-small", True),
    ]
    lines = cli("search", "tiny", "--limit", 1, env=env).stdout.splitlines()
    assert len(lines) == 2 and lines[1].split()[:4] == ["a/tiny-large", "chat", "30", "MB"] and not hub.transfers()
    hub.refusal = (429, {})
    assert "rate limit" in cli("search", "tiny", env=env, status=1).stderr


@pytest.mark.parametrize(
    "name",
    [
        "acme/tiny-GGUF",
        "acme/tiny-GGUF:q8_0",
        "hf.co/acme/tiny-GGUF:Q8_0",
        "https://huggingface.co/acme/tiny-GGUF/tree/v2",
        "https://huggingface.co/acme/tiny-GGUF/blob/main/tiny-Q8_0.gguf",
        "entry",
    ],
)
def test_each_form_of_a_name_works_in_show_pull_run_and_rm(cli, env, hub, tmp_path, program, name):
    program("llama-server")
    for branch in ("main", "v2"):
        hub.publish("acme/tiny-GGUF", {"tiny-Q8_0.gguf": write_gguf(tmp_path / "t.gguf").read_bytes()}, branch)
    registry = b"models: {entry: {model: 'hf.co/acme/tiny-GGUF:Q8_0', defaults: {max_tokens: 3}}}"
    write_files(tmp_path, {".config/mlx-swap/registry.yaml": registry if name == "entry" else b"models: {}"})
    facts = shown(cli, name, env=env)
    assert (facts["kind"], facts["quantization"], facts["fits"], facts["downloaded"]) == ("chat", "Q8_0", True, False)
    assert "downloaded" in cli("pull", name, env=env).stdout
    assert shown(cli, name, env=env)["downloaded"]
    assert cli("run", name, "Hello", env=env | {"LLAMA_ARG_N_PREDICT": "3"}).stdout.startswith("w")
    assert hub.transfers() == ["tiny-Q8_0.gguf"]
    said = cli("rm", name, "--yes", env=env).stdout
    assert not list(hub.cache.glob("models--*"))
    assert ("'entry' still names it, so a request for that will download it again" in said) == (name == "entry")


def test_what_list_prints_and_a_path_are_names_too(cli, env, hub, tmp_path):
    put_in_cache(hub.cache, "acme/one", fake_model())
    write_files(tmp_path / ".lmstudio/models/studio/own", fake_model())
    write_files(tmp_path / "here", fake_model())
    hub.publish("acme/one", fake_model())
    for name in ("one", "acme/one", "studio/own", "OWN", "here", "./here/", tmp_path / "here"):
        assert shown(cli, name, env=env)["downloaded"]
        assert ("nothing to download" in cli("pull", name, env=env).stdout) == ("one" not in str(name)[-3:])


def test_run_fetches_another_model_for_the_router_that_init_has_set_up(cli, env, hub, router, tmp_path, program):
    program("llama-server")
    hub.publish("acme/tiny-GGUF", {"tiny-Q8_0.gguf": write_gguf(tmp_path / "t.gguf").read_bytes()})
    env |= {"LLAMA_ARG_N_PREDICT": "3"}
    cli("init", router.registry_path, env=env)
    router.start(env=env)
    assert router.ask("acme/tiny-GGUF").status_code == 404 and not hub.requests
    env |= {"MLX_SWAP_PORT": str(router.port)}
    assert cli("run", "hf.co/acme/tiny-GGUF:Q8_0", "Hello", env=env).stdout.startswith("w")
    assert router.model("acme/tiny-GGUF/tiny-Q8_0")["state"] == "ready"
    assert cli("run", "t.gguf", "Hello", env=env).stdout.startswith("w")
