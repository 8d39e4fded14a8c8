"""A model's state, which is a list of the backend's own cache objects, one for each layer.

Both backends' classes have the same undocumented methods, which a contract test pins. Whatever copies the state does so
one layer at a time, so that there are never two whole copies.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

Layers = list[Any]

# The backends' caches make room for this many tokens at a time.
GROWTH_TOKENS = 256


@dataclass(frozen=True)
class PartSize:
    """How one layer's state grows."""

    fixed_bytes: int  # a recurrent state
    token_bytes: float
    window_tokens: float

    @classmethod
    def of(cls, part: Any) -> "PartSize":
        keys = arrays(getattr(part, "keys", None))
        if not keys or keys[0].ndim < 3:
            return cls(size_bytes(part), 0, math.inf)
        token_bytes = size_bytes((part.keys, getattr(part, "values", None))) / keys[0].shape[2]
        return cls(0, token_bytes, getattr(part, "max_size", None) or math.inf)

    def size_bytes(self, tokens: float) -> float:
        return self.fixed_bytes + self.token_bytes * min(tokens, self.window_tokens)


def arrays(value: object) -> list[Any]:
    """Every array that a cache, a layer or a list of them holds."""
    found, seen, unvisited = [], set(), [value]
    while unvisited:
        if id(item := unvisited.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, mx.array):
            found.append(item)
        elif isinstance(item, list | tuple):
            unvisited.extend(reversed(item))
        elif isinstance(item, dict) and not callable(item):
            unvisited.extend(item.values())
        elif hasattr(item, "__dict__") and not callable(item):
            unvisited.extend(vars(item).values())
    return found


def size_bytes(value: object) -> int:
    return sum(array.nbytes for array in arrays(value))


def evaluate(value: object) -> None:
    mx.eval(arrays(value))


def parts(layers: Iterable[Any]) -> Iterator[Any]:
    """A hybrid model's layer is a list of caches of different sorts."""
    for layer in layers:
        if hasattr(layer, "caches"):
            yield from parts(layer.caches)
        else:
            yield layer


def can_merge(layers: Layers) -> bool:
    """Whether they can share a batch. A `merge` that is only inherited would drop whatever a subclass adds."""
    return all("merge" in vars(type(part)) for part in parts(layers))


def can_cut(layers: Layers, after_tokens: int = 0) -> bool:
    """Whether it can be taken back to any shorter prompt, once it has read `after_tokens` more."""
    return all(
        hasattr(part, "is_trimmable")
        and part.is_trimmable()
        and not getattr(part, "start_position", 0)
        and (getattr(part, "max_size", None) is None or part.offset + after_tokens < part.max_size)
        for part in parts(layers)
    )


def grow_by(layers: Layers, tokens: int) -> None:
    """Have a batch's cache make room for no more than this at a time. Every change of rows copies that room too."""
    for part in parts(layers):
        if type(part).__name__ == "BatchKVCache":
            part.step = min(tokens, GROWTH_TOKENS)


def take_rows(layer: Any, rows: Iterable[int]) -> list[Any]:
    """Copies of these rows of a batch's layer. They are computed together, since each wait for MLX takes time."""
    taken = [_tightened(layer.extract(row)) for row in rows]
    evaluate(taken)
    return taken


def _tightened(layer: Any) -> Any:
    """Give each array a buffer of its own size. A slice would keep all of what it was cut from alive."""
    for part in parts([layer]):
        for name, value in vars(part).items():
            if isinstance(value, mx.array | list | tuple):
                vars(part)[name] = tree_map(lambda x: mx.contiguous(x) if isinstance(x, mx.array) else x, value)
    return layer
