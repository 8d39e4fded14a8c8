"""`mlx-swap service`: the file that starts a router or a front at login, and its environment."""

import os
import plistlib
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from xml.parsers.expat import ExpatError

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.client import CONNECT_SECONDS, ClientError, url_of
from router.cli.terminal import fail, failing_on, say
from router.config import ConfigError, Sources, document, load
from router.config.loading import KEY_OF_VARIABLE
from router.config.variables import names_in

POLL_SECONDS = 0.2

app = typer.Typer(help="Start the router at login, with launchd or systemd.", no_args_is_help=True)

ROUTER, FRONT = "mlx-swap", "mlx-swap-front"  # one machine may run both
LAUNCHD_EXIT_SECONDS = 60  # launchd gives an agent no more, whatever it asks for
SYSTEMD_EXIT_SECONDS = 180

_PLACES = (
    "PATH",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_ENDPOINT",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "MLX_SWAP_STATE_DIR",
    "OLLAMA_MODELS",
)
_KEY_VARIABLE = "MLX_SWAP_API_KEY"
_ASSIGNMENT = re.compile(r"""^[ \t]*(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2[ \t]*$""", re.MULTILINE)


IsFront = Annotated[bool, Option("--front", help="The front's service, and not the router's.")]


@dataclass(frozen=True)
class ServiceFile:
    path: Path
    text: str
    start: list[list[str]]
    stop: list[str]
    status: list[str]
    log: str  # how to read the log
    variables_path: Path  # where the user gives it variables


