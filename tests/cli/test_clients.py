"""ps, load, unload and logs, against a real router."""

import importlib.metadata
import json
import re
import signal
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from router.cli.client import Client, ClientError, find_router
from tests.support.router import is_running, wait_for

pytestmark = pytest.mark.slow

MARKUP = "[bold]x[/red]:smile:"


def row(output, name):
    return next(re.split(r"  +", line) for line in output.splitlines() if line.startswith(f"{name}  "))


def test_the_version_is_the_distributions(cli):
    assert cli("--version").stdout == f"mlx-swap {importlib.metadata.version('mlx-swap')}\n"


def test_a_model_is_loaded_shown_and_unloaded(router, cli):
    models = {"a": router.standin("a", aliases=["first"], idle_ttl="1h"), MARKUP: router.standin("b")}
    router.start(models=models, memory_budget="2GB")
    assert cli("load", "first", "--url", router.url).stdout.startswith("loaded first in ")
    pid = router.model("a")["pid"]

    shown = cli("ps", "--url", router.url).stdout
    assert row(shown, "a")[1:4] == ["command", "ready", str(pid)]
    assert re.fullmatch(r"\d+ MB 0 0 \d+ s (1h|59m)", " ".join(row(shown, "a")[4:]))
    assert row(shown, MARKUP)[2] == "unloaded"
    assert "of a 2.0 GB budget" in shown
    assert json.loads(cli("ps", "--json", "--url", router.url).stdout)["models"][0]["pid"] == pid

    cli("unload", "a", "--url", router.url)
    assert not is_running(pid)
    assert "not loaded" in cli("unload", "a", "--url", router.url, status=1).stderr


def test_a_failure_names_its_cause_and_the_other_models_are_still_loaded(router, cli, tmp_path):
    router.start(models={"whisper": router.standin("a"), "bad": router.standin("b", "--fail-while", tmp_path)})
    result = cli("load", "wisper", "bad", "whisper", "--url", router.url, status=1)
    assert "Did you mean 'whisper'?" in result.stderr and "the weights are corrupt" in result.stderr
    assert router.model("whisper")["state"] == "ready"
    assert "the weights are corrupt" in cli("ps", "--url", router.url).stdout


def test_unload_waits_for_a_running_request_unless_forced(router, cli, threads):
    router.start(models={"a": router.standin("a"), "b": router.standin("b")}, max_resident_models=1)
    running = threads.submit(router.ask, "a", sleep=600)
    router.wait_until("a", in_flight=1)
    patient = cli.start("unload", "a", "--url", router.url)
    router.wait_until("a", state="draining")
    waiting = threads.submit(router.ask, "b")
    router.wait_until("b", queued=1)
    shown = cli("ps", "--url", router.url).stdout
    assert "a: leaving (manual" in shown and re.search(r"b: waited .*no room", shown)
    assert patient.poll() is None

    cli("unload", "a", "--force", "--url", router.url)
    assert (running.result().status_code, waiting.result().status_code, patient.wait(60)) == (503, 200, 0)


def test_logs_are_printed_as_written_and_followed_until_the_router_goes(router, cli):
    router.start(models={"a": router.standin("a")})
    router.ask("a", print_lines=1, print_text=MARKUP + "y" * 300)
    wait_for(lambda: MARKUP in router.log)
    assert cli("logs", "a", "--url", router.url).stdout == f"line 0 {MARKUP}{'y' * 300}\n"

    interrupted, abandoned = (cli.start("logs", "a", "-f", "--url", router.url) for _ in range(2))
    assert MARKUP in interrupted.stdout.readline() and MARKUP in abandoned.stdout.readline()
    router.ask("a", print_lines=1, print_text="später")
    assert interrupted.stdout.readline() == "line 0 später\n"
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(60) == 130 and "Traceback" not in interrupted.stderr.read()
    router.process.kill()
    assert abandoned.wait(60) == 1 and "Has the router stopped?" in abandoned.stderr.read()


def test_the_key_comes_from_the_flag_or_the_environment(router, cli):
    router.start(models={"a": router.standin("a")}, api_keys=["user"], admin_keys=["boss"])
    assert "needs a key" in cli("ps", "--url", router.url, status=1).stderr
    assert "refused the key" in cli("ps", "--url", router.url, "--api-key", "guess", status=1).stderr
    env = {"MLX_SWAP_URL": router.url, "MLX_SWAP_API_KEY": "user"}
    assert "admin_keys" in cli("load", "a", env=env, status=1).stderr
    assert "loaded a" in cli("load", "a", "--api-key", "boss", env=env).stdout


def test_a_command_ignores_proxies_and_imports_nothing_heavy(router, cli, closed_port):
    router.start(models={"a": router.standin("a")})
    proxies = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), f"http://127.0.0.1:{closed_port}")
    env = {**proxies, "no_proxy": "", "NO_PROXY": "", "MLX_SWAP_PORT": str(router.port), "PYTHONPROFILEIMPORTTIME": "1"}
    imported = {line.split("|")[-1].strip() for line in cli("ps", env=env).stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"mlx", "transformers", "huggingface_hub", "aiohttp", "numpy", "router.config"}


@pytest.mark.parametrize("command", [["ps"], ["load", "a", "b"], ["unload", "a"], ["logs", "a", "-f"]])
def test_a_command_says_when_no_router_is_running(cli, closed_port, command):
    url = f"http://127.0.0.1:{closed_port}"
    assert cli(*command, "--url", url, status=1).stderr.count(f"No router is running at {url}") == 1


def test_another_server_on_the_port_is_told_from_a_router(cli):
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "not as mlx-swap does" in cli("ps", "--url", f"127.0.0.1:{server.server_port}", status=1).stderr


def test_the_address_comes_from_the_url_then_variables_then_the_registry(tmp_path, monkeypatch):
    for name in ("MLX_SWAP_HOST", "MLX_SWAP_PORT"):
        monkeypatch.delenv(name, raising=False)
    registry = tmp_path / "registry.yaml"
    registry.write_text("host: 0.0.0.0\nport: 9001\napi_keys: ['${ONLY_THE_ROUTER_HAS_THIS}']\nmisspelt: 1\n")
    assert find_router(None, None) == "http://127.0.0.1:8000"
    assert find_router(None, registry) == "http://127.0.0.1:9001"
    monkeypatch.setenv("MLX_SWAP_HOST", "::")
    assert find_router(None, registry) == "http://[::1]:9001"
    monkeypatch.setenv("MLX_SWAP_PORT", "9002")
    assert find_router(None, registry) == find_router(None, None) == "http://[::1]:9002"
    assert Client(find_router("localhost:9003/v1/", registry), None).url == "http://localhost:9003"


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "http://localhost:port", "http://me:secret@localhost"])
def test_a_malformed_address_is_refused_without_being_repeated(url):
    with pytest.raises(ClientError, match="should look like") as caught:
        Client(url, None)
    assert "secret" not in str(caught.value)
