"""Going on with a file whose download was interrupted.

The hub's client resumes only within one call. It writes each attempt to `blobs/HASH.RANDOM.incomplete`, deletes that
after an error, and never looks at one that a killed process left. So a second name is linked to each such file, and
the next download asks for the rest through the client's session.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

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


def complete(api: "HfApi", repo_id: str, commit: str, name: str, moved_to: Callable[[int], None]) -> None:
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
