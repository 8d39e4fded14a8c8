"""MLX's memory limits, set once and held against upstream code that assumes it owns the machine."""

import ctypes
import sys
from collections.abc import Callable

import mlx.core as mx
import psutil

CACHE_LIMIT_BYTES = 128 * 2**20
_M_ARENA_MAX = -8  # from glibc's malloc.h

_ceilings = {"set_cache_limit": CACHE_LIMIT_BYTES, "set_wired_limit": 0}
_process = psutil.Process()
_libc = ctypes.CDLL(None)
_bytes_before_load = 0


def install() -> None:
    """Cap MLX's setters. Call it before any upstream import, which might keep a reference to the real ones."""
    for name in _ceilings:
        capped = _capped(name, getattr(mx, name))
        setattr(mx, name, capped)
        if hasattr(mx.metal, name):
            setattr(mx.metal, name, capped)
    mx.set_cache_limit(CACHE_LIMIT_BYTES)
    if sys.platform == "linux":
        # glibc would give each thread a heap of its own, and `trim` can't free the top of those: up to 64 MB in each.
        _libc.mallopt(_M_ARENA_MAX, 1)


def _capped(name: str, setter: Callable[[int], int]) -> Callable[[int], int]:
    return lambda limit: setter(min(limit, _ceilings[name]))


def working_set_bytes() -> int | None:
    """What the GPU can use, where there is one."""
    if not mx.metal.is_available():
        return None
    return int(mx.device_info()["max_recommended_working_set_size"])


def fuses_attention(head_size: int) -> bool:
    """Metal computes attention for heads of some sizes without ever holding the scores."""
    return mx.metal.is_available() and head_size in (64, 80, 128)


def begin_load(wired_limit_bytes: int) -> None:
    global _bytes_before_load
    _bytes_before_load = _process.memory_info().rss
    wire(wired_limit_bytes)


def held_bytes() -> int:
    """This process's size. On Metal the resident size can miss MLX's arrays, so there MLX's own count is used too."""
    resident: int = _process.memory_info().rss
    if not mx.metal.is_available():
        return resident
    return max(resident, _bytes_before_load + int(mx.get_active_memory() + mx.get_cache_memory()))


def wire(limit_bytes: int) -> None:
    # Metal refuses a wired limit above its working set.
    _ceilings["set_wired_limit"] = min(limit_bytes, working_set_bytes() or 0)
    mx.set_wired_limit(limit_bytes)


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
        wire(0)
        mx.clear_cache()
