"""The places where models lie on disk without an entry, one file for each.

A source has two functions, and a line in `discovery.SOURCES`. `places(config)` says where to search, and touches no
disk but the home folder's. `has(name)` tells, without a search, whether a model of that name is there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from router.config.schema import Entry


@dataclass(frozen=True)
class Stored:
    """A repo or folder, which holds one model for MLX or any number of GGUF files."""

    name: str
    source: str  # what an entry's `model` would be
    folder: Path
    # For a source that describes its models itself. Then `source` is the one model's file.
    entry: Entry | None = None
    projector: Path | None = None
    problem: str | None = None  # why it can't run


@dataclass(frozen=True)
class Place:
    label: str
    folder: Path
    walk: Callable[[Path], Iterator[Stored]] = field(compare=False)  # called with `folder`
