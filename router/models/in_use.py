"""Which repos of the hub's cache are in use, so that `mlx-swap rm` spares them whichever router has them loaded.

Users hold a shared lock on a file of the repo's. The system frees it with their process, however that ends.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator

from router.models import hub
from router.models.weights import Weights

_IN_CACHE = re.compile(r"/models--([^/]+)/(?:snapshots|blobs)/")


def repos_of(weights: Weights) -> set[str]:
    return repos_at(path for path, *_ in weights.stamp)


def repos_at(paths: Iterable[str]) -> set[str]:
    cache = hub.cache_folder()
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
    hub.locks_folder(repo_id).mkdir(parents=True, exist_ok=True)
    with (hub.locks_folder(repo_id) / "mlx-swap.in-use").open("a") as file:
        fcntl.flock(file, how | fcntl.LOCK_NB)
        yield
