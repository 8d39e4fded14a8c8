"""Readings from libproc and sysctl. RSS alone can miss nearly all of a process's Metal memory."""

import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import Any

import psutil

from router.memory.readings import SystemMemory

# rusage_info_v0: a 16-byte uuid and six counters, then ri_resident_size, ri_phys_footprint and two times.
_RUSAGE_INFO_V0 = 0
_RUSAGE = struct.Struct("=64xQQ16x")
_PRESSURE_NORMAL = 1
# The pages that can be had without swapping: free ones, the file cache, and those that their owner lets go.
_AVAILABLE_PAGES = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")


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
        warned = (self._sysctl("kern.memorystatus_vm_pressure_level") or _PRESSURE_NORMAL) > _PRESSURE_NORMAL
        try:
            memory = self._virtual_memory()
        except Exception:
            # psutil 7.2 raises on macOS 27, where the kernel's statistics have outgrown the struct that it passes.
            total, pages = self._sysctl("hw.memsize"), [self._sysctl(name) for name in _AVAILABLE_PAGES]
            if not total or None in pages:
                raise
            return SystemMemory(total, min(total, sum(filter(None, pages)) * mmap.PAGESIZE), warned)
        return SystemMemory(memory.total, memory.available, warned, memory.wired)

    def _sysctl(self, name: str) -> int | None:
        # Every Mac is little-endian, so a 32-bit value reads the same from this wider buffer.
        value = ctypes.c_uint64(0)
        size = ctypes.c_size_t(ctypes.sizeof(value))
        status = self._library.sysctlbyname(
            name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0)
        )
        return None if status else value.value
