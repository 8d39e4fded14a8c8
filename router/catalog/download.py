"""Downloading a model. The router runs this as a process, which keeps the hub's client out of its memory and GIL.

`python -m router.catalog.download REPO REVISION [--code]` prints a JSON object a line: progress, or an error.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from router.catalog import hub

_WEIGHTS = (".safetensors", ".npz", ".pth")
_SMALL = (".json", ".jsonl", ".txt", ".model", ".tiktoken", ".jinja", ".yaml", ".wav", ".vocab", ".spm")
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml", "gguf"}
_PARALLEL_FILES = 4
NO_SUCH_MODEL = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"


class DownloadFailed(Exception):
    pass


def wanted_files(names: list[str], with_code: bool) -> list[str]:
    suffixes = _WEIGHTS + _SMALL + ((".py",) if with_code else ())
    names = [name for name in names if name.endswith(suffixes) and PurePosixPath(name).parts[0] not in _OTHER_RUNTIMES]
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]
    return names


def download(repo_id: str, revision: str | None, with_code: bool, report: Callable[[int, int], None]) -> None:
    """`report` is called with the bytes done and the total, from several threads."""
    from huggingface_hub import errors

    try:
        _download(repo_id, revision, with_code, report)
    except errors.GatedRepoError as error:
        raise DownloadFailed("it is gated. Accept its terms on huggingface.co, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise DownloadFailed(f"it has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise DownloadFailed(NO_SUCH_MODEL) from error
    except DownloadFailed:
        raise
    except Exception as error:
        raise DownloadFailed(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}") from error


def _download(repo_id: str, revision: str | None, with_code: bool, report: Callable[[int, int], None]) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    names = wanted_files(list(sizes), with_code)
    if not any(name.endswith(_WEIGHTS) for name in names):
        raise DownloadFailed("it has no weights that MLX can read. Look for a conversion under mlx-community")
    done = dict.fromkeys(names, 0)
    total = sum(sizes[name] for name in names)

    def advance(name: str, position: int) -> None:
        done[name] = max(done[name], min(position, sizes[name]))
        report(sum(done.values()), total)

    def fetch(name: str) -> None:
        bar = _silent_bar(lambda position: advance(name, position))
        hf_hub_download(repo_id, name, revision=revision, tqdm_class=bar)
        advance(name, sizes[name])

    mark = hub.partial_mark(repo_id)
    # A model that works offline must go on doing so if this download only fails to add to it.
    was_whole = (snapshot := hub.cached_snapshot(repo_id, revision)) and snapshot.name == info.sha
    if not was_whole:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.write_text(info.sha or "")
    report(0, total)
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(fetch, names))
    mark.unlink(missing_ok=True)


def _silent_bar(moved_to: Callable[[int], None]) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, initial: int = 0, total: int | None = None, **_: Any) -> None:
            super().__init__(*args, initial=initial, total=total, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            moved_to(int(self.n))

    return Bar


def _main(repo_id: str, revision: str, *flags: str) -> None:
    lock = threading.Lock()
    last = 0.0

    def report(done_bytes: int, total_bytes: int) -> None:
        nonlocal last
        with lock:
            if time.monotonic() - last > 0.1 or done_bytes == total_bytes:
                last = time.monotonic()
                print(json.dumps({"done_bytes": done_bytes, "total_bytes": total_bytes}), flush=True)

    try:
        download(repo_id, revision or None, "--code" in flags, report)
    except DownloadFailed as error:
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
