"""The commands for the models on disk, which need no router: `list`, `pull` and `rm`."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.text import Text
from typer import Argument, Option

from router.cli import options
from router.cli.client import Client, ClientError, find_router
from router.cli.terminal import NOTHING, fail, failing_on, printable, say, size, table
from router.config import Config, ConfigError, Model, Sources, load
from router.config.resolved import HUB_ID, LATEST
from router.config.schema import Entry
from router.errors import ApiError, did_you_mean
from router.models import discovery, llama_cpp, weights
from router.models.discovery import UNFINISHED, Found
from router.models.hub_client import DownloadFailed, DownloadOrder, download
from router.models.locate import Finding, Located, find, why_unusable
from router.models.names import Names, listed_models
from router.models.sources import hub

_ROUTERS_WORDS = {"ready": "loaded", "unloaded": None}


def list_models(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    config: options.RegistryOrDefault = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
) -> None:
    """List the models on disk. No router is needed."""
    registry = _read_registry(config)
    rows = _rows(registry, search(registry), _states(url, registry.path, api_key))
    if as_json:
        typer.echo(json.dumps({"models": [dataclasses.asdict(row) for row in rows]}, indent=2))
        return
    if not rows:
        say("No model is on disk. Fetch one, as with `mlx-swap pull mlx-community/Qwen3-4B-Instruct-2507-4bit`.")
        return
    cells = [(row.name, row.kind or NOTHING, size(row.size_bytes), row.state, row.place) for row in rows]
    table([("MODEL", "KIND", "SIZE", "STATE", "WHERE"), *cells])
    if problems := [f"{row.name}: {row.problem}" for row in rows if row.problem]:
        say("\n" + "\n".join(problems))


def _states(url: str | None, registry: Path | None, api_key: str | None) -> dict[str, str]:
    """What a router says of each model, if one answers."""
    try:
        status = Client(find_router(url, registry), api_key).status()
    except ClientError as error:
        if url:
            say(str(error), err=True)
        return {}
    return {model["id"]: model["state"] for model in status["models"]}


@dataclass(frozen=True)
class Listing:
    name: str
    kind: str | None
    size_bytes: int
    state: str
    place: str
    source: str | None  # what an entry's `model` would be
    problem: str | None


def _rows(config: Config, found: list[Found], states: dict[str, str]) -> list[Listing]:
    listed = listed_models(config)
    names = Names(config, listed.values())
    own = [_row(model, find(model), "registry", states) for model in listed.values() if not model.entry.url]
    others = [_row(each.model, each.files, each.place.label, states) for each in found if not names.name_of(each.model)]
    # A repo with no weights holds only what another model borrows, such as a tokenizer.
    return own + sorted((row for row in others if row.state != "not downloaded"), key=lambda row: row.name.casefold())


def _row(model: Model, files: Finding, place: str, states: dict[str, str]) -> Listing:
    source = str(model.folder) if model.folder else model.entry.model
    kind, problem = model.entry.kind or ("command" if model.entry.command else None), why_unusable(files)
    if isinstance(files, Located):
        kind, size_bytes = files.kind or kind, files.weights.size_bytes
    else:
        size_bytes = _weight_bytes(model)
    if files is None:
        state, problem = ("incomplete", UNFINISHED) if size_bytes else ("not downloaded", None)
    else:
        state = "unusable" if problem else "on disk"
    if state == "on disk" and model.entry.command and not size_bytes:
        state = "installed"  # its program is, and it names no weights
    running = states.get(model.name, "unloaded")
    return Listing(model.name, kind, size_bytes, _ROUTERS_WORDS.get(running, running) or state, place, source, problem)


def _weight_bytes(model: Model) -> int:
    """Of a model that can't run, with what an unfinished download has fetched."""
    try:
        if model.folder:
            return _disk_bytes([model.folder] if model.folder.is_file() else weights.in_folder(model.folder))
        if not model.entry.model:
            return 0
        files = hub.repo_folder(model.entry.model).rglob("*")
        return _disk_bytes([path for path in files if path.suffix in (*weights.SUFFIXES, ".incomplete")])
    except OSError:
        return 0


