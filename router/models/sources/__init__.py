"""The places where models lie on disk without an entry, one file for each.

A source has two functions, and a line in `discovery.SOURCES`. `places(config)` says where to search, and touches no
disk but the home folder's. `has(name)` tells, without a search, whether a model of that name is there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Stored:
    """A repo or folder, which holds one model for MLX or any number of GGUF files."""

    name: str
    source: str  # what an entry's `model` would be
    folder: Path


@dataclass(frozen=True)
class Place:
    label: str
    folder: Path
    walk: Callable[[Path], Iterator[Stored]] = field(compare=False)  # called with `folder`
