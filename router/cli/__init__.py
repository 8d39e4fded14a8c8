"""The `mlx-swap` command. Only the module of the command that runs is imported, so that each starts quickly."""

import importlib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

# Each command's module and function, in the order of `--help`.
COMMANDS = {
    "run": ("run", "run"),
    "launch": ("launch", "launch"),
    "search": ("show", "search"),
    "show": ("show", "show"),
    "list": ("disk", "list_models"),
    "pull": ("pull", "pull"),
    "rm": ("disk", "rm"),
    "init": ("init", "init"),
    "check": ("check", "check"),
    "serve": ("serve", "serve"),
    "front": ("front", "front"),
    **{name: ("control", name) for name in ("ps", "load", "unload", "forget", "logs")},
    "doctor": ("doctor", "doctor"),
    "service": ("service", "app"),
}


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="One OpenAI-compatible address for more MLX models than fit in memory.",
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module, attribute = COMMANDS[name]
        command = getattr(importlib.import_module(f"router.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # `serve --allowed-origins` takes several values after one flag.
            app.command(name, context_settings={"allow_extra_args": name == "serve"})(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"mlx-swap {version('mlx-swap')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    first = "".join(sys.argv[1:2])
    build_app([first] if first in COMMANDS else [] if first == "--version" else COMMANDS)(prog_name="mlx-swap")
