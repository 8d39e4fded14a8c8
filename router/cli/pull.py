"""`mlx-swap pull`: the verdict, and then the download, in this process."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from typer import Argument, Option

from router.cli import naming, options
from router.cli.outlook import Judge
from router.cli.terminal import fail, failing_on, printable, say, size
from router.config import Config, Model
from router.config.hub_names import HubName
from router.errors import ApiError
from router.models import adapters, llama_cpp
from router.models.hub_client import download
from router.models.hub_listing import DownloadFailed, Order
from router.models.locate import Located, find
from router.models.names import listed_models

# It gets why a model won't run here, and raises DownloadFailed to stop.
Objector = Callable[[Model, str], None]


def pull(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help=f"{options.ANY_NAME} Default: the whole registry.")
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask, even if it won't run here.")] = False,
    config: options.RegistryOrDefault = None,
) -> None:
    """Download models, or bring them up to date. No router is needed."""
    registry = naming.read_registry(config)
    if not (models or registry.path):
        fail("Name a model, as in `mlx-swap pull openai/whisper-tiny`, or a registry with --config.")
    with failing_on(ApiError):
        chosen = [naming.choose(registry, name) for name in models] if models else listed_models(registry).values()
    status, failed = naming.status_if_running(None, registry.path, os.environ.get("MLX_SWAP_API_KEY")), False
    for model in {model.name: model for model in chosen}.values():
        try:
            fetch(registry, model, _warn if yes or not sys.stdin.isatty() else _ask, status)
        except DownloadFailed as error:
            say(f"Downloading {model.hub or model.name} failed: {error}", err=True)
            failed = True
    if failed:
        raise typer.Exit(1)


def refuse(model: Model, cause: str) -> None:
    raise DownloadFailed(cause)


def _warn(model: Model, cause: str) -> None:
    say(f"warning: {model.name} won't run here: {cause}", err=True)


def _ask(model: Model, cause: str) -> None:
    _warn(model, cause)
    if not typer.confirm("Download it anyway, as for another machine?", err=True):
        raise DownloadFailed("nothing was downloaded")


def fetch(config: Config, model: Model, object_to: Objector = refuse, status: dict[str, Any] | None = None) -> Model:
    """Returns the model as it will run. Raises DownloadFailed."""
    if model.hub:
        model = _fetch_weights(config, model, object_to, status)
    else:
        source = "on disk" if model.folder else "a command" if model.entry.command else "a url"
        say(f"{model.name} is {source}, so there is nothing to download")
    files = find(model) if model.builtin else None
    if isinstance(files, Located) and files.to_fetch:
        _download(model, Order(files.to_fetch.repo_id, only=files.to_fetch.files))
        say(f"downloaded the tokenizer that {model.name} lacks, from {files.to_fetch.repo_id}")
    for source in adapters.of(model).values():
        if (name := HubName.parse(source)) and not (model.base / source).exists():
            _download(model, Order(name.repo_id, name.revision, is_adapter=True))
            say(f"downloaded the adapter {name}")
    return model


def _fetch_weights(config: Config, model: Model, object_to: Objector, status: dict[str, Any] | None) -> Model:
    outlook = Judge(config, status).on_hub(model)
    seen = outlook.on_hub
    assert seen and model.hub
    if seen.listing.closed:
        raise DownloadFailed(seen.listing.closed)
    title = model.name if model.name == str(model.hub) else f"{model.name} ({model.hub})"
    is_current = not seen.missing_bytes()
    for cause in () if is_current else filter(None, (outlook.objection, seen.why_no_disk())):
        object_to(model, cause)
    if seen.choice and not is_current:
        say(f"chose {seen.choice} for {model.name}. For another, name {model.hub.repo_id}:QUANT")
    _download(model, seen.order)
    say(f"{title} is up to date" if is_current else f"downloaded {title}: {size(seen.size_bytes)}")
    return llama_cpp.served(model)


def _download(model: Model, order: Order) -> None:
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with _leaving_at_once(), progress:
        task = progress.add_task(printable(model.name), total=None)

        def report(done_bytes: int, total_bytes: int) -> None:
            progress.update(task, completed=done_bytes, total=total_bytes)

        download(order, report, token=model.entry.env.get("HF_TOKEN"), endpoint=model.entry.env.get("HF_ENDPOINT"))


@contextlib.contextmanager
def _leaving_at_once() -> Iterator[None]:
    """KeyboardInterrupt would wait for the transfers' threads, which can't be woken from a read."""

    def leave(number: int, _: FrameType | None) -> None:
        Console(stderr=True).show_cursor()
        os.write(2, b"\nInterrupted. The next download goes on from here.\n")
        os._exit(128 + number)

    previous = signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
