"""Neither launchd nor systemd runs here. Their files are read, and their commands run as they would run them."""

import logging
import os
import plistlib
import shlex
import signal
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
import yaml

from router import logs
from router.cli.service import FRONT, ROUTER, for_this_machine, launch_agent, systemd_unit
from router.config.schema import Settings
from tests.operations.shipped import serving
from tests.support.hub import write_files
from tests.support.router import CHAT, clean_environment, free_port, standin_command, wait_for

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-P", "-m", "router"]
VARIABLES = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
# The default stop_timeout of a 100 GB worker, and the shutdown_notice that HAProxy needs.
LONGEST_SHUTDOWN_SECONDS = Settings().shutdown_timeout + 110 + 5
# Keeps a file for as long as the service is up, and notes each call.
MANAGER = """#!/bin/sh
echo "$@" >> "$HOME/calls"
case "$*" in
  *"enable --now"*|bootstrap*) : > "$HOME/up" ;;
  *disable*|bootout*) /bin/rm -f "$HOME/up" ;;
  *is-active*) [ -e "$HOME/up" ] && echo active ;;
  print*) [ -e "$HOME/up" ] && echo "state = running" ;;
esac
"""
AS_ON_PLATFORM = """
import sys, types
from router.cli import main, service
service.sys = types.SimpleNamespace(platform=sys.argv.pop(1), executable=sys.executable)
main()
"""


def write_registry(path, *names):
    models = {name: {"command": standin_command(name)} for name in names}
    path.write_text(yaml.safe_dump({"memory_pressure_threshold": "off", "models": models}))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return tmp_path


@pytest.fixture
def registry(home):
    write_registry(path := home / 'my "100%" $models.yaml', "a")
    return path


def read_unit(registry):
    values = defaultdict(list)
    for line in systemd_unit(ROUTER, COMMAND, ["serve", "--config", str(registry)], VARIABLES).text.splitlines():
        if "=" in line and not line.startswith("#"):
            key, value = line.split("=", 1)
            values[key].append(value.replace("%%", "%").replace("$$", "$"))
    return values


def run_service(command, home):
    port = free_port()
    return serving(command, port, "/health", env={"HOME": str(home), "MLX_SWAP_PORT": str(port), **VARIABLES}, cwd="/")


def test_the_launch_agent_finishes_a_stream_after_sigterm_and_keeps_a_log_of_its_own(home, registry):
    agent = launch_agent(ROUTER, COMMAND, ["serve", "--config", str(registry)], VARIABLES)
    plist = plistlib.loads(agent.text.encode())
    assert (plist["Label"], plist["ProcessType"]) == (agent.path.stem, "Interactive")
    assert Settings().shutdown_timeout < plist["ExitTimeOut"] <= 60
    assert plist["KeepAlive"] == {"SuccessfulExit": False}
    assert not {"StandardOutPath", "StandardErrorPath"} & plist.keys()
    with run_service(plist["ProgramArguments"], home) as client:
        with client.stream("POST", CHAT, json={"model": "a", "chunks": 5, "interval": 0.2}) as response:
            client.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert client.process.wait(60) == 0
    log = home / "Library/Logs/mlx-swap.log"
    assert "loaded a" in log.read_text()

    registry.write_text("idle_tll: 1\n")
    assert subprocess.run(plist["ProgramArguments"]).returncode == 1
    assert "idle_ttl" in log.read_text()


def test_a_log_file_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "FILE_BYTES", 1000)
    handler = logs.BackgroundHandler(logs.to_file(tmp_path / "log"))
    for number in range(500):
        handler.emit(logging.makeLogRecord({"msg": f"line {number} is 100%s text"}))
    wait_for(lambda: (tmp_path / "log").exists() and "line 499 is 100%s text" in (tmp_path / "log").read_text())
    handler.close()
    assert sorted(path.name for path in tmp_path.iterdir() if path.stat().st_size <= 1000) == ["log", "log.1", "log.2"]


