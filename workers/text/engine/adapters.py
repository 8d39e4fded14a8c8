"""The LoRA adapters that a worker holds, and giving each row of a step its own.

An adapter is loaded on its first request's own thread. The model's layers are wrapped only while a step that needs
them is built, so a step without adapters is exactly the plain model's.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workers.contract import adapters
from workers.contract.adapters import BadAdapter, Description, Stamp, StillWritten
from workers.contract.safetensors import Tensor
from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError
from workers.text.engine.jobs import Job, Jobs

_NUMBER_BYTES = 4  # on a CPU, `gather_mm` takes only float32


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter's files. An answer keeps the one that it began with."""

    digest: str  # of its weights and scales
    layers: dict[str, tuple[Any, Any, float]]  # the matrices down to its rank and up again, and the scale

    @cached_property
    def size_bytes(self) -> int:
        return sum(down.nbytes + up.nbytes for down, up, _ in self.layers.values())

    @cached_property
    def rank(self) -> int:
        return int(max(up.shape[0] for _, up, _ in self.layers.values()))


Mix = tuple[Adapter | None, ...]  # one for each row of a step


class Adapters:
    """`get` and `idle_bytes` are for any thread, and the rest for the inference thread."""

    def __init__(self, model: Any, memory: Allowance, jobs: Jobs) -> None:
        self._memory, self._jobs, self._places = memory, jobs, _linear_layers(model)
        self._latest: dict[Path, tuple[Stamp, Adapter]] = {}  # the least recently used first
        self._loading: dict[Path, threading.Lock] = {}
        self._wrappers: dict[Mix, dict[str, _Wrapper]] = {}

    @property
    def idle_bytes(self) -> int:
        return sum(adapter.size_bytes for _, adapter in self._idle())

    def get(self, folder: Path, cancelled: Callable[[], bool]) -> Adapter:
        """The adapter as its files are now."""
        with self._loading.setdefault(folder, threading.Lock()):
            latest = self._latest.pop(folder, None)
            if latest is None or latest[0] != adapters.stamp(folder):
                del latest
                latest = self._load(folder, cancelled)
            self._latest[folder] = latest
            return latest[1]

    def drop_idle(self, size_bytes: float) -> None:
        for folder, adapter in self._idle():
            if size_bytes > 0:
                self._latest.pop(folder, None)
                size_bytes -= adapter.size_bytes

    def stacking_bytes(self, jobs: Sequence[Job]) -> int:
        """What a step of these jobs has yet to take for one copy of their adapters, padded to the highest rank."""
        mix = _mix_of(jobs)
        if len(distinct := set(filter(None, mix))) < 2 or mix in self._wrappers:
            return 0
        names = set().union(*(each.layers for each in distinct))
        widths = sum(sum(self._places[name].widths) for name in names)
        return len(distinct) * max(each.rank for each in distinct) * widths * _NUMBER_BYTES

    def drop_unused_stacks(self) -> None:
        if self._wrappers:
            batches = [*self._jobs.batches, *((job,) for job in self._jobs.reading)]
            self._wrappers = {mix: self._wrappers[mix] for mix in map(_mix_of, batches) if mix in self._wrappers}

    @contextlib.contextmanager
    def applied(self, jobs: Sequence[Job]) -> Iterator[None]:
        """In this block, each row that the model is called with gets its job's adapter."""
        mix = _mix_of(jobs)
        if any(mix) and mix not in self._wrappers:
            names = set().union(*(each.layers for each in mix if each))
            self._wrappers[mix] = {name: _Wrapper(self._places[name].layer, name, mix) for name in names}
        wrappers = self._wrappers.get(mix, {})
        for name, wrapper in wrappers.items():
            self._places[name].put(wrapper)
        try:
            yield
        finally:
            for name in wrappers:
                self._places[name].put(self._places[name].layer)

    def _idle(self) -> list[tuple[Path, Adapter]]:
        if not self._latest:
            return []
        used = set(_mix_of([*self._jobs.running, *self._jobs.waiting]))
        return [(folder, adapter) for folder, (_, adapter) in self._latest.copy().items() if adapter not in used]

    def _load(self, folder: Path, cancelled: Callable[[], bool]) -> tuple[Stamp, Adapter]:
        def read() -> Adapter:
            described = adapters.describe(folder)
            adapters.check_suits(described, {name: place.widths for name, place in self._places.items()})
            sizes = [
                _NUMBER_BYTES * np.prod(t.shape) for each in described.layers.values() for t in (each.down, each.up)
            ]
            with self._memory.hold(float(sum(sizes) + 3 * max(sizes)), cancelled):
                return _read(described)

        try:
            adapter, stamp = adapters.when_written(folder, read)
        except (BadAdapter, OSError) as error:
            status = 503 if isinstance(error, StillWritten) else 502
            raise WorkerError(f"The adapter can't be used: {error}.", "bad_adapter", status) from None
        return stamp, adapter


