"""`mlx-swap rm`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.terminal import fail, say, size


def rm(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, its last part, or a name in the registry.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask.")] = False,
    config: options.RegistryOrDefault = None,
) -> None:
    """Delete a model from the hub's cache. No router is needed."""
    from router.cli import on_disk, removal
    from router.models import hub, in_use

    registry = on_disk.read_registry(config)
    repo_id = removal.choose(registry, model)
    try:
        with in_use.alone(repo_id):
            pass  # it is let go while the person decides, so that a load meanwhile can take it
        size_bytes = removal.show(registry, repo_id)
        if not (yes or sys.stdin.isatty()):
            fail("Nothing was deleted. With no terminal to ask in, add --yes.")
        if not (yes or typer.confirm("Delete it?")):
            fail("Nothing was deleted.")
        with in_use.alone(repo_id):
            removal.delete(repo_id)
    except BlockingIOError:
        fail(
            f"{repo_id} is loaded, or is being downloaded. Find it with `mlx-swap ps`, and `mlx-swap unload` it first."
        )
    except OSError as error:
        fail(f"Can't delete {hub.repo_folder(repo_id)}: {error}")
    say(f"deleted {repo_id}: {size(size_bytes, '0 B')}")
