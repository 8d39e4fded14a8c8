"""Process and system memory, as the operating system reports it."""

import sys
from functools import cache

from router.memory.readings import Meter, SystemMemory

__all__ = ["Meter", "SystemMemory", "meter"]


@cache
def meter() -> Meter:
    from router.memory import darwin, linux

    return darwin.DarwinMeter() if sys.platform == "darwin" else linux.LinuxMeter()