@app.command()
def install(
    urls: Annotated[list[str] | None, Argument(metavar="[URL]...", help="With --front: the routers.")] = None,
    is_front: IsFront = False,
    host: Annotated[str | None, Option(help="With --front: the address to listen on.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="With --front: its port.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="With --front: a key of the routers.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="With --front: allow routers without keys.")] = False,
    config: options.RegistryOrDefault = None,
    only_print: Annotated[bool, Option("--print", help="Print the service file, and change nothing.")] = False,
) -> None:
    """Start the router now and at each login, with the default registry if there is one. Or a front."""
    if is_front != bool(urls) or (not is_front and (host or port or api_key or no_auth)):
        raise typer.BadParameter("--front needs the routers' addresses, and a router takes its settings from --config")
    with failing_on(ConfigError, OSError, ClientError):
        # What is broken would have the service fail over and over, where nobody is looking.
        service, written, url = _front(urls, host, port, api_key, no_auth) if urls else _router(config)
        if only_print:
            typer.echo(service.text.encode(), nl=False)
            return
        _clear_the_way(service, url)
        _write(service)
        say(f"wrote {service.path}, with the variables {', '.join(written)}")
        _start(service)
    say(f"The {_noun(is_front)} is starting at {url}, and will at each login. Its log: {service.log}")


def _router(config: Path | None) -> tuple[ServiceFile, dict[str, str], str]:
    registry = options.registry_or_default(config)
    written, environ = _environment(registry, for_this_machine(ROUTER).variables_path)
    settings = load(Sources(registry, environ=environ)).settings
    arguments = ["serve", "--config", str(registry)] if registry else ["serve"]
    return for_this_machine(ROUTER, arguments, written), written, url_of(settings.host, str(settings.port))


def _front(
    urls: list[str], host: str | None, port: int | None, key: str | None, no_auth: bool
) -> tuple[ServiceFile, dict[str, str], str]:
    """The key goes into a variable, since other users can see arguments."""
    from router.cli.front import DEFAULT_HOST, DEFAULT_PORT
    from router.front.server import Options

    host, port, key = host or DEFAULT_HOST, port or DEFAULT_PORT, key or os.environ.get(_KEY_VARIABLE)
    Options(urls, host, port, key, no_auth).check()
    written = {"PATH": os.environ.get("PATH", "")} | ({_KEY_VARIABLE: key} if key else {})
    arguments = ["front", *urls, "--host", host, "--port", str(port), *["--no-auth"] * no_auth]
    return for_this_machine(FRONT, arguments, written), written, url_of(host, str(port))


@app.command()
def uninstall(is_front: IsFront = False) -> None:
    """Stop the router, and no longer start it at login."""
    service = _installed(is_front)
    with failing_on(OSError):
        _stop(service)
        service.path.unlink()
    say(f"removed {service.path}")


@app.command()
def status(is_front: IsFront = False) -> None:
    """Say whether the service is installed and running."""
    service = _installed(is_front)
    with failing_on(OSError):
        is_running = _is_running(service)
    state = "running" if is_running else "not running"
    say(f"{service.path} is installed, and the {_noun(is_front)} is {state}. Its log: {service.log}")
    if not is_running:
        raise typer.Exit(1)


def _noun(is_front: bool) -> str:
    return "front" if is_front else "router"


def _installed(is_front: bool) -> ServiceFile:
    service = for_this_machine(FRONT if is_front else ROUTER)
    if not service.path.exists():
        fail("The service is not installed. `mlx-swap service install` does that.")
    return service


def _clear_the_way(service: ServiceFile, url: str) -> None:
    """Stop an earlier service. If something else has the port, that service is left as it was."""
    is_installed = service.path.exists()
    if was_running := is_installed and _is_running(service):
        _stop(service)
    if _is_taken(url):
        if was_running:
            _start(service)
        fail(f"Something is already listening at {url}. Stop it, then install the service.")
    if is_installed and not was_running:
        _stop(service)  # launchd won't load an agent that it still knows


def _write(service: ServiceFile) -> None:
    if service.path.exists() and service.path.read_bytes() != service.text.encode():  # the user may have edited it
        say(f"kept the earlier file as {service.path.replace(f'{service.path}.old')}")
    service.path.parent.mkdir(parents=True, exist_ok=True)
    service.path.touch(0o600)  # a variable may be a key
    service.path.write_bytes(service.text.encode())


def _is_running(service: ServiceFile) -> bool:
    said = _manage(service.status).stdout
    return said.strip() == "active" or "state = running" in said


def _start(service: ServiceFile) -> None:
    for command in service.start:
        if (result := _manage(command)).returncode:
            fail(f"`{shlex.join(command)}` failed, so the router is not running: {result.stderr.strip()}")


def _manage(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)


def _stop(service: ServiceFile) -> None:
    """launchctl returns before the router has drained, and can't start the service again until it has."""
    _manage(service.stop)
    deadline = time.monotonic() + LAUNCHD_EXIT_SECONDS
    while _manage(service.status).returncode == 0:
        if time.monotonic() > deadline:
            fail(f"`{shlex.join(service.stop)}` did not stop the router.")
        time.sleep(POLL_SECONDS)


def _is_taken(url: str) -> bool:
    address = urlsplit(url)
    try:
        socket.create_connection((address.hostname, address.port or 0), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def for_this_machine(name: str, arguments: Sequence[str] = (), variables: dict[str, str] | None = None) -> ServiceFile:
    # This interpreter is right for any install, and -P keeps the working directory off its path.
    command = [sys.executable, "-P", "-m", "router"]
    return (launch_agent if sys.platform == "darwin" else systemd_unit)(name, command, arguments, variables or {})


def launch_agent(name: str, command: list[str], arguments: Sequence[str], variables: dict[str, str]) -> ServiceFile:
    label = f"local.{name}"
    path, log = Path.home() / f"Library/LaunchAgents/{label}.plist", Path.home() / f"Library/Logs/{name}.log"
    agent = {
        "Label": label,
        # launchd would append to a StandardErrorPath for ever, whereas the router rotates its --log-file.
        "ProgramArguments": [*command, *arguments, "--log-file", str(log)],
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
        start=[["launchctl", "enable", f"{domain}/{label}"], ["launchctl", "bootstrap", domain, str(path)]],
        stop=["launchctl", "bootout", f"{domain}/{label}"],
        status=["launchctl", "print", f"{domain}/{label}"],
        log=str(log),
        variables_path=path,
    )


def systemd_unit(name: str, command: list[str], arguments: Sequence[str], variables: dict[str, str]) -> ServiceFile:
    unit, registry = f"{name}.service", arguments[-1] if "--config" in arguments else None
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    lines = [
        "# Written by `mlx-swap service install`.",
        "[Unit]",
        "Description=mlx-swap, one address for many MLX models",
        "",
        "[Service]",
        "Type=exec",
        f"ExecStart={_command_line([*command, *arguments])}",
        # The check makes `systemctl reload` fail on a broken file, which the signal alone would not.
        *([f"ExecReload={_command_line([*command, 'check', registry])}"] if registry else []),
        "ExecReload=/bin/kill -HUP $MAINPID",
        *(f"Environment={_quoted(f'{key}={value}')}" for key, value in variables.items()),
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
        folder / "systemd/user" / unit,
        "\n".join(lines) + "\n",
        start=[[*systemctl, "daemon-reload"], [*systemctl, "enable", "--now", unit]],
        stop=[*systemctl, "disable", "--now", unit],
        status=[*systemctl, "is-active", unit],
        log=f"journalctl --user -u {name}",
        variables_path=folder / "mlx-swap/environment",
    )


def _quoted(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(plain, escaped)
    return f'"{word}"'


def _command_line(words: list[str]) -> str:
    """systemd expands variables in the arguments, but not in the program's name."""
    return " ".join([_quoted(words[0]), *(_quoted(word).replace("$", "$$") for word in words[1:])])


def _environment(registry: Path | None, own_path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to write into the service's file, and all that it will have. `own_path` holds the user's own.

    A service reads no shell profile, and yet should see the models and settings that the user does.
    """
    named = names_in(document.read(registry).data) if registry else set()
    shells = {name: os.environ[name] for name in (*_PLACES, *KEY_OF_VARIABLE, *sorted(named)) if name in os.environ}
    if own_path.suffix == ".plist":  # it is the file that is about to be replaced
        written = _in_agent(own_path) | shells
        return written, written
    own = _in_environment_file(own_path)
    written = {name: value for name, value in shells.items() if name not in own}
    return written, written | own


def _in_agent(path: Path) -> dict[str, str]:
    try:
        return dict(plistlib.loads(path.read_bytes()).get("EnvironmentVariables", {})) if path.exists() else {}
    except (ValueError, ExpatError) as error:
        raise ConfigError(f"{path}: {error}. Correct the file, or remove it") from error


def _in_environment_file(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    return {name: value for name, _, value in _ASSIGNMENT.findall(text)}
