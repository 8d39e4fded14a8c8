"""Downloading in the foreground, with a progress bar."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from router.cli.terminal import printable, say, size
from router.config import Config, Model
from router.config.resolved import HUB_ID
from router.config.schema import Entry
from router.errors import ApiError, did_you_mean
from router.models import hub, llama_cpp
from router.models.download import DownloadOrder, download
from router.models.locate import Located, find
from router.models.names import Names, listed_models


def choose(config: Config, name: str) -> Model:
    """`allow_unlisted` limits a router's clients, not the person who owns the cache."""
    names = Names(config, listed_models(config).values())
    if names.knows(name):
        return names.resolve(name).model
    if listed := next((model for model in config.models.values() if model.entry.model == name), None):
        return names.resolve(listed.name).model
    if HUB_ID.fullmatch(name) or os.path.exists(name):
        source = name if HUB_ID.fullmatch(name) else os.path.abspath(name)
        return llama_cpp.served(config.model(name, Entry(model=source), listed=False))
    hint = did_you_mean(name, names.targets) if config.path else " For a name in a registry, add --config FILE."
    where = f"in {config.path}, nor" if config.path else "a folder, nor"
    raise ApiError(404, "model_not_found", f"{name!r} is not {where} a Hugging Face id like 'owner/name'.{hint}")


def fetch(model: Model) -> None:
    """Raises DownloadFailed."""
    entry = model.entry
    if entry.model and not model.folder:
        before = hub.cached_snapshot(entry.model, entry.revision)
        size_bytes = _download(model, DownloadOrder(entry.model, entry.revision, entry.trust_remote_code))
        title = model.name if model.name == entry.model else f"{model.name} ({entry.model})"
        was_current = before == hub.cached_snapshot(entry.model, entry.revision)
        say(f"{title} is up to date" if was_current else f"downloaded {title}: {size(size_bytes)}")
    files = find(model) if entry.model else None
    if isinstance(files, Located) and files.to_fetch:
        _download(model, DownloadOrder(files.to_fetch.repo_id, only=files.to_fetch.files))
        say(f"downloaded the tokenizer that {model.name} lacks, from {files.to_fetch.repo_id}")
    elif model.folder or not entry.model:
        source = "on disk" if model.folder else "a command" if entry.command else "a url"
        say(f"{model.name} is {source}, so there is nothing to download")


def _download(model: Model, order: DownloadOrder) -> float | None:
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with _leaving_at_once(progress), progress:
        task = progress.add_task(printable(model.name), total=None)

        def report(done_bytes: int, total_bytes: int) -> None:
            progress.update(task, completed=done_bytes, total=total_bytes)

        download(order, report, token=model.entry.env.get("HF_TOKEN"), endpoint=model.entry.env.get("HF_ENDPOINT"))
    return progress.tasks[0].total


@contextlib.contextmanager
def _leaving_at_once(progress: Progress) -> Iterator[None]:
    """KeyboardInterrupt would wait for the transfers' threads, which can't be woken from a read."""

    def leave(number: int, _: FrameType | None) -> None:
        if not progress.disable:
            progress.console.show_cursor()
        os.write(2, b"\nInterrupted. The next download goes on from here.\n")
        os._exit(128 + number)

    previous = signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
