"""The files that start the router at login, and the commands that their managers take."""

import os
import plistlib
import sys
from dataclasses import dataclass
from pathlib import Path

LABEL = "local.mlx-swap"
UNIT = "mlx-swap.service"
LAUNCHD_EXIT_SECONDS = 60  # launchd gives an agent no more, whatever it asks for
SYSTEMD_EXIT_SECONDS = 180


@dataclass(frozen=True)
class ServiceFile:
    path: Path
    text: str
    start: list[list[str]]
    stop: list[str]
    status: list[str]
    log: str  # how to read the log
    variables_path: Path  # where the user gives it variables


def for_this_machine(registry: Path | None = None, variables: dict[str, str] | None = None) -> ServiceFile:
    # This interpreter is right for any install, and -P keeps the working directory off its path.
    command = [sys.executable, "-P", "-m", "router"]
    return (launch_agent if sys.platform == "darwin" else systemd_unit)(command, registry, variables or {})


def launch_agent(command: list[str], registry: Path | None, variables: dict[str, str]) -> ServiceFile:
    path, log = Path.home() / f"Library/LaunchAgents/{LABEL}.plist", Path.home() / "Library/Logs/mlx-swap.log"
    agent = {
        "Label": LABEL,
        # launchd would append to a StandardErrorPath for ever, whereas the router rotates its --log-file.
        "ProgramArguments": [*command, *_serve(registry), "--log-file", str(log)],
        "EnvironmentVariables": variables,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ProcessType": "Interactive",  # any other type has its CPU and I/O throttled, and so would the workers
        "ExitTimeOut": LAUNCHD_EXIT_SECONDS,
        "AbandonProcessGroup": True,  # the guard stops the workers, SIGTERM first: a hard kill can strand wired memory
    }
    domain = f"gui/{os.getuid()}"
    return ServiceFile(
        path,
        plistlib.dumps(agent).decode(),
        start=[["launchctl", "enable", f"{domain}/{LABEL}"], ["launchctl", "bootstrap", domain, str(path)]],
        stop=["launchctl", "bootout", f"{domain}/{LABEL}"],
        status=["launchctl", "print", f"{domain}/{LABEL}"],
        log=str(log),
        variables_path=path,
    )


def systemd_unit(command: list[str], registry: Path | None, variables: dict[str, str]) -> ServiceFile:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    lines = [
        "# Written by `mlx-swap service install`.",
        "[Unit]",
        "Description=mlx-swap, one address for many MLX models",
        "",
        "[Service]",
        "Type=exec",
        f"ExecStart={_command_line([*command, *_serve(registry)])}",
        # The check makes `systemctl reload` fail on a broken file, which the signal alone would not.
        *([f"ExecReload={_command_line([*command, 'check', str(registry)])}"] if registry else []),
        "ExecReload=/bin/kill -HUP $MAINPID",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        "# HF_TOKEN, and the variables that the registry names. The file is optional.",
        "EnvironmentFile=-%E/mlx-swap/environment",
        "Restart=on-failure",
        "RestartSec=5",
        "# SIGTERM goes to the router alone, which drains its workers. The default would signal them mid-request.",
        "KillMode=mixed",
        "# Keep it above shutdown_notice + shutdown_timeout + the longest stop_timeout.",
        f"TimeoutStopSec={SYSTEMD_EXIT_SECONDS}",
        "# The default stops the whole service when the kernel kills one worker for lack of memory.",
        "OOMPolicy=continue",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    systemctl = ["systemctl", "--user"]
    return ServiceFile(
        folder / "systemd/user" / UNIT,
        "\n".join(lines) + "\n",
        start=[[*systemctl, "daemon-reload"], [*systemctl, "enable", "--now", UNIT]],
        stop=[*systemctl, "disable", "--now", UNIT],
        status=[*systemctl, "is-active", UNIT],
        log="journalctl --user -u mlx-swap",
        variables_path=folder / "mlx-swap/environment",
    )


def _serve(registry: Path | None) -> list[str]:
    return ["serve", "--config", str(registry)] if registry else ["serve"]


def _quoted(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(plain, escaped)
    return f'"{word}"'


def _command_line(words: list[str]) -> str:
    """systemd expands variables in the arguments, but not in the program's name."""
    return " ".join([_quoted(words[0]), *(_quoted(word).replace("$", "$$") for word in words[1:])])
