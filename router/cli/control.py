"""`mlx-swap load`, `unload`, `forget` and `logs`."""

import time
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.client import Client, ClientError, Unreachable, find_router
from router.cli.terminal import duration, failing_on, say
from router.cli.waiting import watching
from router.units import format_size

Models = Annotated[list[str], Argument(metavar="MODEL...", help="Names or aliases.")]


def load(
    models: Models, url: options.Url = None, api_key: options.ApiKey = None, config: options.RegistryForAddress = None
) -> None:
    """Load models, and wait until they are ready."""
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)
        _each(client, models, "loaded", client.load)


def unload(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Names or aliases.")] = None,
    every: Annotated[bool, Option("--all", help="Every model that is loaded or on its way.")] = False,
    force: Annotated[bool, Option("--force", help="Cut running requests, and fail waiting ones.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Unload models, and wait until their processes have gone."""
    if every == bool(models):
        raise typer.BadParameter("name the models, or give --all")
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)

        def unload_one(name: str) -> None:
            try:
                client.unload(name, force)
            except ClientError as error:
                if not (every and error.code == "not_loaded"):  # it left by itself since the list was made
                    raise

        names = models or [model["id"] for model in client.status()["models"] if model["pid"] or model["wished"]]
        if not names:
            say("No model is loaded.")
        _each(client, names, "unloaded", unload_one)


def forget(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A name or alias. Default: every model.")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Delete saved prompts."""
    with failing_on(ClientError):
        deleted = Client(find_router(url, config), api_key).forget(model)
    say(f"deleted {deleted['entries']} saved prompts ({format_size(deleted['bytes'])})")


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
    """One name's refusal doesn't hold up the others."""
    failed = False
    for name in names:
        began = time.monotonic()
        try:
            with watching(client, name):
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
