"""Readings from /proc and from cgroups, which psutil ignores."""

import mmap
import re
from dataclasses import dataclass
from pathlib import Path

from router.memory.readings import SystemMemory


@dataclass(frozen=True)
class _Files:
    limit: str
    usage: str
    cache_keys: tuple[str, str]


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files("memory.max", "memory.current", ("inactive_file", "active_file"))


def _read(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.readall().decode()


def _figure(text: str, key: str) -> int:
    match = re.search(rf"^{key}:? +(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


class LinuxMeter:
    def __init__(self, root: Path = Path("/")) -> None:
        self._proc = root / "proc"
        self._cgroups = _cgroups(root)

    def process_bytes(self, pid: int) -> int:
        try:
            return int(_read(f"{self._proc}/{pid}/statm").split()[1]) * mmap.PAGESIZE
        except (OSError, IndexError):
            return 0

    def system(self) -> SystemMemory:
        meminfo = _read(self._proc / "meminfo")
        machine = total = _figure(meminfo, "MemTotal") * 1024
        available = _figure(meminfo, "MemAvailable") * 1024
        for folder, files in self._cgroups:
            try:
                limit = int(_read(f"{folder}/{files.limit}"))
                if limit >= machine:
                    continue
                stat = _read(f"{folder}/memory.stat")
                # Weights that were read twice sit on the active list, and the kernel reclaims those as well.
                used = int(_read(f"{folder}/{files.usage}")) - sum(_figure(stat, key) for key in files.cache_keys)
            except (OSError, ValueError):  # ValueError: the limit is "max"
                continue
            total, available = min(total, limit), min(available, max(0, limit - used))
        return SystemMemory(total, min(total, available))


def _cgroups(root: Path) -> list[tuple[Path, _Files]]:
    """This process's memory cgroup and its ancestors, since any of them can hold the tightest limit."""
    try:
        lines = _read(root / "proc/self/cgroup").splitlines()
    except OSError:
        return []
    found = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, files = ("sys/fs/cgroup/memory", _V1) if controllers else ("sys/fs/cgroup", _V2)
        group = Path(name.lstrip("/"))
        # In a container the named path may not exist, and the mount's top is the container's own group.
        folders = [root / mount / part for part in (group, *group.parents)]
        found += [(folder, files) for folder in folders if (folder / files.limit).exists()]
    return found
