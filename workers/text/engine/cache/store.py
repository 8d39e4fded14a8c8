"""One model's blocks on disk. Whatever goes wrong here costs a save or a hit, and a line in the log.

A file is named IDENTITY-PARENT-NAME, so the folder's listing is the tree. After the magic line it is a series of
records, each its length, its bytes and their checksum:

    the block's codes; its outline and the shapes of its arrays, as JSON; then each array

Neither backend's own writer would do. They check nothing, and know only their own classes.
"""

import contextlib
import hashlib
import json
import os
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from workers.contract import prompt_store

T = TypeVar("T")

_MAGIC = f"mlx-swap block {prompt_store.VERSION}\n".encode()
_NUMBER = struct.Struct("<Q")
_ARRAY_OVERHEAD_BYTES = 160  # what NumPy and malloc add to each array


@dataclass(frozen=True, eq=False)
class Payload:
    """What a block holds."""

    outline: Any  # plain data from which `layout` knows what the arrays are
    arrays: Sequence[NDArray[Any]]

    @cached_property
    def size_bytes(self) -> int:
        return sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in self.arrays) + _ARRAY_OVERHEAD_BYTES


def identity_of(folders: Iterable[str], settings: object) -> str:
    """A name for all that a model's state depends on besides its prompt.

    Hashing the weights would double the time of a load. A file's change time moves with every write, and unlike its
    modification time, no program can set it back.
    """
    files = [
        (index, path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for index, folder in enumerate(folders)
        for path in sorted(Path(folder).iterdir())
        if path.is_file() and not path.name.startswith(".") and (stat := path.stat())
    ]
    return hashlib.sha256(json.dumps([prompt_store.VERSION, files, settings]).encode()).hexdigest()[:32]


class Store:
    """Any process may delete a file at any time, and another router's worker may add one."""

    def __init__(
        self, folder: Path, limit_bytes: int, identity: str, report: Callable[[str], None], progress: Callable[[], None]
    ) -> None:
        """`report` is told of each save, hit and miss, and `progress` of each file."""
        self._folder, self._limit_bytes, self._prefix = folder, limit_bytes, identity[:8]
        self.report, self._progress = report, progress
        self._parents: dict[str, str] = {}
        self._children: dict[str, set[str]] = defaultdict(set)
        self._listed_at_ns: int | None = None
        self._logged: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._parents

    def children(self, name: str) -> Set[str]:
        return self._children.get(name, frozenset())

    def refresh(self) -> bool:
        """List the folder again if it has changed, and say so."""
        try:
            changed_at_ns = self._folder.stat().st_mtime_ns
            if changed_at_ns == self._listed_at_ns:
                return False
            names = os.listdir(self._folder)
        except OSError:  # nothing has been saved yet, or all has been deleted
            if self._listed_at_ns is None:
                return False
            changed_at_ns, names = None, []
        self._listed_at_ns, self._parents, self._children = changed_at_ns, {}, defaultdict(set)
        for file in (name for name in names if name.endswith(prompt_store.SUFFIX)):
            match file.removesuffix(prompt_store.SUFFIX).split("-"):
                case [self._prefix, parent, name]:
                    self._note(parent, name)
                case _:
                    # Another router may share the folder and have a use for it. Otherwise it is soon deleted for room.
                    self._log_once("ignoring saved prompts that were made with other model files, options or libraries")
        return True

    def size_of(self, name: str) -> int:
        with contextlib.suppress(OSError, KeyError):
            return self._path(name).stat().st_size
        return 0

    def touch(self, name: str, stamp_ns: int) -> None:
        prompt_store.mark_used(self._path(name), stamp_ns)

    def read_codes(self, name: str) -> bytes | None:
        return self._reading(name, lambda file: _read_record(file, name).tobytes())

    def read(self, name: str) -> Payload | None:
        def whole(file: BinaryIO) -> Payload:
            _read_record(file, name)
            outline, shapes = json.loads(_read_record(file, name).tobytes())
            return Payload(outline, [_read_record(file, name).view(dtype).reshape(shape) for dtype, shape in shapes])

        return self._reading(name, whole)

    def write(self, blocks: Sequence[tuple[str, str, bytes, Payload, int]], deadline: float) -> int:
        """Each is its parent's name, its own, its codes, its data and the time of its last use.

        Returns how many of them, from the first, there were time and room for. Only older files are deleted for them.
        """
        contents = [_records(codes, data) for _, _, codes, data, _ in blocks]
        sizes = [len(_MAGIC) + sum(record.nbytes + 2 * _NUMBER.size for record in each) for each in contents]
        count, newest_ns = 0, max(block[-1] for block in blocks)
        try:
            with prompt_store.room_for(self._folder, sizes, self._limit_bytes, newest_ns) as fitting:
                for (parent, name, _, _, stamp_ns), records in zip(blocks[:fitting], contents, strict=False):
                    if time.monotonic() > deadline:
                        raise TimeoutError("the time for saving ran out")
                    with prompt_store.appearing(self._folder / self._file_name(parent, name), stamp_ns) as file:
                        file.write(_MAGIC)
                        for record in records:
                            _write_record(file, record, name)
                    self._note(parent, name)
                    self._progress()
                    count += 1
            if fitting < len(blocks):
                raise OSError(f"they don't fit within a prompt_store_size of {self._limit_bytes:,} bytes")
        except OSError as error:
            self._log_once(f"cached prompts were not saved: {error.strerror or error}")
        return count

    def clear(self) -> None:
        self._listed_at_ns, self._parents, self._children = None, {}, defaultdict(set)
        prompt_store.clear(self._folder)

    def _note(self, parent: str, name: str) -> None:
        self._parents[name] = parent
        self._children[parent].add(name)

    def _file_name(self, parent: str, name: str) -> str:
        return f"{self._prefix}-{parent}-{name}{prompt_store.SUFFIX}"

    def _path(self, name: str) -> Path:
        return self._folder / self._file_name(self._parents[name], name)

    def _reading(self, name: str, read: Callable[[BinaryIO], T]) -> T | None:
        if name not in self:
            return None
        path = self._path(name)
        self._progress()
        try:
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    raise ValueError("it is not a saved prompt")
                return read(file)
        except FileNotFoundError:
            pass  # deleted for room
        except (OSError, ValueError) as error:
            print(f"discarding the saved prompt {path.name}: {error}", flush=True)
            with contextlib.suppress(OSError):
                path.unlink()
        self._children[self._parents.pop(name)].discard(name)
        return None

    def _log_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            print(line, flush=True)


def _records(codes: bytes, data: Payload) -> list[NDArray[np.uint8]]:
    head = json.dumps([data.outline, [(array.dtype.str, array.shape) for array in data.arrays]]).encode()
    arrays = (array.reshape(-1).view(np.uint8) for array in data.arrays)
    return [np.frombuffer(codes, np.uint8), np.frombuffer(head, np.uint8), *arrays]


def _checksum(record: NDArray[np.uint8], name: str) -> bytes:
    """The name is part of it, so that one block's file can't pass for another's."""
    return xxhash.xxh3_64_digest(record.data, xxhash.xxh3_64_intdigest(name.encode()))


def _write_record(file: BinaryIO, record: NDArray[np.uint8], name: str) -> None:
    file.write(_NUMBER.pack(record.nbytes))
    file.write(record.data)
    file.write(_checksum(record, name))


def _read_record(file: BinaryIO, name: str) -> NDArray[np.uint8]:
    left_bytes = os.fstat(file.fileno()).st_size - file.tell() - 2 * _NUMBER.size
    if left_bytes < 0 or (size_bytes := _NUMBER.unpack(file.read(_NUMBER.size))[0]) > left_bytes:
        raise ValueError("it is cut short")
    record = np.frombuffer(file.read(size_bytes), np.uint8)
    if file.read(_NUMBER.size) != _checksum(record, name):
        raise ValueError("it is damaged")
    return record
