"""`mlx-swap check`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.terminal import failing_on, say, table


def check(
    file: Annotated[Path, Argument(metavar="FILE", envvar="MLX_SWAP_CONFIG", help="The registry.")],
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    no_auth: options.NoAuth = False,
) -> None:
    """Check a registry, and print what would run. Nothing is started or downloaded."""
    from router.cli.plan import RegistryReport
    from router.config import ConfigError, Sources, load

    with failing_on(ConfigError):
        plan = RegistryReport(load(Sources(file.expanduser(), no_auth=no_auth)))
    table(list(plan.settings()))
    if plan.config.models:
        say()
        table(list(plan.models()))
    warnings = list(plan.warnings())
    for warning in warnings:
        say(f"warning: {warning}", err=True)
    if warnings and strict:
        raise typer.Exit(1)
