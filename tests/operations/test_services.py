"""Neither launchd nor systemd runs here. Their files are read, and their commands run as they would run them."""

import os
import plistlib
import shlex
import signal
import subprocess
from collections import defaultdict

import pytest
import yaml

from router.config.schema import Settings
from tests.operations.shipped import CONFIG, edited, free_port, serving
from tests.support.router import CHAT, MLX_SWAP, standin_command, wait_for

PLIST = "launchd/local.mlx-swap.plist"
UNIT = "systemd/mlx-swap.service"
# The default stop_timeout of a 100 GB worker, and the shutdown_notice that HAProxy needs.
LONGEST_SHUTDOWN_SECONDS = Settings().shutdown_timeout + 110 + 5


def read_plist(home):
    return plistlib.loads(edited(PLIST, {"/Users/YOU": str(home)}).encode())


def read_unit(home):
    values = defaultdict(list)
    for line in edited(UNIT, {"%h": str(home)}).splitlines():
        if "=" in line and not line.startswith("#"):
            key, value = line.split("=", 1)
            values[key].append(value)
    return values


def write_registry(home, *names):
    models = {name: {"command": standin_command(name)} for name in names}
    text = yaml.safe_dump({"memory_pressure_threshold": "off", "models": models})
    (home / ".config/mlx-swap/registry.yaml").write_text(text)


@pytest.fixture
def home(tmp_path):
    for folder in (".local/bin", ".config/mlx-swap"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".local/bin/mlx-swap").symlink_to(MLX_SWAP)
    write_registry(tmp_path, "a")
    return tmp_path


def run_service(command, home, path):
    port = free_port()
    return serving(command, port, "/health", env={"HOME": str(home), "PATH": path, "MLX_SWAP_PORT": str(port)}, cwd="/")


def test_launchd_neither_throttles_the_router_nor_kills_it_early(home):
    plist = read_plist(home)
    assert plist["Label"] == (CONFIG / PLIST).stem
    assert plist["ProcessType"] == "Interactive"
    assert plist["ExitTimeOut"] > LONGEST_SHUTDOWN_SECONDS
    assert "/opt/homebrew/bin" in plist["EnvironmentVariables"]["PATH"].split(":")


def test_the_launch_agents_command_finishes_a_stream_after_sigterm_and_is_not_restarted(home):
    plist = read_plist(home)
    with run_service(plist["ProgramArguments"], home, plist["EnvironmentVariables"]["PATH"]) as client:
        with client.stream("POST", CHAT, json={"model": "a", "chunks": 5, "interval": 0.2}) as response:
            client.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert client.process.wait(60) == 0
    assert plist["KeepAlive"] == {"SuccessfulExit": False}


def test_systemd_leaves_the_workers_to_the_router(home):
    unit = read_unit(home)
    assert unit["KillMode"] == ["mixed"]
    assert unit["OOMPolicy"] == ["continue"]
    assert int(*unit["TimeoutStopSec"]) > LONGEST_SHUTDOWN_SECONDS


def test_systemd_accepts_the_unit(program, home):
    path = home / "mlx-swap.service"
    path.write_text(edited(UNIT, {"%h": str(home)}))
    result = subprocess.run([program("systemd-analyze"), "verify", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mlx-swap" not in result.stderr  # an unknown key or value is only a warning


def test_the_units_reload_applies_a_good_registry_and_fails_on_a_broken_one(home):
    unit = read_unit(home)
    path = unit["Environment"][0].removeprefix("PATH=")
    with run_service(shlex.split(*unit["ExecStart"]), home, path) as client:

        def reload():
            lines = (line.replace("$MAINPID", str(client.process.pid)) for line in unit["ExecReload"])
            env = {**os.environ, "HOME": str(home)}
            return all(subprocess.run(shlex.split(line), env=env).returncode == 0 for line in lines)

        write_registry(home, "a", "b")
        assert reload()
        wait_for(lambda: client.get("/v1/models/b").is_success)
        (home / ".config/mlx-swap/registry.yaml").write_text("models: [")
        assert not reload()
        assert client.get("/v1/models/b").is_success
