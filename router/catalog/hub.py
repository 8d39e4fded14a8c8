"""Hugging Face's cache, read by its documented layout, so that a cached model costs no import and no network call."""

import os
from pathlib import Path

from router.catalog import weights


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def _repo_folder(repo_id: str) -> str:
    return "models--" + repo_id.replace("/", "--")


def partial_mark(repo_id: str) -> Path:
    """A file that exists while a download is unfinished."""
    return cache_folder() / ".locks" / _repo_folder(repo_id) / "mlx-swap.partial"


def cached_snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """The model's folder, if it is all there."""
    repo = cache_folder() / _repo_folder(repo_id)
    ref = repo / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    if not commit or not (folder := repo / "snapshots" / commit).is_dir():
        return None
    mark = partial_mark(repo_id)
    unfinished = mark.exists() and mark.read_text() == commit
    return folder if not unfinished and weights.in_folder(folder) and not weights.missing_shards(folder) else None
