"""Process and system memory, as the operating system reports it. Each platform has a file."""

import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from functools import cache

from router.memory.readings import Level, Meter, SystemMemory

__all__ = ["Level", "Meter", "SystemMemory", "meter"]

log = logging.getLogger(__name__)


@cache
def meter() -> Meter:
    from router.memory import darwin, linux

    return SteadyMeter(darwin.DarwinMeter if sys.platform == "darwin" else linux.LinuxMeter)


class SteadyMeter:
    """Its readings never raise, since a load, a stop or the start of the router may be waiting for one."""

    def __init__(self, make_meter: Callable[[], Meter]) -> None:
        self._meter = cache(make_meter)  # making it reads the system too, and is tried again if that fails
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._last = SystemMemory(total_bytes, total_bytes)

    def process_bytes(self, pid: int) -> int:
        try:
            return self._meter().process_bytes(pid)
        except Exception:
            return 0

    def system(self) -> SystemMemory:
        try:
            self._last = self._meter().system()
        except Exception as error:
            if self._last.is_fresh:
                log.warning("can't read the system's memory (%s), so its pressure goes unseen for now", error)
            self._last = dataclasses.replace(self._last, is_fresh=False)
        return self._last
