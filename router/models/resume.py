"""Going on with a file whose download was interrupted.

The hub's client resumes only within one call. It writes each attempt to `blobs/HASH.RANDOM.incomplete`, deletes that
after an error, and never looks at one that a killed process left. So a second name is linked to each such file, and
the next download completes it with the client's own ranged request.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from router.models import hub

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_KEPT = ".kept.incomplete"
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the name of every large file, and what proves a resumed one right


def keep_parts(repo_id: str) -> None:
    """Call it once a transfer has begun."""
    for part in _parts(repo_id):
        with contextlib.suppress(OSError):  # it has its second name already, or the disk has no hard links
            os.link(part, part.with_name(_hash_of(part) + _KEPT))


def complete(api: "HfApi", repo_id: str, commit: str, name: str, bar: Any) -> None:
    """Finish the file from its longest part, if it has one. The client then finds it in the cache."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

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
        if (done_bytes := os.path.getsize(part)) < file.size:
            with part.open("r+b") as rest:
                rest.seek(done_bytes)
                headers = build_hf_headers(token=api.token)
                http_get(url, rest, resume_size=done_bytes, headers=headers, expected_size=file.size, tqdm_class=bar)
        with part.open("rb") as whole:
            is_right = hashlib.file_digest(whole, "sha256").hexdigest() == file.etag
        if is_right:
            part.replace(blob)
        for each in parts:
            each.unlink(missing_ok=True)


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
