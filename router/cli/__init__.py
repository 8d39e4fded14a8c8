"""The `mlx-swap` command. Each subcommand imports what it needs when it runs, so that all of them start quickly."""

from typing import Annotated

import typer

from router.cli import check, control, doctor, init, launch, listing, ps, pull, rm, run, serve, service

app = typer.Typer(
    help="One OpenAI-compatible address for more MLX models than fit in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(run.run)
app.command()(launch.launch)
app.command("list")(listing.list_models)
app.command()(rm.rm)
app.command()(init.init)
app.add_typer(service.app, name="service")
app.command(context_settings={"allow_extra_args": True})(serve.serve)
for command in (
    check.check,
    ps.ps,
    control.load,
    control.unload,
    control.forget,
    control.logs,
    pull.pull,
    doctor.doctor,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"mlx-swap {version('mlx-swap')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="mlx-swap")
