"""The format of a saved prompt.

After the magic line it is a series of records, each its length, its bytes, and their checksum:

    the head, as JSON; the tokens; the outline of every layer, as JSON; then each array that the outlines mention

Neither backend's own writer would do. They check nothing, can't stop at a deadline, and know only their own classes.
An outline lists an object's attributes, which is safe because the identity covers the libraries' versions.
"""

import copy
import json
import os
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np
import xxhash

from workers.text.engine import caches
from workers.text.engine.keys import KeptPrompt, PromptKey

VERSION = 1
_MAGIC = f"mlx-swap prompt {VERSION}\n".encode()
_NUMBER = struct.Struct("<Q")
_PACKAGES = ("mlx_lm", "mlx_vlm")


class Foreign(ValueError):
    """The file may be sound, but not for this worker."""


class Contents:
    """A cache laid out for writing. Raises TypeError if it holds something that can't be saved."""

    def __init__(self, identity: str, entry: KeptPrompt, layers: caches.Layers) -> None:
        self._arrays: list[Any] = []
        outlines = [self._outline(caches.cut(copy.deepcopy(layer), 0)) for layer in layers]
        head = {"identity": identity, "digests": entry.key.digests, "can_cut": entry.can_cut}
        self._records = [json.dumps(head).encode(), entry.key.tokens.tobytes(), json.dumps(outlines).encode()]
        sizes = [*map(len, self._records), *(array.nbytes for array in self._arrays)]
        self.size_bytes: int = len(_MAGIC) + sum(size + 2 * _NUMBER.size for size in sizes)

    def write(self, file: BinaryIO, deadline: float) -> None:
        file.write(_MAGIC)
        for record in self._records:
            _write_record(file, memoryview(record))
        for array in self._arrays:
            if time.monotonic() > deadline:
                raise TimeoutError("the time for saving ran out")
            # This is the array's own buffer, or for a slice, a copy of that one array.
            _write_record(file, memoryview(mx.contiguous(array).reshape(-1).view(mx.uint8) if array.size else b""))

    def _outline(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, mx.array):
            self._arrays.append(value)
            return ["array", _dtype_name(value.dtype), value.shape]
        if isinstance(value, mx.Dtype):
            return ["dtype", _dtype_name(value)]
        if type(value) in (list, tuple):
            return [type(value).__name__, [self._outline(item) for item in value]]
        if type(value) is dict:
            return ["dict", [self._outline(pair) for pair in value.items()]]
        owner = type(value)
        if owner.__module__.partition(".")[0] in _PACKAGES and not isinstance(value, list | dict):
            fields = tuple(value) if isinstance(value, tuple) else vars(value)
            return ["object", owner.__module__, owner.__name__, self._outline(fields)]
        raise TypeError(f"this model's cache holds a {owner.__name__}")


def read_head(file: BinaryIO, identity: str) -> KeptPrompt:
    """Raises ValueError, as `read_layers` does, for a file that is cut or damaged."""
    if file.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("it is not a saved prompt")
    head = json.loads(_read_record(file))
    if head["identity"] != identity:
        raise Foreign("it was made with other model files, options or libraries")
    return KeptPrompt(
        PromptKey(np.frombuffer(_read_record(file), np.int32), tuple(head["digests"])), head["can_cut"], 0
    )


def read_layers(file: BinaryIO) -> Iterator[Any]:
    """After `read_head`."""
    for outline in json.loads(_read_record(file)):
        yield _rebuild(outline, file)


def _rebuild(outline: Any, file: BinaryIO) -> Any:
    match outline:
        case ["array", dtype, shape]:
            if not (data := _read_record(file)):
                return mx.zeros(shape, getattr(mx, dtype))
            return mx.array(np.frombuffer(data, np.uint8)).view(getattr(mx, dtype)).reshape(shape)
        case ["dtype", name]:
            return getattr(mx, name)
        case ["list" | "tuple" | "dict" as kind, items]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind](_rebuild(item, file) for item in items)
        case ["object", module, name, fields]:
            # Nothing is imported or called because a file says so.
            owner = getattr(sys.modules.get(module), name, None)
            if module.partition(".")[0] not in _PACKAGES or not isinstance(owner, type):
                raise ValueError(f"it holds a {name}, which this worker doesn't know")
            if issubclass(owner, tuple):
                return tuple.__new__(owner, _rebuild(fields, file))
            value: Any = object.__new__(owner)
            vars(value).update(_rebuild(fields, file))
            return value
    return outline


def _dtype_name(dtype: Any) -> str:
    return "bool_" if dtype == mx.bool_ else str(dtype).rpartition(".")[2]


def _write_record(file: BinaryIO, data: memoryview) -> None:
    file.write(_NUMBER.pack(data.nbytes))
    file.write(data)
    file.write(xxhash.xxh3_64_digest(data))


def _read_record(file: BinaryIO) -> bytes:
    left_bytes = os.fstat(file.fileno()).st_size - file.tell() - 2 * _NUMBER.size
    if left_bytes < 0 or (size_bytes := _NUMBER.unpack(file.read(_NUMBER.size))[0]) > left_bytes:
        raise ValueError("it is cut short")
    data = file.read(size_bytes)
    if file.read(_NUMBER.size) != xxhash.xxh3_64_digest(data):
        raise ValueError("it is damaged")
    return data
