"""The `mlx-swap` command. Each subcommand imports what it needs when it runs, so that all of them start quickly."""

import typer

from router.cli import serve

app = typer.Typer(
    help="One OpenAI-compatible address for more MLX models than fit in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings={"allow_extra_args": True})(serve.serve)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    app(prog_name="mlx-swap")
