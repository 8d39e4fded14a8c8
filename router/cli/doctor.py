"""`mlx-swap doctor`."""

from typing import Annotated

import typer
from typer import Option

from router.cli import options
from router.cli.terminal import fail, failing_on, say, table

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def doctor(
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A hub id, a folder, or a name in the registry.")
    ] = SMALL_MODEL,
    config: options.Registry = None,
) -> None:
    """Check that an evicted model's memory comes back on this machine."""
    import asyncio

    from router.cli import fetching, machine, trial, verdict
    from router.config import ConfigError, Sources, load
    from router.errors import ApiError
    from router.models.download import DownloadFailed
    from router.models.locate import Unusable, locate

    with failing_on(ConfigError, ApiError):
        registry = load(Sources(config.expanduser() if config else None, no_auth=True))
        chosen = fetching.choose(registry, model)
    if chosen.entry.url:
        fail(f"{model!r} is a `url` model, which has no process here to measure.")
    mlx = machine.ask_mlx()
    table(list(machine.describe(registry, mlx)))
    say()
    if mlx.error and chosen.builtin:
        fail("FAILED: MLX doesn't run here. It needs macOS on Apple silicon with an arm64 Python, or Linux.")
    try:
        if locate(chosen) is None:
            fetching.fetch(chosen)
        outcome = asyncio.run(trial.run(registry, chosen, say))
    except (Unusable, DownloadFailed, ApiError, ConfigError) as error:
        fail(f"FAILED: {model} could not be tried: {error}")
    say()
    table(list(verdict.figures(outcome)))
    say()
    passed, words = verdict.judge(outcome)
    say(f"{'OK' if passed else 'FAILED'}: {words}")
    if not passed:
        raise typer.Exit(1)
