"""From a model's layers to the plain arrays that blocks hold, and back.

A layer that keeps keys and values for every token is cut into blocks. Any other goes whole into a checkpoint, as an
outline of its attributes. That is safe because a root covers the libraries' versions.
"""

import copy
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from numpy.typing import NDArray

from workers.text.engine import layers as model_layers
from workers.text.engine.cache.store import Payload
from workers.text.engine.cache.tree import BLOCK_TOKENS, Span
from workers.text.engine.layers import GROWTH_TOKENS, Layers, PartSize

# These hold nothing but `keys`, `values` and `offset` that depends on the prompt. A subclass may hold more.
_CUTTABLE = ("KVCache", "QuantizedKVCache", "TurboQuantKVCache")
_PACKAGES = ("mlx_lm", "mlx_vlm")
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}

Allocate = Callable[[NDArray[Any]], NDArray[Any]]


class Layout:
    def __init__(self, plain: Layers, quantized: Layers) -> None:
        """Both have taken in a few tokens, and the second has then been quantized if the model's options ask for it."""
        pairs = list(zip(model_layers.parts(plain), model_layers.parts(quantized), strict=True))
        self._is_cut = [_is_cuttable(one) and _is_cuttable(other) for one, other in pairs]
        # A layer that shares another's keys may have a cache that stays empty.
        self._is_unused = [_is_cuttable(part) and part.keys is None for part, _ in pairs]
        self.part_sizes = [
            (PartSize.of(one), PartSize.of(other), is_cut)
            for (one, other), is_cut in zip(pairs, self._is_cut, strict=True)
        ]
        self._examples = {
            is_quantized: _hollow(layers, iter(self._is_cut)) for is_quantized, layers in enumerate((plain, quantized))
        }

    @property
    def checkpoint_tokens(self) -> float | None:
        """The distance at which checkpoints cost no more than the blocks between them. None if none are needed."""
        if all(self._is_cut):
            return None
        token_bytes = sum(part.token_bytes for _, part, is_cut in self.part_sizes if is_cut)
        fixed_bytes = sum(part.size_bytes(2**31) for _, part, is_cut in self.part_sizes if not is_cut)
        return BLOCK_TOKENS * max(1, math.ceil(fixed_bytes / token_bytes / BLOCK_TOKENS)) if token_bytes else math.inf

    def copy(
        self, layers: Iterable[Any], spans: Sequence[Span], with_checkpoint: bool
    ) -> tuple[list[Payload], Payload | None]:
        """It takes one layer at a time, so a caller that lets go of each never holds two whole copies."""
        pieces: list[list[NDArray[Any]]] = [[] for _ in spans]
        dtypes, outlines = [], []
        whole: list[NDArray[Any]] = []
        for part, is_cut, is_unused in zip(model_layers.parts(layers), self._is_cut, self._is_unused, strict=True):
            if not is_cut and with_checkpoint:
                outlines.append(_outline(_without_overhang(part), whole))
            elif is_cut and spans and not is_unused:
                if part.offset < max(end for _, end in spans):
                    raise TypeError("a layer of this model doesn't hold all of its tokens")
                for _, array in tree_flatten((part.keys, part.values)):
                    dtypes.append(_dtype_name(array.dtype))
                    view = _as_numpy(array)
                    for piece, (start, end) in zip(pieces, spans, strict=True):
                        piece.append(view[:, :, start:end].copy())
        return [Payload(dtypes, piece) for piece in pieces], Payload(outlines, whole) if with_checkpoint else None

    def restore(
        self,
        read: Callable[[Allocate], tuple[Any, Payload | None] | None],
        tokens: int,
        room_tokens: int,
        is_quantized: bool,
    ) -> Layers | None:
        """The layers after `tokens`, with room for `room_tokens`, so that reading the rest needn't copy them again."""
        arrays = []

        def allocate(sample: NDArray[Any]) -> NDArray[Any]:
            shape = (*sample.shape[:2], math.ceil(room_tokens / GROWTH_TOKENS) * GROWTH_TOKENS, *sample.shape[3:])
            arrays.append(mx.zeros(shape, _UNSIGNED[sample.itemsize]))
            mx.eval(arrays[-1])
            return np.asarray(arrays[-1]).view(sample.dtype)  # the array's own memory

        if (found := read(allocate)) is None:
            return None
        dtypes, checkpoint = found
        filled = iter([array.view(getattr(mx, name)) for array, name in zip(arrays, dtypes, strict=True)])
        outlines, whole = (iter(checkpoint.outline), iter(checkpoint.arrays)) if checkpoint else (iter(()), iter(()))
        places = iter(zip(self._is_cut, self._is_unused, strict=True))

        def rebuild(example: Any) -> Any:
            part, (is_cut, is_unused) = copy.copy(example), next(places)
            if not is_cut:
                return _rebuild(next(outlines), whole)
            if not is_unused:
                part.keys, part.values = tree_map(lambda _: next(filled), (example.keys, example.values))
                part.offset = tokens
            return part

        layers = _map_parts(rebuild, self._examples[is_quantized])
        model_layers.evaluate(layers)
        return layers


