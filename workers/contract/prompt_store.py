"""The prompt store's layout and size limit. The router and its workers share it, so it is standard library only.

    STORE/MODEL/NAME.prompt                 one entry. When it was last modified is when it was last used
    STORE/MODEL/SIZE-RANDOM.partial         an entry being written, which its writer holds locked

What an entry holds, and how it is named, is up to its writer. Any process may delete an entry at any time.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

# The name of the store's folder. A change of layout gets a new one, so that releases never read each other's files.
VERSION = "v1"
SUFFIX = ".prompt"
_PARTIAL = ".partial"
_LOCK_SECONDS = 1.0


class TooLarge(OSError):
    """The entry would not fit even if every other were deleted."""


@dataclass(frozen=True)
class StoredFile:
    path: Path
    size_bytes: int
    used_at_ns: int


def entries(folder: Path) -> list[StoredFile]:
    """A model's entries, the most recently used first."""
    return _files(folder, f"*{SUFFIX}")


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse to order two saves


@contextlib.contextmanager
def writing(path: Path, size_bytes: int, limit_bytes: int) -> Iterator[BinaryIO]:
    """Write an entry of at most `size_bytes`. It appears whole when the block ends, or not at all. Raises OSError.

    Nothing is synced, since the next load is waiting. A reader must check an entry, as a power cut can damage it.
    """
    with reserved(path.parent, size_bytes, limit_bytes) as file:
        yield file
        file.flush()
        os.replace(file.name, path)
        mark_used(path)


@contextlib.contextmanager
def reserved(folder: Path, size_bytes: int, limit_bytes: int) -> Iterator[BinaryIO]:
    """A private file with room made for it, which is deleted at the end unless it has been renamed."""
    path = folder / f"{size_bytes}-{secrets.token_hex(8)}{_PARTIAL}"
    with contextlib.ExitStack() as stack:
        with locked(folder.parent):
            _make_room(folder.parent, size_bytes, limit_bytes)
            folder.mkdir(mode=0o700, exist_ok=True)
            file = stack.enter_context(open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def trim(store: Path, limit_bytes: int) -> int:
    """Bring the whole store within its limit, and return its size."""
    with locked(store), contextlib.suppress(TooLarge):
        _make_room(store, 0, limit_bytes)
    return sum(each.size_bytes for each in _files(store, f"*/*{SUFFIX}"))


def clear(folder: Path) -> list[StoredFile]:
    """Delete a model's entries and return them. A write that is under way fails."""
    for partial in _files(folder, f"*{_PARTIAL}"):
        partial.path.unlink(missing_ok=True)
    found = entries(folder)
    for entry in found:
        entry.path.unlink(missing_ok=True)
    return found


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = hold(folder)
    try:
        yield
    finally:
        os.close(descriptor)


def hold(folder: Path) -> int:
    """Lock a folder until the descriptor is closed. Raises TimeoutError rather than wait for a suspended process."""
    descriptor = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_SECONDS
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process holds {folder} locked")
            time.sleep(0.002)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_abandoned(path: Path) -> bool:
    """Whether no process holds this file or folder locked. A lock ends with its process, however that ends."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return True
    try:
        return _try_lock(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _make_room(store: Path, size_bytes: int, limit_bytes: int) -> None:
    room_bytes = limit_bytes - size_bytes
    for partial in _files(store, f"*/[0-9]*-*{_PARTIAL}"):
        if is_abandoned(partial.path):
            partial.path.unlink(missing_ok=True)
        else:
            room_bytes -= max(partial.size_bytes, int(partial.path.name.partition("-")[0]))
    if room_bytes < 0:
        raise TooLarge(f"{size_bytes} bytes don't fit within a prompt_store_size of {limit_bytes}")
    kept = _files(store, f"*/*{SUFFIX}")
    room_bytes -= sum(each.size_bytes for each in kept)
    while room_bytes < 0:
        oldest = kept.pop()
        oldest.path.unlink(missing_ok=True)
        room_bytes += oldest.size_bytes


def _files(folder: Path, pattern: str) -> list[StoredFile]:
    found = []
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            found.append(StoredFile(path, stat.st_size, stat.st_mtime_ns))
    return sorted(found, key=lambda each: each.used_at_ns, reverse=True)
