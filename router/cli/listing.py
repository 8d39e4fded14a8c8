"""`mlx-swap list`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from router.cli import options
from router.cli.terminal import NOTHING, say, size, table


def list_models(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    config: options.RegistryOrDefault = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
) -> None:
    """List the models on disk. No router is needed."""
    from router.cli import inventory, on_disk

    registry = on_disk.read_registry(config)
    rows = inventory.rows(registry, on_disk.search(registry), _states(url, registry.path, api_key))
    if as_json:
        typer.echo(json.dumps({"models": [dataclasses.asdict(row) for row in rows]}, indent=2))
        return
    if not rows:
        say("No model is on disk. Fetch one, as with `mlx-swap pull mlx-community/Qwen3-4B-Instruct-2507-4bit`.")
        return
    cells = [(row.name, row.kind or NOTHING, size(row.size_bytes), row.state, row.place) for row in rows]
    table([("MODEL", "KIND", "SIZE", "STATE", "WHERE"), *cells])
    if problems := [f"{row.name}: {row.problem}" for row in rows if row.problem]:
        say("\n" + "\n".join(problems))


def _states(url: str | None, registry: Path | None, api_key: str | None) -> dict[str, str]:
    """What a router says of each model, if one answers."""
    from router.cli.client import Client, ClientError, find_router

    try:
        status = Client(find_router(url, registry), api_key).status()
    except ClientError as error:
        if url:
            say(str(error), err=True)
        return {}
    return {model["id"]: model["state"] for model in status["models"]}
