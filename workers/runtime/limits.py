"""The process's size, and MLX's memory limits, held against upstream code that assumes it owns the machine."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable

import mlx.core as mx
import psutil

CACHE_LIMIT_BYTES = 128 * 2**20
_M_ARENA_MAX = -8  # from glibc's malloc.h
# XNU's rusage_info_v0: a 16-byte uuid and seven counters, then ri_phys_footprint and two times.
_RUSAGE_INFO_V0, _RUSAGE = 0, struct.Struct("=72xQ16x")

_process = psutil.Process()
_libc = ctypes.CDLL(None)
_bytes_before_load = 0


class _Wiring:
    """How much of MLX's memory Metal keeps resident. It follows the worker's charge."""

    def __init__(self) -> None:
        self.set_limit: Callable[[int], int] = mx.set_wired_limit
        self.most_bytes = self.wanted_bytes = self.limit_bytes = 0


_wiring = _Wiring()


def install() -> None:
    """Take over MLX's setters. Call it before any upstream import, which might keep a reference to the real ones."""
    set_cache_limit = mx.set_cache_limit
    setters = {
        "set_cache_limit": lambda limit: set_cache_limit(min(limit, CACHE_LIMIT_BYTES)),
        # mlx-lm and mlx-audio would wire the whole working set for each answer, in every worker.
        "set_wired_limit": lambda limit: _wiring.limit_bytes,
    }
    for name, setter in setters.items():
        for owner in (mx, mx.metal):
            if hasattr(owner, name):
                setattr(owner, name, setter)
    mx.set_cache_limit(CACHE_LIMIT_BYTES)
    if sys.platform == "linux":
        # glibc would give each thread a heap of its own, and `trim` can't free the top of those: up to 64 MB in each.
        _libc.mallopt(_M_ARENA_MAX, 1)


def working_set_bytes() -> int | None:
    """What the GPU can use, where there is one."""
    if not mx.metal.is_available():
        return None
    return int(mx.device_info()["max_recommended_working_set_size"])


def begin_load(wired_limit_bytes: int) -> None:
    """With a limit of 0, nothing is ever wired."""
    global _bytes_before_load
    _bytes_before_load = _process.memory_info().rss
    # Metal refuses a wired limit above its working set.
    _wiring.most_bytes = (working_set_bytes() or 0) if wired_limit_bytes else 0
    follow_charge(wired_limit_bytes)
    wire_charge()


def follow_charge(charge_bytes: float) -> None:
    """Note the worker's charge, from any thread. The inference thread wires that much before its next step."""
    _wiring.wanted_bytes = int(min(charge_bytes, _wiring.most_bytes))


def wire_charge() -> None:
    """For the thread that does MLX's work, since the limit must not change while the GPU is busy."""
    if (wanted_bytes := _wiring.wanted_bytes) != _wiring.limit_bytes:
        mx.synchronize()
        _wiring.set_limit(wanted_bytes)
        _wiring.limit_bytes = wanted_bytes


def held_bytes() -> int:
    """This process's size.

    On a Mac the resident size misses Metal's buffers and compressed pages, and MLX's count misses all that Python and
    the tokenizer hold. The footprint has both, but not an array whose pages have yet to be touched.
    """
    resident: int = _process.memory_info().rss
    if not mx.metal.is_available():
        return resident
    return max(resident, _footprint_bytes(), _bytes_before_load + int(mx.get_active_memory() + mx.get_cache_memory()))


def _footprint_bytes() -> int:
    if not hasattr(_libc, "proc_pid_rusage"):
        return 0
    usage = ctypes.create_string_buffer(_RUSAGE.size)
    failed = _libc.proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V0, usage)
    return 0 if failed else int(_RUSAGE.unpack(usage.raw)[0])


def trim() -> None:
    """Hand the memory that MLX and malloc keep for reuse back to the system."""
    mx.clear_cache()
    if sys.platform == "darwin":
        _libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    else:
        _libc.malloc_trim(ctypes.c_size_t(0))


def release() -> None:
    """Unwire and free what MLX holds. On macOS, memory still wired when a process dies may stay lost."""
    if mx.metal.is_available():  # elsewhere the exit frees it all, and clearing would wait for a running kernel
        _wiring.most_bytes = _wiring.wanted_bytes = _wiring.limit_bytes = 0
        _wiring.set_limit(0)
        mx.clear_cache()
