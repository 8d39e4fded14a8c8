"""Downloading from the hub into its cache.

The router does all that talks to the hub in a process, which keeps `huggingface_hub` out of its memory and GIL:
`python -m router.models.hub_client ORDER` takes an `Order` as JSON, and prints progress as JSON lines. With a folder
after the order, it only writes the model's sketch there.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

from router.models import gguf, sketch
from router.models.hub_listing import Order, authorization, explaining, list_files, retried
from router.models.sources import hub

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_PARALLEL_FILES = 4
_REPORT_SECONDS = 0.1
_KEPT = ".kept.incomplete"
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the name of every large file, and what proves a resumed one right


def download(
    order: Order, report: Callable[[int, int], None], *, token: str | None = None, endpoint: str | None = None
) -> None:
    """`report` is called with the bytes done and the total, from several threads. Neither figure ever falls."""
    from huggingface_hub import HfApi

    with explaining(order):
        api = HfApi(endpoint=endpoint, token=token)
        if order.only:
            _add_files(api, order)
        else:
            with hub.holding([order.repo_id]):
                _download(api, order, report)


def _add_files(api: "HfApi", order: Order) -> None:
    # From the version that is cached, if one is: the newest would take its place, and have no weights.
    cached = hub.snapshot(order.repo_id)
    for name in order.only:
        api.hf_hub_download(
            order.repo_id, name, revision=cached.name if cached else None, tqdm_class=_silent_bar(lambda _: None)
        )


def _download(api: "HfApi", order: Order, report: Callable[[int, int], None]) -> None:
    repo_id = order.repo_id
    listing = list_files(api, order)
    commit, stem = listing.commit, next(iter(listing.quants), None)
    sizes = {name: listing.sizes[name] for name in listing.files_of(stem)}
    done, total_bytes = dict.fromkeys(sizes, 0), sum(sizes.values())
    failed, reporting = threading.Event(), threading.Lock()

    def advance(name: str, position: int) -> None:
        if failed.is_set():
            raise CancelledError  # the error that counts is another file's, and need not wait for this one
        with reporting:
            if position < sizes[name] and not done[name]:
                _keep_parts(repo_id)
            done[name] = max(done[name], min(position, sizes[name]))
            report(sum(done.values()), total_bytes)

    def fetch(name: str) -> None:
        moved_to = partial(advance, name)
        _resume(api, repo_id, commit, name, moved_to)
        bar = _silent_bar(moved_to)
        api.hf_hub_download(repo_id, name, revision=commit, tqdm_class=bar)  # by commit: a push can't mix two versions
        advance(name, sizes[name])

    mark = hub.partial_mark(repo_id, commit)
    mark.parent.mkdir(parents=True, exist_ok=True)
    # A model that works offline must go on doing so if this download only fails to add to it.
    if not (stem or hub.cached_snapshot(repo_id, commit)):
        mark.touch()
    report(0, total_bytes)
    # A GGUF model counts as whole once its shards are here, so its projector goes before them.
    for name in filter(lambda name: gguf.is_projector(Path(name)), sizes):
        fetch(name)
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        try:
            for transfer in as_completed([threads.submit(fetch, name) for name in sizes]):
                transfer.result()
        except BaseException:
            failed.set()
            threads.shutdown(cancel_futures=True)
            raise
    if listing.is_only_gguf or not stem:
        hub.whole_mark(repo_id, commit).touch()
    remove_parts(repo_id, only_finished=bool(stem))  # another quantization's download may go on later
    if not stem:
        mark.unlink(missing_ok=True)
    hub.point_to(repo_id, order.revision, commit)


def _silent_bar(moved_to: Callable[[int], None]) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, initial: int = 0, total: int | None = None, **_: Any) -> None:
            super().__init__(*args, initial=initial, total=total, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            moved_to(int(self.n))

    return Bar


def _keep_parts(repo_id: str) -> None:
    """Link a second name to each file that is on its way, so that the next download can go on with it.

    The hub's client resumes only within one call. It writes each attempt to `blobs/HASH.RANDOM.incomplete`, deletes
    that after an error, and never looks at one that a killed process left.
    """
    for part in _parts(repo_id):
        with contextlib.suppress(OSError):  # it has its second name already, or the disk has no hard links
            os.link(part, part.with_name(_hash_of(part) + _KEPT))


def _resume(api: "HfApi", repo_id: str, commit: str, name: str, moved_to: Callable[[int], None]) -> None:
    """Finish the file from its longest part, if it has one. The client then finds it in the cache."""
    from huggingface_hub import hf_hub_url

    if not _parts(repo_id):
        return
    url = hf_hub_url(repo_id, name, revision=commit, endpoint=api.endpoint)
    file = retried(lambda: api.get_hf_file_metadata(url=url))
    if not (file.etag and file.size and _SHA256.fullmatch(file.etag)):
        return
    blob = hub.repo_folder(repo_id) / "blobs" / file.etag
    with _locked(repo_id, file.etag, fcntl.LOCK_EX):
        parts = [part for part in _parts(repo_id) if _hash_of(part) == file.etag]
        if blob.exists() or not parts:
            return
        part = max(parts, key=os.path.getsize)
        _add_rest(api, url, part, file.size, moved_to)
        if _sha256(part) == file.etag:
            part.replace(blob)
        for each in parts:
            each.unlink(missing_ok=True)


def _add_rest(api: "HfApi", url: str, part: Path, size_bytes: int, moved_to: Callable[[int], None]) -> None:
    """A broken connection is made again, for as long as each one brings something."""
    from huggingface_hub import constants, get_session, hf_raise_for_status

    headers = authorization(api)
    while (start_bytes := os.path.getsize(part)) < size_bytes:
        moved_to(start_bytes)
        headers["Range"] = f"bytes={start_bytes}-"
        request = get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        try:
            with request as response, part.open("ab") as rest:
                hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # a mirror may send only whole files
                    return
                for piece in response.iter_bytes():
                    rest.write(piece)
                    moved_to(rest.tell())
            return
        except Exception:
            if os.path.getsize(part) == start_bytes:
                raise


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_parts(repo_id: str, only_finished: bool = False) -> None:
    """Call it once a download has ended."""
    for part in _parts(repo_id):
        if only_finished and not part.with_name(_hash_of(part)).exists():
            continue
        # A download that is under way holds the lock.
        with contextlib.suppress(OSError), _locked(repo_id, _hash_of(part), fcntl.LOCK_EX | fcntl.LOCK_NB):
            part.unlink()


def _parts(repo_id: str) -> list[Path]:
    return list((hub.repo_folder(repo_id) / "blobs").glob("*.*.incomplete"))


def _hash_of(part: Path) -> str:
    return part.name.partition(".")[0]


@contextlib.contextmanager
def _locked(repo_id: str, file_hash: str, how: int) -> Iterator[None]:
    """With the lock that the hub's client takes for that file."""
    hub.locks_folder(repo_id).mkdir(parents=True, exist_ok=True)
    with (hub.locks_folder(repo_id) / f"{file_hash}.lock").open("a") as lock:
        fcntl.flock(lock, how)
        yield


def _main(order: Order, sketch_folder: str | None = None) -> None:
    """The download has a thread, and this one prints its latest figures at a steady pace."""
    latest: dict[str, int] = {}
    printed: dict[str, int] = {}

    def report(done_bytes: int, total_bytes: int) -> None:
        latest.update(done_bytes=done_bytes, total_bytes=total_bytes)

    work = partial(sketch.write, order, Path(sketch_folder)) if sketch_folder else partial(download, order, report)
    transfer = ThreadPoolExecutor(1).submit(work)
    has_ended = False
    while not has_ended:
        has_ended = bool(wait([transfer], _REPORT_SECONDS).done)
        if latest != printed:
            print(json.dumps(printed := dict(latest)), flush=True)
    if error := transfer.exception():
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _main(Order(**json.loads(sys.argv[1])), *sys.argv[2:])
