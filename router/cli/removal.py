"""Finding a model's repo in the hub's cache, and deleting it. Nothing outside that cache is touched."""

import os
from pathlib import Path
from typing import NoReturn

from router.cli import on_disk
from router.cli.inventory import disk_bytes
from router.cli.terminal import fail, say, size
from router.config import Config, Model
from router.config.resolved import LATEST
from router.errors import ApiError, did_you_mean
from router.models import hub, in_use, llama_cpp
from router.models.locate import Located, find
from router.models.names import Names


def choose(config: Config, name: str) -> str:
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
            models = [each.model for each in on_disk.search(config) if wanted in _forms(each.model.name, each.group)]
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


def show(config: Config, repo_id: str) -> int:
    """Say what would go, and return its size."""
    folder = hub.repo_folder(repo_id)
    if folder.is_symlink():
        fail(f"{folder} is a link to {os.path.realpath(folder)}, and `rm` deletes nothing outside the hub's cache.")
    size_bytes = disk_bytes(list(folder.rglob("*")))
    versions = list(folder.glob("snapshots/*"))
    say(f"{repo_id}: {size(size_bytes, '0 B')} in {folder}" + (f", {len(versions)} versions" if versions[1:] else ""))
    for path in sorted(folder.glob("snapshots/**/*.gguf")):
        say(f"  {path.name}")
    if users := [name for name, model in config.models.items() if repo_id in _repos(model)]:
        say(f"{config.path} uses it for {', '.join(users)}.")
    return size_bytes


def delete(repo_id: str) -> None:
    """The hub's client does it, since it knows which large files the cache shares with other repos."""
    from huggingface_hub import DeleteCacheStrategy

    folder = hub.repo_folder(repo_id)
    nothing: frozenset[Path] = frozenset()
    parts = dict.fromkeys(("blobs", "refs", "snapshots"), nothing)
    DeleteCacheStrategy(expected_freed_size=0, repos=frozenset([folder]), cache_dir=folder.parent, **parts).execute()
    if folder.exists():  # the client only logs what it can't delete
        raise OSError("some of its files remain. Check who owns them")
    for mark in (*hub.locks_folder(repo_id).glob("*.partial"), *hub.locks_folder(repo_id).glob("*.whole")):
        mark.unlink(missing_ok=True)


def _forms(*names: str | None) -> set[str]:
    return {form.casefold() for name in names if name for form in (name, name.rpartition("/")[2])}


def _repos(model: Model) -> set[str]:
    if model.entry.model and not model.folder:
        return {model.entry.model}
    files = find(llama_cpp.served(model))
    named = in_use.repos_of(files.weights) if isinstance(files, Located) else set()
    return named | in_use.repos_at([f"{model.folder}/"])
