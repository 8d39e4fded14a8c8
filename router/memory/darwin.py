"""Readings from libproc and sysctl. RSS alone can miss nearly all of a process's Metal memory."""

import contextlib
import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import Any

import psutil

from router.memory.readings import Level, SystemMemory

# rusage_info_v0: a 16-byte uuid and six counters, then ri_resident_size, ri_phys_footprint and two times.
_RUSAGE_INFO_V0 = 0
_RUSAGE = struct.Struct("=64xQQ16x")
# xsw_usage: the total, available and used bytes, then the page size and a flag.
_SWAP_USED = struct.Struct("=16xQ8x")
# Every Mac is little-endian, so a 32-bit value reads the same from this wider buffer.
_NUMBER = struct.Struct("=Q")
# The pages that can be had without swapping: free ones, the file cache, and those that their owner lets go. psutil's
# figure leaves out the file cache that is in use, such as the weights that a worker has just read.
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
        total_bytes = self._sysctl("hw.memsize")
        available_bytes = min(total_bytes, sum(map(self._sysctl, _AVAILABLE_PAGES)) * mmap.PAGESIZE)
        level, wired_bytes, swap_bytes = Level.NORMAL, None, 0
        with contextlib.suppress(OSError, ValueError):
            level = Level(self._sysctl("kern.memorystatus_vm_pressure_level"))
        with contextlib.suppress(OSError):
            swap_bytes = self._sysctl("vm.swapusage", _SWAP_USED)
        # psutil 7.2 raises on macOS 27, where the kernel's statistics have outgrown the struct that it passes.
        with contextlib.suppress(Exception):
            wired_bytes = self._virtual_memory().wired
        return SystemMemory(total_bytes, available_bytes, level, wired_bytes, swap_bytes)

    def _sysctl(self, name: str, layout: struct.Struct = _NUMBER) -> int:
        buffer, size = ctypes.create_string_buffer(layout.size), ctypes.c_size_t(layout.size)
        if self._library.sysctlbyname(name.encode(), buffer, ctypes.pointer(size), None, ctypes.c_size_t(0)):
            raise OSError(f"sysctl {name} failed")
        return int(layout.unpack(buffer.raw)[0])
