"""Hugging Face's cache, read by its documented layout, so that a cached model costs no import and no network call."""

import contextlib
import fcntl
import os
from pathlib import Path

from router.models import weights


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def _repo_folder(repo_id: str) -> str:
    return "models--" + repo_id.replace("/", "--")


def _locks(repo_id: str) -> Path:
    return cache_folder() / ".locks" / _repo_folder(repo_id)


def partial_mark(repo_id: str, commit: str) -> Path:
    """A file that exists while a download is unfinished."""
    return _locks(repo_id) / f"mlx-swap.{commit}.partial"


def cached_snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """The model's folder, if it is all there."""
    repo = cache_folder() / _repo_folder(repo_id)
    ref = repo / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    if not commit or not (folder := repo / "snapshots" / commit).is_dir():
        return None
    unfinished = partial_mark(repo_id, commit).exists()
    return folder if not unfinished and weights.in_folder(folder) and not weights.missing_shards(folder) else None


def point_to(repo_id: str, revision: str | None, commit: str) -> None:
    """Make a branch or tag mean this commit. Done last, it leaves the old version in use until the new one is whole."""
    ref = cache_folder() / _repo_folder(repo_id) / "refs" / (revision or "main")
    if revision != commit and not (ref.is_file() and ref.read_text() == commit):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f".{ref.name}.{os.getpid()}")
        draft.write_text(commit)
        draft.replace(ref)


def remove_abandoned_parts(repo_id: str) -> None:
    """The hub's client gives each attempt at a file a new name, so what a killed one wrote is never used or removed."""
    for part in (cache_folder() / _repo_folder(repo_id) / "blobs").glob("*.*.incomplete"):
        with contextlib.suppress(OSError), (_locks(repo_id) / f"{part.name.partition('.')[0]}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a live download holds it
            part.unlink()