@dataclass(frozen=True)
class _Place:
    """Where a linear layer hangs in the model."""

    parent: Any
    key: str | int
    layer: Any
    widths: tuple[int, int]

    def put(self, layer: Any) -> None:
        self.parent[self.key] = layer


class _Wrapper(nn.Module):  # type: ignore[misc]
    """It has no `weight`, so a model that would go around the layer fails rather than leave the adapter out."""

    def __init__(self, layer: Any, name: str, mix: Mix) -> None:
        super().__init__()
        loras = {each: each.layers[name] for each in mix if each and name in each.layers}
        self.linear, self.rows = layer, len(mix)
        self.scales = mx.array([loras[each][2] if each in loras else 0.0 for each in mix]).reshape(-1, 1, 1)
        downs, ups, _ = zip(*loras.values(), strict=True)
        self.down, self.up, self.indices = downs[0], ups[0], None
        if len(loras) > 1:
            rank, numbers = max(up.shape[0] for up in ups), {each: number for number, each in enumerate(loras)}
            self.down = mx.stack([mx.pad(down, [(0, 0), (0, rank - down.shape[1])]) for down in downs])
            self.up = mx.stack([mx.pad(up, [(0, rank - up.shape[0]), (0, 0)]) for up in ups])
            self.indices = mx.array([numbers.get(each, 0) if each else 0 for each in mix], mx.uint32)
            mx.eval(self.down, self.up)

    def __call__(self, inputs: Any) -> Any:
        outputs, rows = self.linear(inputs), inputs.reshape(self.rows, -1, inputs.shape[-1])
        if self.indices is None:
            change = (rows @ self.down) @ self.up
        else:
            change = mx.gather_mm(rows.astype(mx.float32), self.down, rhs_indices=self.indices)
            change = mx.gather_mm(change, self.up, rhs_indices=self.indices)
        return outputs + (self.scales * change).astype(inputs.dtype).reshape(outputs.shape)


def _mix_of(jobs: Sequence[Job]) -> Mix:
    return tuple(job.order.adapter for job in jobs)


def _linear_layers(model: Any) -> dict[str, _Place]:
    places = {}
    for path, layer in model.named_modules() if isinstance(model, nn.Module) else ():  # DiffusionGemma's is a view
        if isinstance(layer, nn.Linear | nn.QuantizedLinear):
            *steps, key = (int(step) if step.isdecimal() else step for step in path.split("."))
            parent = model
            for step in steps:
                parent = parent[step]
            outputs, inputs = layer.weight.shape
            inputs = inputs * 32 // layer.bits if isinstance(layer, nn.QuantizedLinear) else inputs
            places[adapters.layer_name(path)] = _Place(parent, key, layer, (inputs, outputs))
    return places


def _read(described: Description) -> Adapter:
    digest = hashlib.sha256()
    with described.file.open("rb") as file:

        def matrix(tensor: Tensor) -> Any:
            file.seek(tensor.start)
            if len(data := file.read(tensor.size_bytes)) < tensor.size_bytes:
                raise BadAdapter(f"{described.file} is cut short")
            digest.update(data)
            if tensor.dtype == "BF16":
                numbers = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                numbers = np.frombuffer(data, "<f4" if tensor.dtype == "F32" else "<f2").astype(np.float32, copy=False)
            # Such a number would also spoil the other rows of a batch, whose scale of 0 doesn't undo it.
            if not np.isfinite(numbers).all():
                raise BadAdapter("some of its weights are not numbers, as after a training run that diverged")
            numbers = numbers.reshape(tensor.shape)
            return mx.array(np.ascontiguousarray(numbers.T if described.is_peft else numbers))

        layers = {}
        for name, lora in sorted(described.layers.items()):
            digest.update(repr((name, lora.scale, lora.down.dtype, lora.up.dtype, described.is_peft)).encode())
            layers[name] = (matrix(lora.down), matrix(lora.up), lora.scale)
    return Adapter(digest.hexdigest(), layers)
