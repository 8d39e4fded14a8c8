"""`mlx-swap load`, `unload` and `logs`."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.client import Client, ClientError, Unreachable, find_router
from router.cli.ps import remarks
from router.cli.terminal import duration, failing_on, printable, say

POLL_SECONDS = 0.5

Models = Annotated[list[str], Argument(metavar="MODEL...", help="Names or aliases.")]


def load(
    models: Models, url: options.Url = None, api_key: options.ApiKey = None, config: options.RegistryForAddress = None
) -> None:
    """Load models, and wait until they are ready."""
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)
        _each(client, models, "loaded", client.load)


def unload(
    models: Models,
    force: Annotated[bool, Option("--force", help="Cut running requests instead of waiting for them.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Unload models, and wait until their processes have gone."""
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)
        _each(client, models, "unloaded", lambda name: client.unload(name, force))


def logs(
    model: Annotated[str, Argument(metavar="MODEL", help="A name or alias.")],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing lines as they come.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Print what a model's workers have written."""
    with failing_on(ClientError):
        for line in Client(find_router(url, config), api_key).logs(model, follow):
            say(line)


def _each(client: Client, names: list[str], done: str, act: Callable[[str], object]) -> None:
    """One name's refusal doesn't keep the others from their turn."""
    failed = False
    for name in names:
        began = time.monotonic()
        try:
            with _watching(client, name):
                act(name)
        except Unreachable:
            raise
        except ClientError as error:
            say(str(error), err=True)
            failed = True
        else:
            say(f"{done} {name} in {duration(time.monotonic() - began)}")
    if failed:
        raise typer.Exit(1)


@contextlib.contextmanager
def _watching(client: Client, name: str) -> Iterator[None]:
    """On a terminal, show what the wait is for: a download or a drain can take minutes."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    ended = threading.Event()

    def watch() -> None:
        with contextlib.suppress(ClientError):  # the call that is waited for reports it
            while not ended.wait(POLL_SECONDS):
                for model in client.status()["models"]:
                    if name.casefold() in map(str.casefold, (model["id"], *model["aliases"])):
                        spinner.update(Text(printable(f"{name}: {next(remarks(model), model['state'])}")))

    with Console(stderr=True).status(Text(printable(name))) as spinner:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
