"""`mlx-swap service`."""

import shlex
import subprocess
import time
from typing import Annotated

import typer
from typer import Option

from router.cli import options
from router.cli.client import Client, ClientError, NotRunning, find_router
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
    from router.config import ConfigError, Sources, load

    registry = options.registry_or_default(config)
    with failing_on(ConfigError):
        load(Sources(registry))  # or the service would fail over and over, where nobody is looking
    service = for_this_machine(registry)
    if only_print:
        typer.echo(service.text, nl=False)
        return
    with failing_on(OSError, ClientError):
        if service.path.exists():
            _stop(service)
            if service.path.read_text() != service.text:  # the user may have added variables to it
                say(f"kept the earlier file as {service.path.replace(f'{service.path}.old')}")
        url = find_router(None, registry)
        if _is_taken(url):
            fail(f"Something is already listening at {url}. Stop it, then install the service.")
        service.path.parent.mkdir(parents=True, exist_ok=True)
        service.path.write_text(service.text)
        say(f"wrote {service.path}")
        for command in service.start:
            if (result := _manage(command)).returncode:
                fail(f"`{shlex.join(command)}` failed, so the router is not running: {result.stderr.strip()}")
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
        result = _manage(service.status)
    is_running = result.stdout.strip() == "active" or "state = running" in result.stdout
    say(f"{service.path} is installed, and the router is {'' if is_running else 'not '}running. Its log: {service.log}")
    if not is_running:
        raise typer.Exit(1)


def _installed() -> ServiceFile:
    service = for_this_machine(None)
    if not service.path.exists():
        fail("The service is not installed. `mlx-swap service install` does that.")
    return service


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
    try:
        Client(url, None).status()
    except ClientError as error:
        return not isinstance(error, NotRunning)
    return True
