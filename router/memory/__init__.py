"""Process and system memory, as the operating system reports it."""

import sys
from functools import cache

from router.memory.readings import Meter, SystemMemory
from router.memory.steady import SteadyMeter

__all__ = ["Meter", "SystemMemory", "meter"]


@cache
def meter() -> Meter:
    """Its readings never raise."""
    from router.memory import darwin, linux

    return SteadyMeter(darwin.DarwinMeter if sys.platform == "darwin" else linux.LinuxMeter)
