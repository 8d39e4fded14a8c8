"""Hugging Face's cache, read by its documented layout, so that a cached model costs no import and no network call.

Whoever uses a repo holds a shared lock on a file of the repo's, so that `mlx-swap rm` spares it whichever router has it
loaded. The system frees the lock with the process, however that ends.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from router.config import Config
from router.config.hub_names import HUB_ID
from router.models import gguf, weights
from router.models.sources import Place, Stored

_IN_CACHE = re.compile(r"/models--([^/]+)/(?:snapshots|blobs)/")


def places(config: Config) -> list[Place]:
    return [Place("hub cache", cache_folder(), _stored)]


def has(name: str) -> bool:
    """By its id, or the last part of that."""
    wanted = name.casefold()
    named = (each for each in repo_ids() if wanted in (each.casefold(), each.casefold().partition("/")[2]))
    with contextlib.suppress(OSError, ValueError):
        return any((folder := snapshot(repo_id)) and weights.in_folder(folder) for repo_id in named)
    return False


def _stored(_: Path) -> Iterator[Stored]:
    for repo_id in repo_ids():
        with contextlib.suppress(OSError, ValueError):
            # A first download has no snapshot to show until it has ended.
            yield Stored(repo_id, repo_id, snapshot(repo_id) or repo_folder(repo_id))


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


def gguf_files(repo_id: str, revision: str | None = None) -> dict[str, Path]:
    """By their names in the repo. Each quantization is fetched alone, so one may lie in an older snapshot."""
    folder = snapshot(repo_id, revision)
    older = [] if revision or not folder else sorted(folder.parent.glob("[!.]*/"), key=os.path.getmtime)
    files = ((path, each) for each in (*older, folder) if each for path in weights.under(each))
    return {str(path.relative_to(each)): path for path, each in files if gguf.is_gguf(path)}


def fetched_bytes(repo_id: str, commit: str, names: Iterable[str]) -> int:
    """What a download of these files need not bring, since they are here."""
    repo = repo_folder(repo_id)
    paths = [repo / "snapshots" / commit / name for name in names]
    return sum(path.stat().st_size for path in paths if path.is_file())


def part_bytes(repo_id: str) -> int:
    """What interrupted downloads have left for the next."""
    return sum(part.stat().st_size for part in repo_folder(repo_id).glob("blobs/*.kept.incomplete"))


def point_to(repo_id: str, revision: str | None, commit: str) -> None:
    """Make a branch or tag mean this commit. Done last, it leaves the old version in use until the new one is whole."""
    ref = repo_folder(repo_id) / "refs" / (revision or "main")
    if revision != commit and not (ref.is_file() and ref.read_text() == commit):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f".{ref.name}.{os.getpid()}")
        draft.write_text(commit)
        draft.replace(ref)


def repos_of(weighed: weights.Weights) -> set[str]:
    return repos_at(path for path, *_ in weighed.stamp)


def repos_at(paths: Iterable[str]) -> set[str]:
    cache = cache_folder()
    starts = (f"{cache}/", f"{os.path.realpath(cache)}/")
    found = (_IN_CACHE.search(path) for path in paths if path.startswith(starts))
    return {match[1].replace("--", "/") for match in found if match}


@contextlib.contextmanager
def holding(repo_ids: Iterable[str]) -> Iterator[None]:
    """It never waits and never fails: a model must load from a cache that is read-only, too."""
    with contextlib.ExitStack() as locks:
        for repo_id in repo_ids:
            with contextlib.suppress(OSError):
                locks.enter_context(_lock(repo_id, fcntl.LOCK_SH))
        yield


def alone(repo_id: str) -> contextlib.AbstractContextManager[None]:
    """Raises BlockingIOError if the repo is in use."""
    return _lock(repo_id, fcntl.LOCK_EX)


@contextlib.contextmanager
def _lock(repo_id: str, how: int) -> Iterator[None]:
    locks_folder(repo_id).mkdir(parents=True, exist_ok=True)
    with (locks_folder(repo_id) / "mlx-swap.in-use").open("a") as file:
        fcntl.flock(file, how | fcntl.LOCK_NB)
        yield


def delete_files(repo_id: str, names: Iterable[str]) -> None:
    """From every snapshot, with the content that no other file has."""
    from huggingface_hub import DeleteCacheStrategy

    folder = repo_folder(repo_id)
    paths = (each / name for each in folder.glob("snapshots/*") for name in names)
    files = frozenset(path for path in paths if os.path.lexists(path))
    kept = {_blob_of(path) for path in folder.glob("snapshots/**/*") if path not in files}
    blobs = frozenset(blob for path in files if (blob := _blob_of(path)).parent == folder / "blobs") - kept
    nothing: frozenset[Path] = frozenset()
    DeleteCacheStrategy(0, blobs, nothing, nothing, nothing, files=files, cache_dir=folder.parent).execute()


def _blob_of(path: Path) -> Path:
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path


def delete(repo_id: str) -> None:
    """The hub's client does it, since it knows which large files the cache shares with other repos."""
    from huggingface_hub import DeleteCacheStrategy

    folder = repo_folder(repo_id)
    nothing: frozenset[Path] = frozenset()
    parts = dict.fromkeys(("blobs", "refs", "snapshots"), nothing)
    DeleteCacheStrategy(expected_freed_size=0, repos=frozenset([folder]), cache_dir=folder.parent, **parts).execute()
    if folder.exists():  # the client only logs what it can't delete
        raise OSError("some of its files remain. Check who owns them")
    for mark in (*locks_folder(repo_id).glob("*.partial"), *locks_folder(repo_id).glob("*.whole")):
        mark.unlink(missing_ok=True)
