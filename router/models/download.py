"""Downloading a model. The router runs this as a process, which keeps the hub's client out of its memory and GIL.

`python -m router.models.download ORDER` takes a `DownloadOrder` as JSON, and prints progress as JSON lines.
"""

import json
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from router.models import hub, in_use, resume
from router.models.weights import MLX_SUFFIXES

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_SMALL = (".json", ".jsonl", ".txt", ".model", ".tiktoken", ".jinja", ".yaml", ".wav", ".vocab", ".spm")
_CARD = "README.md"  # it names a speech model's languages
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml", "gguf"}
_PARALLEL_FILES = 4
_REPORT_SECONDS = 0.1
NO_SUCH_MODEL = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"


class DownloadFailed(Exception):
    pass


@dataclass(frozen=True)
class DownloadOrder:
    repo_id: str
    revision: str | None = None
    with_code: bool = False
    only: tuple[str, ...] = ()  # these files, in place of the model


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
            with in_use.holding([order.repo_id]):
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
                resume.keep_parts(repo_id)
            done[name] = max(done[name], min(position, sizes[name]))
            report(sum(done.values()), total_bytes)

    def fetch(name: str) -> None:
        moved_to = partial(advance, name)
        resume.complete(api, repo_id, commit, name, moved_to)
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
    resume.remove_parts(repo_id)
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
