"""Running a model in float32, which on a CPU with OpenBLAS is many times faster than half precision."""

from typing import Any

import mlx.core as mx

_HALF = (mx.float16, mx.bfloat16)


def widen(model: Any) -> None:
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
