"""Hugging Face's cache, read by its documented layout, so that a cached model costs no import and no network call."""

import os
from pathlib import Path

from router.config.resolved import HUB_ID
from router.models import weights


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser().absolute()


def repo_folder(repo_id: str) -> Path:
    return cache_folder() / ("models--" + repo_id.replace("/", "--"))


def locks_folder(repo_id: str) -> Path:
    return cache_folder() / ".locks" / repo_folder(repo_id).name


def repo_ids() -> list[str]:
    """Those that have a folder in the cache, whole or not."""
    try:
        names = sorted(os.listdir(cache_folder()))
    except OSError:
        return []
    ids = (name.removeprefix("models--").replace("--", "/") for name in names if name.startswith("models--"))
    return [repo_id for repo_id in ids if HUB_ID.fullmatch(repo_id)]


def partial_mark(repo_id: str, commit: str) -> Path:
    """A file that exists while a download is unfinished."""
    return locks_folder(repo_id) / f"mlx-swap.{commit}.partial"


def whole_mark(repo_id: str, commit: str) -> Path:
    """A file that exists once a download has ended. What the snapshot lacks then, another download wouldn't bring."""
    return locks_folder(repo_id) / f"mlx-swap.{commit}.whole"


def snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """The folder of a revision, whatever it holds."""
    repo = repo_folder(repo_id)
    ref = repo / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    return folder if commit and (folder := repo / "snapshots" / commit).is_dir() else None


def cached_snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """The model's folder, if its weights for MLX are all there."""
    folder = snapshot(repo_id, revision)
    if folder is None or partial_mark(repo_id, folder.name).exists():
        return None
    return folder if weights.has_own_weights(folder) and not weights.missing_shards(folder) else None


def point_to(repo_id: str, revision: str | None, commit: str) -> None:
    """Make a branch or tag mean this commit. Done last, it leaves the old version in use until the new one is whole."""
    ref = repo_folder(repo_id) / "refs" / (revision or "main")
    if revision != commit and not (ref.is_file() and ref.read_text() == commit):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f".{ref.name}.{os.getpid()}")
        draft.write_text(commit)
        draft.replace(ref)
