"""Readings from libproc and sysctl. RSS alone can miss nearly all of a process's Metal memory."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import psutil

from router.memory.readings import SystemMemory

# rusage_info_v0: a 16-byte uuid and six counters, then ri_resident_size, ri_phys_footprint and two times.
_RUSAGE_INFO_V0 = 0
_RUSAGE = struct.Struct("=64xQQ16x")
_PRESSURE_NORMAL = 1


class DarwinMeter:
    def __init__(self, library: Any = None, virtual_memory: Callable[[], Any] = psutil.virtual_memory) -> None:
        self._library = library or ctypes.CDLL("/usr/lib/libSystem.B.dylib")
        self._virtual_memory = virtual_memory

    def process_bytes(self, pid: int) -> int:
        buffer = ctypes.create_string_buffer(_RUSAGE.size)
        if self._library.proc_pid_rusage(pid, _RUSAGE_INFO_V0, buffer) != 0:
            return 0
        # The footprint leaves out clean mapped files, which is how llama.cpp holds its weights.
        return int(max(_RUSAGE.unpack(buffer.raw)))

    def system(self) -> SystemMemory:
        memory = self._virtual_memory()
        return SystemMemory(memory.total, memory.available, self._pressure_level() > _PRESSURE_NORMAL, memory.wired)

    def _pressure_level(self) -> int:
        level = ctypes.c_int(_PRESSURE_NORMAL)
        size = ctypes.c_size_t(ctypes.sizeof(level))
        name = b"kern.memorystatus_vm_pressure_level"
        self._library.sysctlbyname(name, ctypes.pointer(level), ctypes.pointer(size), None, ctypes.c_size_t(0))
        return level.value
