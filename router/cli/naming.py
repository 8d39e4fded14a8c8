"""Which model a command's argument means. It is the router's own resolver, without its limits on clients."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from router.cli import options
from router.cli.client import Client, ClientError, find_router
from router.cli.terminal import failing_on, printable, say
from router.config import Config, ConfigError, Model, Sources, load
from router.errors import ApiError
from router.models import discovery
from router.models.discovery import Found
from router.models.names import Names, listed_models


def read_registry(given: Path | None) -> Config:
    with failing_on(ConfigError):
        return load(Sources(options.registry_or_default(given), no_auth=True))


def status_if_running(url: str | None, registry: Path | None, api_key: str | None) -> dict[str, Any] | None:
    try:
        return Client(find_router(url, registry), api_key).status()
    except ClientError as error:
        if url:
            say(str(error), err=True)
        return None


def search(config: Config) -> list[Found]:
    found: list[Found] = []
    with Console(stderr=True).status("") as status:
        for place in discovery.places(config):
            status.update(Text(printable(f"Searching {place.folder}")))
            found += discovery.scan(config, place)
    return found


def choose(config: Config, name: str) -> Model:
    """Raises ApiError."""
    everything = {"allow_unlisted": ("*",), "discover": config.settings.discover or True}
    config = dataclasses.replace(config, settings=config.settings.model_copy(update=everything))
    names = Names(config, listed_models(config).values())
    if not names.knows(name):
        if os.path.exists(path := os.path.expanduser(name)):
            name = os.path.abspath(path)
        names.take_discovered(search(config), with_unusable=True)
    try:
        return names.resolve(name).model
    except ApiError as error:
        error.message = error.message.replace("GET /v1/models lists", "`mlx-swap list` lists")
        raise
