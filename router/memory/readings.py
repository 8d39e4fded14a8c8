"""What every platform reports."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class SystemMemory:
    total_bytes: int
    available_bytes: int
    warned: bool = False  # the operating system itself signals pressure
    wired_bytes: int | None = None
    is_fresh: bool = True  # false if the reading failed, and this is the last one or only the machine's size

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.available_bytes


class Meter(Protocol):
    def process_bytes(self, pid: int) -> int:
        """Zero for a process that has gone."""

    def system(self) -> SystemMemory: ...
