"""Whether a model fits a budget, and how much context there is then room for. The sizes are the scheduler's own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from router.config import Model
from router.models import llama_cpp
from router.models.locate import Located
from router.models.sizing import Sizing
from router.units import format_size

# Beside its state, a request takes a step's work and a copy of a layer.
_STATE_SHARE = 0.9


@dataclass(frozen=True)
class Room:
    budget_bytes: float
    pinned_bytes: Mapping[str, int]  # by model

    def beside_pins(self, model: Model) -> float:
        return self.budget_bytes - sum(size for name, size in self.pinned_bytes.items() if name != model.name)


@dataclass(frozen=True)
class Verdict:
    memory_bytes: int
    fits: bool
    context_tokens: int | None  # None where it keeps no conversation, or its files don't tell
    sentence: str


def judge(model: Model, files: Located, sizing: Sizing, room: Room) -> Verdict:
    needed_bytes, left_bytes = sizing.loaded_bytes(model, files), room.beside_pins(model)
    most_bytes = min(left_bytes, model.entry.memory_limit)
    fits = needed_bytes <= most_bytes
    tokens = _context_tokens(model, files, sizing, most_bytes - needed_bytes)
    sentence = f"it needs {format_size(needed_bytes)}, {'and' if fits else 'but'} "
    if model.entry.memory_limit < left_bytes:
        sentence += f"its memory_limit is {format_size(most_bytes)}"
    elif pins := [name for name in room.pinned_bytes if name != model.name and math.isfinite(left_bytes)]:
        sentence += f"pinned models ({', '.join(pins)}) leave {format_size(max(0, left_bytes))} of the budget"
    else:
        sentence += f"the budget is {format_size(left_bytes) if math.isfinite(left_bytes) else 'off'}"
    if tokens and not fits:
        sentence += f". It would fit with `options: {{context_length: {tokens}}}`"
    return Verdict(needed_bytes, fits, tokens, sentence)


def _context_tokens(model: Model, files: Located, sizing: Sizing, spare_bytes: float) -> int | None:
    if not (files.context_length and (files.state.layers or files.state.fixed_bytes)):
        return None
    if not model.builtin:  # llama-server takes its whole context at its start, so that is in its size already
        room_bytes, number_bytes = spare_bytes + files.cache_bytes, float(llama_cpp.CACHE_NUMBER_BYTES)
    else:
        is_wide = sizing.float32(model, files) or files.details.quantization == "F32"
        room_bytes, number_bytes = spare_bytes * _STATE_SHARE, 4 if is_wide else 2
        if isinstance(bits := model.entry.options.get("kv_bits"), int):
            number_bytes = bits / 8 + 2 * number_bytes / 64  # each group of 64 has a scale and a bias
    return files.state.tokens_within(room_bytes, files.context_length, number_bytes)