def _disk_bytes(files: list[Path]) -> int:
    """A file that has several names counts once."""
    stats = [path.stat() for path in files if path.is_file()]
    return sum({(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}.values())


def _read_registry(given: Path | None) -> Config:
    with failing_on(ConfigError):
        return load(Sources(options.registry_or_default(given), no_auth=True))


def search(config: Config) -> list[Found]:
    """`discover` limits what a router's clients see, not the person who owns the disk."""
    found: list[Found] = []
    with Console(stderr=True).status("") as status:
        for place in discovery.places(config):
            status.update(Text(printable(f"Searching {place.folder}")))
            found += discovery.scan(config, place)
    return found


def pull(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Hub ids, or names in the registry. Default: the whole registry."),
    ] = None,
    config: options.Registry = None,
) -> None:
    """Download models, or bring them up to date. No router is needed."""
    if not (models or config):
        fail("Name a model, as in `mlx-swap pull openai/whisper-tiny`, or a registry with --config.")
    with failing_on(ConfigError, ApiError):
        registry = load(Sources(config.expanduser() if config else None, no_auth=True))
        chosen = [choose(registry, name) for name in models] if models else list(registry.models.values())
    failed = False
    for model in {model.name: model for model in chosen}.values():
        try:
            fetch(model)
        except DownloadFailed as error:
            say(f"Downloading {model.entry.model} failed: {error}", err=True)
            failed = True
    if failed:
        raise typer.Exit(1)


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


def rm(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, its last part, or a name in the registry.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask.")] = False,
    config: options.RegistryOrDefault = None,
) -> None:
    """Delete a model from the hub's cache. No router is needed."""
    registry = _read_registry(config)
    repo_id = _repo_named(registry, model)
    try:
        with hub.alone(repo_id):
            pass  # it is let go while the person decides, so that a load meanwhile can take it
        size_bytes = _show_repo(registry, repo_id)
        if not (yes or sys.stdin.isatty()):
            fail("Nothing was deleted. With no terminal to ask in, add --yes.")
        if not (yes or typer.confirm("Delete it?")):
            fail("Nothing was deleted.")
        with hub.alone(repo_id):
            hub.delete(repo_id)
    except BlockingIOError:
        fail(
            f"{repo_id} is loaded, or is being downloaded. Find it with `mlx-swap ps`, and `mlx-swap unload` it first."
        )
    except OSError as error:
        fail(f"Can't delete {hub.repo_folder(repo_id)}: {error}")
    say(f"deleted {repo_id}: {size(size_bytes, '0 B')}")


def _repo_named(config: Config, name: str) -> str:
    cached, names = hub.repo_ids(), Names(config)
    if name in cached:
        return name
    if names.knows(name):
        try:
            models = [names.resolve(name).model]
        except ApiError as error:
            fail(error.message)
        repos = _repos(models[0]) & set(cached)
    else:
        wanted, models = name.casefold().removesuffix(LATEST), []
        repos = {each for each in cached if wanted in _forms(each)}
        if not repos:
            models = [each.model for each in search(config) if wanted in _forms(each.model.name, each.group)]
            repos = {repo_id for model in models for repo_id in _repos(model)} & set(cached)
    if len(repos) > 1:
        fail(f"{name!r} could be {' or '.join(sorted(repos))}. Give the whole id.")
    if not repos:
        _refuse(name, models, cached)
    return min(repos)


def _refuse(name: str, models: list[Model], cached: list[str]) -> NoReturn:
    if folder := next((model.folder for model in models if model.folder), name if os.path.exists(name) else None):
        fail(f"{folder} is not in the hub's cache, and `rm` deletes nothing else.")
    fail(f"{name!r} is not in the hub's cache.{did_you_mean(name, cached)} `mlx-swap list` shows what is.")


def _show_repo(config: Config, repo_id: str) -> int:
    """Say what would go, and return its size."""
    folder = hub.repo_folder(repo_id)
    if folder.is_symlink():
        fail(f"{folder} is a link to {os.path.realpath(folder)}, and `rm` deletes nothing outside the hub's cache.")
    size_bytes = _disk_bytes(list(folder.rglob("*")))
    versions = list(folder.glob("snapshots/*"))
    say(f"{repo_id}: {size(size_bytes, '0 B')} in {folder}" + (f", {len(versions)} versions" if versions[1:] else ""))
    for path in sorted(folder.glob("snapshots/**/*.gguf")):
        say(f"  {path.name}")
    if users := [name for name, model in config.models.items() if repo_id in _repos(model)]:
        say(f"{config.path} uses it for {', '.join(users)}.")
    return size_bytes


def _forms(*names: str | None) -> set[str]:
    return {form.casefold() for name in names if name for form in (name, name.rpartition("/")[2])}


def _repos(model: Model) -> set[str]:
    if model.entry.model and not model.folder:
        return {model.entry.model}
    files = find(llama_cpp.served(model))
    named = hub.repos_of(files.weights) if isinstance(files, Located) else set()
    return named | hub.repos_at([f"{model.folder}/"])