def _map_parts(change: Callable[[Any], Any], layers: Iterable[Any]) -> list[Any]:
    """A closure that called itself instead would be a cycle, and would hold its arrays until Python next collects."""
    changed = []
    for layer in layers:
        if hasattr(layer, "caches"):
            changed.append(copy.copy(layer))
            changed[-1].caches = type(layer.caches)(_map_parts(change, layer.caches))
        else:
            changed.append(change(layer))
    return changed


def _is_cuttable(part: Any) -> bool:
    module = type(part).__module__
    return type(part).__name__ in _CUTTABLE and module.endswith((".models.cache", ".turboquant"))


def _hollow(layers: Iterable[Any], is_cut: Iterator[bool]) -> list[Any]:
    """The layers without their arrays. One that was never computed would keep all the weights behind it alive."""

    def empty(whole: Any) -> Any:
        if not next(is_cut):
            return None
        part = copy.copy(whole)
        if part.keys is not None:
            part.keys, part.values = tree_map(lambda _: None, (part.keys, part.values))
            if hasattr(part, "_cached_state"):  # TurboQuant's note of its latest slices
                part._cached_state, part._cached_state_offset = None, -1
        return part

    return _map_parts(empty, layers)


def _as_numpy(array: Any) -> NDArray[Any]:
    """The array's own memory. NumPy has no bfloat16, so that is seen as whole numbers."""
    array = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    mx.eval(array)
    return np.asarray(array)


def _without_overhang(part: Any) -> Any:
    """A sliding window holds room for tokens to come, or else the whole of its latest step. Neither is needed."""
    if type(part).__name__ != "RotatingKVCache" or part.keys is None or part.keep:
        return part
    if part._idx == part.keys.shape[2] or part._idx == part.offset:  # it is in order, up to `_idx`
        part, first = copy.copy(part), max(0, part._idx - part.max_size)
        part.keys, part.values = part.keys[:, :, first : part._idx], part.values[:, :, first : part._idx]
        part._idx -= first
    return part


def _outline(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """Plain data that describes `value`, whose arrays are copied to `arrays`. Raises TypeError if there is none."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, mx.array):
        arrays.append(_as_numpy(value).copy())
        return ["array", _dtype_name(value.dtype)]
    if isinstance(value, mx.Dtype):
        return ["dtype", _dtype_name(value)]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_outline(item, arrays) for item in value]]
    if type(value) is dict:
        return ["dict", [_outline(pair, arrays) for pair in value.items()]]
    owner = type(value)
    if owner.__module__.partition(".")[0] in _PACKAGES and not isinstance(value, list | dict):
        fields = tuple(value) if isinstance(value, tuple) else vars(value)
        return ["object", owner.__module__, owner.__name__, _outline(fields, arrays)]
    raise TypeError(f"this model's state holds a {owner.__name__}")


def _rebuild(outline: Any, arrays: Any) -> Any:
    match outline:
        case ["array", name]:
            array = mx.array(next(arrays))
            return array.view(mx.bfloat16) if name == "bfloat16" else array
        case ["dtype", name]:
            return getattr(mx, name)
        case ["list" | "tuple" | "dict" as kind, items]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind]([_rebuild(item, arrays) for item in items])
        case ["object", module, name, fields]:
            # Nothing is imported or called because a file says so.
            owner = getattr(sys.modules.get(module), name, None)
            if module.partition(".")[0] not in _PACKAGES or not isinstance(owner, type):
                raise TypeError(f"a saved prompt holds a {name}, which this worker doesn't know")
            if issubclass(owner, tuple):
                return tuple.__new__(owner, _rebuild(fields, arrays))
            value: Any = object.__new__(owner)
            vars(value).update(_rebuild(fields, arrays))
            return value
    return outline


def _dtype_name(dtype: Any) -> str:
    return "bool_" if dtype == mx.bool_ else str(dtype).rpartition(".")[2]
