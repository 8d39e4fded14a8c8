"""OpenBLAS on Linux. MLX's CPU build bundles the reference BLAS, which is many times slower in float32."""

import ctypes.util
import importlib.metadata
import sys
from functools import cache

from router.config import Model
from workers.contract.kinds import KINDS

# Idle OpenBLAS threads spin for 2 to this power cycles. Its default, a tenth of a second, starves other workers.
SPIN_EXPONENT = "18"
OPTIONS = ("openblas", "float32")  # the router's own keys in a model's `options`


@cache
def openblas() -> str | None:
    if sys.platform != "linux":
        return None
    # With a CUDA build the work is on the GPU, where float32 only costs memory.
    if any(next(iter(importlib.metadata.distributions(name=f"mlx-cuda-{n}")), None) for n in (12, 13)):
        return None
    return ctypes.util.find_library("openblas")


def is_wanted(model: Model) -> bool:
    return model.entry.options.get("openblas", True) not in (False, "off", "no")


def wants_float32(model: Model, kind: str | None, fits: bool) -> bool:
    setting = model.entry.options.get("float32", "auto")
    if kind is None or setting != "auto":
        return kind is not None and setting in (True, "on")
    return fits and KINDS[kind].faster_in_float32 and is_wanted(model) and openblas() is not None
