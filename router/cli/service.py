"""`mlx-swap service`."""

import shlex
import socket
import subprocess
import time
from typing import Annotated
from urllib.parse import urlsplit

import typer
from typer import Option

from router.cli import options
from router.cli.client import CONNECT_SECONDS, ClientError, url_of
from router.cli.service_files import LAUNCHD_EXIT_SECONDS, ServiceFile, for_this_machine
from router.cli.terminal import fail, failing_on, say

POLL_SECONDS = 0.2

app = typer.Typer(help="Start the router at login, with launchd or systemd.", no_args_is_help=True)


@app.command()
def install(
    config: options.RegistryOrDefault = None,
    only_print: Annotated[bool, Option("--print", help="Print the service file, and change nothing.")] = False,
) -> None:
    """Start the router now and at each login, with the default registry if there is one."""
    from router.cli import service_variables
    from router.config import ConfigError, Sources, load

    registry = options.registry_or_default(config)
    with failing_on(ConfigError, OSError, ClientError):
        written, environ = service_variables.gather(registry, for_this_machine().variables_path)
        # A broken registry would have the service fail over and over, where nobody is looking.
        settings = load(Sources(registry, environ=environ)).settings
        service = for_this_machine(registry, written)
        if only_print:
            typer.echo(service.text.encode(), nl=False)
            return
        url = url_of(settings.host, str(settings.port))
        _clear_the_way(service, url)
        _write(service)
        say(f"wrote {service.path}, with the variables {', '.join(written)}")
        _start(service)
    say(f"The router is starting at {url}, and will at each login. Its log: {service.log}")


@app.command()
def uninstall() -> None:
    """Stop the router, and no longer start it at login."""
    service = _installed()
    with failing_on(OSError):
        _stop(service)
        service.path.unlink()
    say(f"removed {service.path}")


@app.command()
def status() -> None:
    """Say whether the service is installed and running."""
    service = _installed()
    with failing_on(OSError):
        is_running = _is_running(service)
    say(f"{service.path} is installed, and the router is {'' if is_running else 'not '}running. Its log: {service.log}")
    if not is_running:
        raise typer.Exit(1)


def _installed() -> ServiceFile:
    service = for_this_machine()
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
