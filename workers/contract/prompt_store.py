"""The prompt store's layout and size limit. The router and its workers share it, so it is standard library only.

    STORE/MODEL/NAME.prompt                 one entry. When it was last modified is when it was last used
    STORE/MODEL/SIZE-RANDOM.partial         room for entries, or one being written; its writer holds it locked

What an entry holds, and how it is named, is up to its writer. Any process may delete an entry at any time.
The stores of other formats beside STORE are read by nothing. They count toward its size, and are deleted first.
"""

import bisect
import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

# The name of the store's folder. A change of layout gets a new one, so that releases never read each other's files.
VERSION = "v2"
_OLD_VERSIONS = ("v1",)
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
    return _files([folder], SUFFIX)


def mark_used(path: Path, used_at_ns: int | None = None) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(used_at_ns or time.time_ns(),) * 2)  # the file system's clock is too coarse to order two


@contextlib.contextmanager
def room_for(folder: Path, sizes: Sequence[int], limit_bytes: int, used_at_ns: int) -> Iterator[int]:
    """Keep room for entries of these sizes, and say for how many. Only those used before `used_at_ns` go for them."""
    with contextlib.ExitStack() as stack:
        with locked(folder.parent):
            totals = [0, *accumulate(sizes)]
            count = _make_room(folder.parent, totals, limit_bytes, used_at_ns)
            stack.enter_context(_partial(folder, totals[count]))
        yield count


@contextlib.contextmanager
def appearing(path: Path, used_at_ns: int | None = None) -> Iterator[BinaryIO]:
    """Write an entry that there is room for. It appears whole when the block ends, or not at all. Raises OSError.

    Nothing is synced, since the next load is waiting. A reader must check an entry, as a power cut can damage it.
    """
    with contextlib.ExitStack() as stack:
        with locked(path.parent.parent):  # or it could be taken for abandoned before it is locked
            file = stack.enter_context(_partial(path.parent, 0))
        yield file
        file.flush()
        os.replace(file.name, path)
        mark_used(path, used_at_ns)


@contextlib.contextmanager
def reserved(folder: Path, size_bytes: int, limit_bytes: int) -> Iterator[BinaryIO]:
    """A private file with room made for it, which is deleted at the end unless it has been renamed."""
    with contextlib.ExitStack() as stack:
        with locked(folder.parent):
            if not _make_room(folder.parent, [0, size_bytes], limit_bytes):
                raise TooLarge(f"{size_bytes} bytes don't fit within a prompt_store_size of {limit_bytes}")
            file = stack.enter_context(_partial(folder, size_bytes))
        yield file


def trim(store: Path, limit_bytes: int) -> int:
    """Bring the whole store within its limit, and return its size."""
    with locked(store):
        _make_room(store, [0], limit_bytes)
    return sum(each.size_bytes for each in (*_files(_folders(store), SUFFIX), *_old_files(store)))


def clear(folder: Path) -> list[StoredFile]:
    """Delete a model's entries and return them. A write that is under way fails."""
    found = entries(folder)
    for file in (*_files([folder], _PARTIAL), *found):
        file.path.unlink(missing_ok=True)
    return found


def old_stores(store: Path) -> list[Path]:
    stores = (store.with_name(version) for version in _OLD_VERSIONS)
    return [each for each in stores if each.is_dir() and not each.is_symlink()]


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


@contextlib.contextmanager
def _partial(folder: Path, size_bytes: int) -> Iterator[BinaryIO]:
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{size_bytes}-{secrets.token_hex(8)}{_PARTIAL}"
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    finally:
        path.unlink(missing_ok=True)


def _make_room(store: Path, totals: Sequence[int], limit_bytes: int, used_at_ns: float = float("inf")) -> int:
    """Make room for the largest of these rising sizes that can fit, and return its index."""
    folders = _folders(store)
    for partial in _files(folders, _PARTIAL):
        reserved_bytes = partial.path.name.partition("-")[0]
        if is_abandoned(partial.path):
            partial.path.unlink(missing_ok=True)
        elif reserved_bytes.isdecimal():
            limit_bytes -= max(partial.size_bytes, int(reserved_bytes))
    kept = _files(folders, SUFFIX)
    older = [*(each for each in kept if each.used_at_ns < used_at_ns), *_old_files(store)]
    limit_bytes -= sum(each.size_bytes for each in kept if each.used_at_ns >= used_at_ns)
    index = max(0, bisect.bisect(totals, limit_bytes) - 1)
    room_bytes = limit_bytes - totals[index] - sum(each.size_bytes for each in older)
    while room_bytes < 0 and older:
        oldest = older.pop()
        oldest.path.unlink(missing_ok=True)
        room_bytes += oldest.size_bytes
    return index


def _folders(store: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError), os.scandir(store) as found:
        return [Path(each.path) for each in found if each.is_dir(follow_symlinks=False)]
    return []


def _old_files(store: Path) -> list[StoredFile]:
    return _files([folder for old in old_stores(store) for folder in _folders(old)], SUFFIX, _PARTIAL)


def _files(folders: Sequence[Path], *suffixes: str) -> list[StoredFile]:
    found = []
    for folder in folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as files:
            for file in (each for each in files if each.name.endswith(suffixes)):
                with contextlib.suppress(FileNotFoundError):
                    stat = file.stat()
                    found.append(StoredFile(Path(file.path), stat.st_size, stat.st_mtime_ns))
    return sorted(found, key=lambda each: each.used_at_ns, reverse=True)
