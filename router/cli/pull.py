"""`mlx-swap pull`."""

from typing import Annotated

import typer
from typer import Argument

from router.cli import options
from router.cli.terminal import fail, failing_on, say


def pull(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Hub ids, or names in the registry. Default: the whole registry."),
    ] = None,
    config: options.Registry = None,
) -> None:
    """Download models, or bring them up to date. No router is needed."""
    from router.cli import fetching
    from router.config import ConfigError, Sources, load
    from router.errors import ApiError
    from router.models.download import DownloadFailed

    if not (models or config):
        fail("Name a model, as in `mlx-swap pull openai/whisper-tiny`, or a registry with --config.")
    with failing_on(ConfigError, ApiError):
        registry = load(Sources(config.expanduser() if config else None, no_auth=True))
        chosen = [fetching.choose(registry, name) for name in models] if models else list(registry.models.values())
    failed = False
    for model in {model.name: model for model in chosen}.values():
        try:
            fetching.fetch(model)
        except DownloadFailed as error:
            say(f"Downloading {model.entry.model} failed: {error}", err=True)
            failed = True
    if failed:
        raise typer.Exit(1)