def test_systemd_accepts_the_unit_and_leaves_the_workers_to_the_router(program, home, registry):
    path = home / "mlx-swap.service"
    path.write_text(systemd_unit(ROUTER, COMMAND, ["serve", "--config", str(registry)], VARIABLES).text)
    result = subprocess.run([program("systemd-analyze"), "verify", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mlx-swap" not in result.stderr  # an unknown key or value is only a warning
    unit = read_unit(registry)
    assert (unit["KillMode"], unit["OOMPolicy"]) == (["mixed"], ["continue"])
    assert int(*unit["TimeoutStopSec"]) > LONGEST_SHUTDOWN_SECONDS


def test_the_units_reload_applies_a_good_registry_and_fails_on_a_broken_one(home, registry):
    unit = read_unit(registry)
    with run_service(shlex.split(*unit["ExecStart"]), home) as client:

        def reload():
            lines = (line.replace("$MAINPID", str(client.process.pid)) for line in unit["ExecReload"])
            return all(subprocess.run(shlex.split(line)).returncode == 0 for line in lines)

        write_registry(registry, "a", "b")
        assert reload()
        wait_for(lambda: client.get("/v1/models/b").is_success)
        registry.write_text("models: [")
        assert not reload()
        assert client.get("/v1/models/b").is_success


@pytest.fixture
def service(home):
    """Runs `mlx-swap service` as on a platform, with stand-ins as the only managers on PATH."""
    for name in ("systemctl", "launchctl"):
        (home / name).write_text(MANAGER)
        (home / name).chmod(0o755)
    env = clean_environment() | {"PATH": str(home), "MLX_SWAP_PORT": str(free_port())}

    def service(*arguments, platform=sys.platform, **variables):
        command = [sys.executable, "-c", AS_ON_PLATFORM, platform, "service", *arguments]
        result = subprocess.run(command, env=env | variables, cwd=home, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    return service


def test_it_is_installed_replaced_and_removed_through_its_manager(home, registry, service):
    path = for_this_machine(ROUTER).path
    printed = service("install", "--config", registry.name, "--print")[1]
    assert sys.executable in printed and f"{home}/my " in printed
    assert not path.exists() and not (home / "calls").exists()
    assert service("status") == (1, "The service is not installed. `mlx-swap service install` does that.\n")

    assert service("install", "--config", registry.name)[0] == 0
    assert path.read_text() == printed
    assert "the router is running" in service("status")[1]
    assert "kept the earlier file" in service("install")[1]
    assert path.with_name(f"{path.name}.old").read_text() == printed

    registry.write_text("idle_tll: 1\n")
    assert service("install", "--config", registry.name)[0] == 1
    assert (home / "up").exists()
    assert service("uninstall")[0] == 0
    assert not path.exists() and not (home / "up").exists()


def test_a_front_is_a_service_of_its_own_and_its_key_is_no_argument(home, service, program):
    program("haproxy")
    install = ["install", "--front", "http://one.local:8000", "two.local", "--port", str(free_port())]
    assert service(*install, "--host", "0.0.0.0")[1].startswith("anyone who can reach 0.0.0.0")
    assert service(*install, "--api-key", "secret")[0] == 0 and not for_this_machine(ROUTER).path.exists()
    lines = for_this_machine(FRONT).path.read_text().splitlines()
    assert any("two.local" in line for line in lines)
    assert ["two.local" in line for line in lines if "secret" in line] == [False]
    assert "the front is running" in service("status", "--front")[1]
    assert service("uninstall", "--front")[0] == 0 and not for_this_machine(FRONT).path.exists()


@pytest.mark.parametrize("platform", ["darwin", "linux"])
def test_a_service_that_was_set_up_by_hand_is_replaced_with_its_variables_and_never_lost(home, service, platform):
    by_hand = {"OLD_KEY": "old secret", "HF_TOKEN": "token"}
    registry = "models: {far: {url: 'http://127.0.0.1:9', upstream_model: '${OLD_KEY}', api_key: '${NEW_KEY}'}}"
    files = {".config/mlx-swap/registry.yaml": registry.encode(), "up": b""}
    if platform == "darwin":
        name = "Library/LaunchAgents/local.mlx-swap.plist"
        files[name] = plistlib.dumps({"EnvironmentVariables": by_hand | {"PATH": "/old"}}, fmt=plistlib.FMT_BINARY)
    else:
        name = ".config/systemd/user/mlx-swap.service"
        files[name] = b"[Service]\nExecStart=%h/.local/bin/mlx-swap serve\n"
        files[".config/mlx-swap/environment"] = b'# mine\nOLD_KEY="old secret"\nHF_TOKEN=token\n'
    path = write_files(home, files) / name

    assert "the router is running" in service("status", platform=platform)[1]
    assert service("install", platform=platform)[1].endswith("variable NEW_KEY is not set\n")
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = {"MLX_SWAP_PORT": str(other.getsockname()[1]), "NEW_KEY": "new"}
        assert "already listening" in service("install", platform=platform, **taken)[1]
    assert (home / "up").exists() and path.read_bytes() == files[name]

    status, said = service("install", platform=platform, NEW_KEY="new-secret", UNRELATED="secret")
    assert status == 0 and "NEW_KEY" in said and "secret" not in said
    assert (home / "up").exists() and path.stat().st_mode & 0o777 == 0o600
    text = path.read_text()
    assert "new-secret" in text and "MLX_SWAP_PORT" in text and "UNRELATED" not in text and "/old" not in text
    assert all((value in text) == (platform == "darwin") for value in by_hand.values())
    assert service("uninstall", platform=platform)[0] == 0 and not (home / "up").exists()
