"""Running a model in float32, which on a CPU with OpenBLAS is many times faster than half precision."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

_HALF = (mx.float16, mx.bfloat16)
_BYTES_AT_ONCE = 32 * 2**20


def read_wide(model: Any) -> None:
    """Read a lazily loaded model's weights as float32, with a peak of little more than the result.

    Each array is held in both precisions for a moment, so the largest go first, while there is still room for that.
    """
    model.set_dtype(mx.float32, lambda dtype: dtype in _HALF)
    unread = sorted((array for _, array in tree_flatten(model.parameters())), key=lambda array: array.nbytes)
    while unread:
        some, size_bytes = [], 0
        while unread and size_bytes < _BYTES_AT_ONCE:
            some.append(unread.pop())
            size_bytes += some[-1].nbytes
        mx.eval(some)
        if mx.get_cache_memory() > _BYTES_AT_ONCE:
            mx.clear_cache()
    _widen(model)


def _widen(model: Any) -> None:
    """Turn a model's half-precision arrays into float32, in place. Packed quantized weights stay as they are.

    This goes beyond `Module.set_dtype`: it also covers arrays whose names start with an underscore, which MLX
    doesn't count as parameters, and attributes that hold a dtype to cast inputs to.
    """
    for module in model.modules():
        # A module is a dict of its arrays and containers; its other attributes are ordinary ones.
        for key, value in list(module.items()):
            if (wide := _widened(value)) is not value:
                module[key] = wide
        for name, value in list(vars(module).items()):
            if isinstance(value, mx.Dtype) and value in _HALF:
                setattr(module, name, mx.float32)


def _widened(value: Any) -> Any:
    if isinstance(value, mx.array) and value.dtype in _HALF:
        wide = value.astype(mx.float32)
        # One array at a time, so that the two copies of the model are never in memory together.
        mx.eval(wide)
        return wide
    if type(value) is list:
        value[:] = map(_widened, value)
    elif type(value) is dict:
        value.update({key: _widened(item) for key, item in value.items()})
    return value
