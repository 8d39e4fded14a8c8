"""`mlx-swap init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli.terminal import fail, failing_on, say


def init(
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Default ~/.config/mlx-swap/registry.yaml. `-` prints it.")
    ] = None,
    source: Annotated[
        Path | None, Option("--from", metavar="LLAMA_SWAP_FILE", help="Convert a llama-swap config.")
    ] = None,
) -> None:
    """Write a registry of the models on disk. No file is ever overwritten."""
    from router.cli import on_disk, starter
    from router.config import ConfigError, Sources, llama_swap, load
    from router.config.loading import default_registry

    path = file.expanduser() if file else default_registry()
    if os.path.lexists(path) and str(file) != "-":
        fail(f"{path} is there already, and was left as it is. Name another file, or `-` to print the registry.")
    with failing_on(ConfigError):
        if source:
            conversion = llama_swap.convert(source.expanduser())
            text, notes = starter.converted(conversion), conversion.notes
        else:
            config = load(Sources(no_auth=True))
            text, notes = starter.from_disk(config, on_disk.search(config)), []
    for note in notes:
        say(f"not carried over: {note}", err=True)
    if str(file) == "-":
        typer.echo(text.encode(), nl=False)
        return
    _create(path, text)
    name = shlex.quote(str(path))
    say(
        f"wrote {path}\nSee what it would run:  mlx-swap check {name}\nRun it:                 mlx-swap serve -c {name}"
    )


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only its owner may read it, since a registry is where keys go.
        with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as registry:
            registry.write(text)
    except OSError as error:
        fail(f"Can't write {path}: {error.strerror}")
