"""Downloading a model. The router runs this as a process, which keeps the hub's client out of its memory and GIL.

`python -m router.models.download REPO REVISION [--code]` prints a JSON object a line: progress, or an error.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from router.models import hub
from router.models.weights import MLX_SUFFIXES

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_SMALL = (".json", ".jsonl", ".txt", ".model", ".tiktoken", ".jinja", ".yaml", ".wav", ".vocab", ".spm")
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml", "gguf"}
_PARALLEL_FILES = 4
_REPORT_SECONDS = 0.1
NO_SUCH_MODEL = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"


class DownloadFailed(Exception):
    pass


def wanted_files(names: list[str], with_code: bool) -> list[str]:
    suffixes = MLX_SUFFIXES + _SMALL + ((".py",) if with_code else ())
    names = [name for name in names if name.endswith(suffixes) and PurePosixPath(name).parts[0] not in _OTHER_RUNTIMES]
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]
    return names


def download(
    repo_id: str,
    revision: str | None,
    with_code: bool,
    report: Callable[[int, int], None],
    *,
    token: str | None = None,
    endpoint: str | None = None,
) -> None:
    """`report` is called with the bytes done and the total, from several threads."""
    from huggingface_hub import HfApi, errors

    try:
        _download(HfApi(endpoint=endpoint, token=token), repo_id, revision, with_code, report)
    except errors.GatedRepoError as error:
        raise DownloadFailed("it is gated. Accept its terms on huggingface.co, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise DownloadFailed(f"it has no revision {revision!r}") from error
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


def _download(
    api: "HfApi", repo_id: str, revision: str | None, with_code: bool, report: Callable[[int, int], None]
) -> None:
    from huggingface_hub import hf_hub_download

    info = api.model_info(repo_id, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    names = wanted_files(list(sizes), with_code)
    if not any(name.endswith(MLX_SUFFIXES) for name in names):
        raise DownloadFailed("it has no weights that MLX can read. Look for a conversion under mlx-community")
    done = dict.fromkeys(names, 0)
    commit = info.sha
    if not commit:
        raise DownloadFailed("the hub did not say which commit it has")
    failed = threading.Event()

    def advance(name: str, position: int, size: int) -> None:
        if failed.is_set():
            raise CancelledError  # the error that counts is another file's, and need not wait for this one
        sizes[name] = sizes[name] or size  # a mirror may list no sizes
        done[name] = max(done[name], min(position, sizes[name]))
        report(sum(done.values()), sum(sizes[each] for each in names))

    def fetch(name: str) -> None:
        bar = _silent_bar(partial(advance, name))
        # By commit, so that a push meanwhile can't mix two versions.
        path = hf_hub_download(repo_id, name, revision=commit, tqdm_class=bar, token=api.token, endpoint=api.endpoint)
        advance(name, size := os.path.getsize(path), size)

    mark = hub.partial_mark(repo_id, commit)
    # A model that works offline must go on doing so if this download only fails to add to it.
    if not hub.cached_snapshot(repo_id, commit):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    hub.remove_abandoned_parts(repo_id)
    report(0, sum(sizes[name] for name in names))
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        try:
            for transfer in as_completed([threads.submit(fetch, name) for name in names]):
                transfer.result()
        except BaseException:
            failed.set()
            threads.shutdown(cancel_futures=True)
            raise
    mark.unlink(missing_ok=True)
    hub.point_to(repo_id, revision, commit)


def _silent_bar(moved_to: Callable[[int, int], None]) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, initial: int = 0, total: int | None = None, **_: Any) -> None:
            super().__init__(*args, initial=initial, total=total, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            moved_to(int(self.n), int(self.total or 0))

    return Bar


def _main(repo_id: str, revision: str, *flags: str) -> None:
    """The download has a thread, and this one prints its latest figures at a steady pace."""
    latest: dict[str, int] = {}
    printed: dict[str, int] = {}

    def report(done_bytes: int, total_bytes: int) -> None:
        latest.update(done_bytes=done_bytes, total_bytes=total_bytes)

    transfer = ThreadPoolExecutor(1).submit(download, repo_id, revision or None, "--code" in flags, report)
    has_ended = False
    while not has_ended:
        has_ended = bool(wait([transfer], _REPORT_SECONDS).done)
        if latest != printed:
            print(json.dumps(printed := dict(latest)), flush=True)
    if error := transfer.exception():
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
