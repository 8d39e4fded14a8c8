"""The header of a GGUF file. The `gguf` package would bring numpy into the router."""

import contextlib
import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, BinaryIO

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_OLLAMAS_BLOB = re.compile(r"sha256-[0-9a-f]{64}")
_LARGEST_HEADER_BYTES = 100 * 10**6
_LONGEST_KEPT_ARRAY = 1024  # one value for each layer is of use, and a vocabulary is not
# For each type of tensor: the weights in a block, and the block's bytes.
BLOCKS = {0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 30: (1, 2)}
BLOCKS |= {10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 20: (32, 18), 39: (32, 17)}
BLOCKS |= {16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 21: (256, 110), 22: (256, 82), 23: (256, 136)}
# By `general.file_type`.
QUANTIZATIONS = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 32: "BF16"}
QUANTIZATIONS |= {11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M"}
QUANTIZATIONS |= {18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S"}
QUANTIZATIONS |= {25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 38: "MXFP4_MOE"}


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    parameter_count: int = 0
    least_bytes: int = 0  # the size that the file must have

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    def value(self, key: str) -> Any:
        """One of the architecture's own."""
        return self.values.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """0 if it has none. Where each layer has its own, this is their mean."""
        value = self.value(key)
        numbers = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]
        return max(0, math.ceil(sum(numbers) / len(numbers))) if numbers else 0


def is_gguf(path: PurePath) -> bool:
    """By its name. Ollama's files have no suffix."""
    return path.suffix == ".gguf" or is_ollamas(path)


def is_ollamas(path: PurePath) -> bool:
    return bool(_OLLAMAS_BLOB.fullmatch(path.name))


def is_model(path: PurePath) -> bool:
    """Not a projector for images, nor an importance matrix, which are kept beside a model in the same format."""
    is_matrix = "imatrix" in path.stem.lower().split(".")[-1:] or path.stem.lower().startswith("imatrix")
    return is_gguf(path) and not is_projector(path) and not is_matrix


def is_projector(path: PurePath) -> bool:
    return path.suffix == ".gguf" and "mmproj" in path.name.lower()


def read(path: Path) -> Header:
    """Raises EOFError if the file ends within its header, and ValueError if it is no GGUF file."""
    stat = path.stat()
    return _read(path, stat.st_size, stat.st_mtime_ns)


def read_shape(path: Path) -> Header:
    """The values that stand before the vocabulary, which takes far longer to pass. Empty if it can't be read."""
    values = {}
    with contextlib.suppress(OSError, EOFError, ValueError), path.open("rb") as file:
        reader = _Reader(file)
        for key in reader.keys():  # noqa: SIM118
            if key == "tokenizer.ggml.tokens":
                break
            values[key] = reader.value(reader.number("I"))
    return Header(values)


@lru_cache(maxsize=256)
def _read(path: Path, *_stamp: int) -> Header:
    with path.open("rb") as file:
        reader = _Reader(file)
        values = {key: reader.value(reader.number("I")) for key in reader.keys()}  # noqa: SIM118
        parameter_count = data_bytes = 0
        for _ in range(reader.tensor_count):
            reader.text()
            size = math.prod(reader.numbers("Q", min(reader.number("I"), 8)))
            # A type that isn't in the table is taken for one bit a weight, which none falls below.
            block, block_bytes = BLOCKS.get(reader.number("I"), (8, 1))
            data_bytes = max(data_bytes, reader.number("Q") + size // block * block_bytes)
            parameter_count += size
        alignment = values.get("general.alignment")
        padding = -file.tell() % (alignment if isinstance(alignment, int) and alignment > 0 else 32)
        return Header(values, parameter_count, file.tell() + (padding + data_bytes if data_bytes else 0))


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._left_bytes = _LARGEST_HEADER_BYTES
        if file.read(4) != MAGIC or self.number("I") not in (2, 3):
            raise ValueError("it doesn't start as GGUF's versions 2 and 3 do")
        self.tensor_count, self._key_count = self.numbers("Q", 2)

    def keys(self) -> Iterator[str]:
        return (self.text() for _ in range(self._key_count))

    def value(self, type_: int) -> Any:
        if type_ != _ARRAY:
            return self._single(type_)
        type_, count = self.number("I"), self.number("Q")
        if count <= _LONGEST_KEPT_ARRAY:
            return [self._single(type_) for _ in range(count)]
        if type_ in _NUMBERS:
            self._file.seek(self._spend(count * struct.calcsize(_NUMBERS[type_])), os.SEEK_CUR)
            return None
        for _ in range(count):
            self._take(int.from_bytes(self._take(8), "little"))
        return None

    def text(self) -> str:
        return self._take(self.number("Q")).decode(errors="replace")

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))

    def _single(self, type_: int) -> Any:
        if type_ != _STRING and type_ not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {type_}")
        return self.text() if type_ == _STRING else self.number(_NUMBERS[type_])

    def _take(self, size_bytes: int) -> bytes:
        data = self._file.read(self._spend(size_bytes))
        if len(data) < size_bytes:
            raise EOFError
        return data

    def _spend(self, size_bytes: int) -> int:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise ValueError("its header is larger than 100 MB")
        return size_bytes
