"""What every platform reports."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol


class Level(IntEnum):
    """The operating system's own word on its memory. Only macOS has one, and these are its numbers."""

    NORMAL = 1
    WARNING = 2
    CRITICAL = 4


@dataclass(frozen=True)
class SystemMemory:
    total_bytes: int
    available_bytes: int
    level: Level = Level.NORMAL
    wired_bytes: int | None = None
    swap_bytes: int = 0  # in use, where the system has a level
    is_fresh: bool = True  # false if the reading failed, and this is the last one or only the machine's size

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.available_bytes


class Meter(Protocol):
    def process_bytes(self, pid: int) -> int:
        """Zero for a process that has gone."""

    def system(self) -> SystemMemory: ...
