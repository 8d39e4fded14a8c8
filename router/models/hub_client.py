"""All that talks to the hub over the network.

The router runs a download as a process, which keeps `huggingface_hub` out of its memory and GIL:
`python -m router.models.hub_client ORDER` takes a `DownloadOrder` as JSON, and prints progress as JSON lines.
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
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from router.models.sources import hub
from router.models.weights import MLX_SUFFIXES
from workers.contract import adapters

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_SMALL = (".json", ".jsonl", ".txt", ".model", ".tiktoken", ".jinja", ".yaml", ".wav", ".vocab", ".spm")
_CARD = "README.md"  # it names a speech model's languages
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml", "gguf"}
_PARALLEL_FILES = 4
_REPORT_SECONDS = 0.1
NO_SUCH_MODEL = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"
_KEPT = ".kept.incomplete"
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the name of every large file, and what proves a resumed one right


class DownloadFailed(Exception):
    pass


@dataclass(frozen=True)
class DownloadOrder:
    repo_id: str
    revision: str | None = None
    with_code: bool = False
    only: tuple[str, ...] = ()  # these files, in place of the model
    is_adapter: bool = False  # its repo often holds a training run's other checkpoints too


def wanted_files(names: list[str], with_code: bool) -> list[str]:
    suffixes = MLX_SUFFIXES + _SMALL + (_CARD,) + ((".py",) if with_code else ())
    names = [name for name in names if name.endswith(suffixes) and PurePosixPath(name).parts[0] not in _OTHER_RUNTIMES]
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]
    return names


def download(
    order: DownloadOrder, report: Callable[[int, int], None], *, token: str | None = None, endpoint: str | None = None
) -> None:
    """`report` is called with the bytes done and the total, from several threads. Neither figure ever falls."""
    from huggingface_hub import HfApi, errors

    try:
        api = HfApi(endpoint=endpoint, token=token)
        if order.only:
            _add_files(api, order)
        else:
            with hub.holding([order.repo_id]):
                _download(api, order, report)
    except errors.GatedRepoError as error:
        raise DownloadFailed("it is gated. Accept its terms on huggingface.co, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise DownloadFailed(f"it has no revision {order.revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise DownloadFailed(NO_SUCH_MODEL) from error
    except errors.OfflineModeIsEnabled as error:
        raise DownloadFailed("HF_HUB_OFFLINE is set, so the hub was not asked") from error
    except DownloadFailed:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        # By name, since the hub's client has changed its HTTP library between versions.
        is_offline = type(error).__name__ in ("ConnectError", "ConnectTimeout")
        raise DownloadFailed(f"the hub can't be reached ({cause})" if is_offline else cause) from error


def _add_files(api: "HfApi", order: DownloadOrder) -> None:
    # From the version that is cached, if one is: the newest would take its place, and have no weights.
    cached = hub.snapshot(order.repo_id)
    for name in order.only:
        api.hf_hub_download(
            order.repo_id, name, revision=cached.name if cached else None, tqdm_class=_silent_bar(lambda _: None)
        )


def _list_files(api: "HfApi", order: DownloadOrder) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each file to fetch."""
    from huggingface_hub import hf_hub_url

    info = api.model_info(order.repo_id, revision=order.revision, files_metadata=True, timeout=30)
    listed = {file.rfilename: file.size for file in info.siblings or []}
    names = wanted_files(list(listed), order.with_code)
    if order.is_adapter and len(names := [name for name in names if name in adapters.FILES]) < 2:
        raise DownloadFailed(f"it is no adapter: it lacks {adapters.CONFIG_FILE}, or weights in safetensors")
    if not any(name.endswith(MLX_SUFFIXES) for name in names):
        advice = "Look for a conversion under mlx-community"
        if any(name.endswith(".gguf") for name in listed):
            advice += f", or fetch one of its GGUF files for llama-server with `hf download {order.repo_id} FILE`"
        raise DownloadFailed(f"it has no weights that MLX can read. {advice}")
    if not info.sha:
        raise DownloadFailed("the hub did not say which commit it has")
    for name in names:
        if listed[name] is None:  # a mirror may list no sizes
            url = hf_hub_url(order.repo_id, name, revision=info.sha, endpoint=api.endpoint)
            listed[name] = api.get_hf_file_metadata(url=url).size
    return info.sha, {name: listed[name] or 0 for name in names}


def _download(api: "HfApi", order: DownloadOrder, report: Callable[[int, int], None]) -> None:
    repo_id = order.repo_id
    commit, sizes = _list_files(api, order)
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
    if not hub.cached_snapshot(repo_id, commit):
        mark.touch()
    report(0, total_bytes)
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        try:
            for transfer in as_completed([threads.submit(fetch, name) for name in sizes]):
                transfer.result()
        except BaseException:
            failed.set()
            threads.shutdown(cancel_futures=True)
            raise
    remove_parts(repo_id)
    hub.whole_mark(repo_id, commit).touch()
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
    file = api.get_hf_file_metadata(url=url)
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
    from huggingface_hub import constants, get_session, get_token, hf_raise_for_status

    token = api.token or get_token()
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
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


def remove_parts(repo_id: str) -> None:
    """Call it once a download has ended, when no part is of use any more."""
    for part in _parts(repo_id):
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


def _main(order: DownloadOrder) -> None:
    """The download has a thread, and this one prints its latest figures at a steady pace."""
    latest: dict[str, int] = {}
    printed: dict[str, int] = {}

    def report(done_bytes: int, total_bytes: int) -> None:
        latest.update(done_bytes=done_bytes, total_bytes=total_bytes)

    transfer = ThreadPoolExecutor(1).submit(download, order, report)
    has_ended = False
    while not has_ended:
        has_ended = bool(wait([transfer], _REPORT_SECONDS).done)
        if latest != printed:
            print(json.dumps(printed := dict(latest)), flush=True)
    if error := transfer.exception():
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _main(DownloadOrder(**json.loads(sys.argv[1])))
