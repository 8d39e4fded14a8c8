"""The commands for the models on disk, which need no router: `list` and `rm`."""

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from router.cli import naming, options
from router.cli.terminal import NOTHING, fail, failing_on, say, size, table
from router.config import Config, Model
from router.config.hub_names import gguf_stem
from router.errors import ApiError, did_you_mean
from router.models import gguf, llama_cpp, quants, weights
from router.models.discovery import UNFINISHED, Found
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
    registry = naming.read_registry(config)
    status = naming.status_if_running(url, registry.path, api_key) or {"models": []}
    rows = _rows(registry, naming.search(registry), {model["id"]: model["state"] for model in status["models"]})
    if as_json:
        typer.echo(json.dumps({"models": [dataclasses.asdict(row) for row in rows]}, indent=2))
        return
    if not rows:
        say("No model is on disk. Find one, as with `mlx-swap search qwen mlx`.")
        return
    cells = [(row.name, row.kind or NOTHING, size(row.size_bytes), row.state, row.place) for row in rows]
    table([("MODEL", "KIND", "SIZE", "STATE", "WHERE"), *cells])
    if problems := [f"{row.name}: {row.problem}" for row in rows if row.problem]:
        say("\n" + "\n".join(problems))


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
    others = [
        dataclasses.replace(_row(each.model, each.files, each.place.label, states), name=name)
        for each in found
        if not names.name_of(each.model)
        for name in (each.model.name, *each.model.entry.aliases)
    ]
    # A repo with no weights holds only what another model borrows, such as a tokenizer.
    return own + sorted((row for row in others if row.state != "not downloaded"), key=lambda row: row.name.casefold())


def _row(model: Model, files: Finding, place: str, states: dict[str, str]) -> Listing:
    source = str(model.folder or model.hub or "") or None
    kind, problem = model.entry.kind or ("command" if model.entry.command and not source else None), why_unusable(files)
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
        if not model.hub:
            return 0
        files = hub.repo_folder(model.hub.repo_id).rglob("*.incomplete" if model.hub.quant else "*")
        return _disk_bytes([path for path in files if path.suffix in (*weights.SUFFIXES, ".incomplete")])
    except OSError:
        return 0


def _disk_bytes(files: list[Path]) -> int:
    """A file that has several names counts once."""
    stats = [path.stat() for path in files if path.is_file()]
    return sum({(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}.values())


def rm(
    model: Annotated[str, Argument(metavar="MODEL", help=options.ANY_NAME)],
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask.")] = False,
    config: options.RegistryOrDefault = None,
) -> None:
    """Delete a model from the hub's cache. No router is needed."""
    registry = naming.read_registry(config)
    with failing_on(ApiError):
        repo_id, files = _to_delete(registry, model)
    title, users = gguf_stem(f"{repo_id}/{files[0]}") if files else repo_id, _users(registry, repo_id, files)
    try:
        with hub.alone(repo_id):
            pass  # it is let go while the person decides, so that a load meanwhile can take it
        size_bytes = _show(title, repo_id, files)
        if users:
            say(f"{registry.path} uses it for {', '.join(users)}.")
        if not (yes or sys.stdin.isatty()):
            fail("Nothing was deleted. With no terminal to ask in, add --yes.")
        if not (yes or typer.confirm("Delete it?")):
            fail("Nothing was deleted.")
        with hub.alone(repo_id):
            hub.delete_files(repo_id, files) if files else hub.delete(repo_id)
    except BlockingIOError:
        fail(
            f"{repo_id} is loaded, or is being downloaded. Find it with `mlx-swap ps`, and `mlx-swap unload` it first."
        )
    except OSError as error:
        fail(f"Can't delete {hub.repo_folder(repo_id)}: {error}")
    say(f"deleted {title}: {size(size_bytes, '0 B')}")
    for name in users:
        fate = "download it again" if registry.models[name].hub else "fail"
        say(f"The entry {name!r} still names it, so a request for that will {fate}. Remove it from {registry.path}.")


def _to_delete(config: Config, name: str) -> tuple[str, list[str]]:
    """The repo, and the files of the one GGUF model that is meant, if the repo has others too."""
    cached = hub.repo_ids()
    if name in cached:
        return name, []
    model = naming.choose(config, name)
    if len(repos := _repos(model) & set(cached)) > 1:
        fail(f"{name!r} could be {' or '.join(sorted(repos))}. Give the whole id.")
    if not repos or (model.hub and model.hub.quant and not model.folder):
        _refuse(name, model, cached)
    paths = hub.gguf_files(repo_id := min(repos))
    ggufs = quants.models(paths)
    own = [shards for shards in ggufs.values() if paths[shards[0]] == model.folder]
    return repo_id, own[0] if own and (len(ggufs) > 1 or hub.cached_snapshot(repo_id)) else []


def _refuse(name: str, model: Model, cached: list[str]) -> NoReturn:
    if model.folder and (gguf.is_ollamas(model.folder) or "manifests" in model.folder.parts):
        fail(f"{name!r} is Ollama's, and `rm` deletes nothing but the hub's cache. Use `ollama rm`.")
    if model.folder:
        fail(f"{model.folder} is not in the hub's cache, and `rm` deletes nothing else.")
    fail(f"{name!r} is not in the hub's cache.{did_you_mean(name, cached)} `mlx-swap list` shows what is.")


def _show(title: str, repo_id: str, files: list[str]) -> int:
    """Say what would go, and return its size."""
    folder = hub.repo_folder(repo_id)
    if folder.is_symlink():
        fail(f"{folder} is a link to {os.path.realpath(folder)}, and `rm` deletes nothing outside the hub's cache.")
    versions = list(folder.glob("snapshots/*"))
    paths = [version / name for version in versions for name in files] if files else list(folder.rglob("*"))
    size_bytes = _disk_bytes(paths)
    say(f"{title}: {size(size_bytes, '0 B')} in {folder}" + (f", {len(versions)} versions" if versions[1:] else ""))
    for path in sorted(path for path in paths if path.suffix == ".gguf" and path.exists()):
        say(f"  {path.name}")
    return size_bytes


def _users(config: Config, repo_id: str, files: list[str]) -> list[str]:
    """The entries that name it."""
    own = {Path(name).name for name in files}
    return [
        name
        for name, model in listed_models(config).items()
        if repo_id in _repos(model) and (not own or own & {Path(word).name for word in model.entry.command or ()})
    ]


def _repos(model: Model) -> set[str]:
    if model.hub:
        return {model.hub.repo_id}
    files = find(llama_cpp.served(model))
    named = hub.repos_of(files.weights) if isinstance(files, Located) else set()
    return named | hub.repos_at([f"{model.folder}/"])
