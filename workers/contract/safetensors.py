"""What a safetensors file's header says. It is standard library only, since the router reads headers too."""

import json
from dataclasses import dataclass
from pathlib import Path

LARGEST_HEADER_BYTES = 100 * 10**6


class Damaged(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    size_bytes: int


def read(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length if length <= LARGEST_HEADER_BYTES else 0)
    try:
        return {
            name: Tensor(each["dtype"], tuple(map(int, each["shape"])), 8 + length + start, end - start)
            for name, each in json.loads(text).items()
            if name != "__metadata__"
            for start, end in [map(int, each["data_offsets"])]
        }
    except (ValueError, AttributeError, LookupError, TypeError, OverflowError, RecursionError):
        raise Damaged(f"{path} is cut short, or is not a safetensors file") from None


def read_whole(path: Path) -> dict[str, Tensor]:
    """The same, for a file that holds all that its header says."""
    tensors, size_bytes = read(path), path.stat().st_size
    if not all(0 <= each.start <= each.start + each.size_bytes <= size_bytes for each in tensors.values()):
        raise Damaged(f"{path} is cut short")
    return tensors
