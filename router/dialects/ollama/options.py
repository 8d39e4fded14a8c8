"""Ollama's `options`, as chat's fields. No value of the right type is refused, since Ollama refuses none."""

from router.dialects import chat_request as chat
from router.dialects.chat_request import Destination
from router.dialects.documents import LARGEST_COUNT, Json, JsonObject, Number, without_nulls
from router.errors import ApiError

# They size Ollama's own runner, or tune a sampler that is named when it is turned on.
_WITHOUT_EFFECT = (
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
    *("logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only", "mirostat_tau", "mirostat_eta"),
)
_TURNED_OFF = {"mirostat": 0, "tfs_z": 1}
_OWN = ("num_predict", "seed", "top_k", "repeat_penalty", "repeat_last_n", "stop")


def read_options(options: JsonObject, destination: Destination) -> tuple[Json, list[str]]:
    """The fields, and the names of the options that ask for something and are ignored."""
    fields: Json = {}
    ignored = []
    for name, value in without_nulls(options.fields).items():
        if name in chat.NUMBER_RANGES:
            fields[name] = _within(options, name, *chat.NUMBER_RANGES[name])
        elif name in chat.COMMON_NAMES and name not in _OWN:
            try:
                fields |= chat.common_fields(JsonObject({name: value}), destination)
            except ApiError:
                ignored.append(name)
        elif name not in (*_OWN, *_WITHOUT_EFFECT) and value != _TURNED_OFF.get(name):
            ignored.append(name)
    if fields.get("typical_p") == 0:
        fields["typical_p"] = 1
    return fields | without_nulls(_own_fields(options, destination)), ignored


def _own_fields(options: JsonObject, destination: Destination) -> Json:
    limit, seed = _whole(options, "num_predict", 0), _whole(options, "seed", -1, 2**63 - 1)
    window, penalty = _whole(options, "repeat_last_n", -1), _within(options, "repeat_penalty", 0, 100)
    fields = {
        "max_tokens": limit or None,
        "seed": None if seed == -1 else seed,
        "top_k": _whole(options, "top_k", 0),
        "stop": options.strings("stop"),
        "repetition_penalty": 1.0 if 0 in (window, penalty) else penalty,
        "repetition_context_size": LARGEST_COUNT if window == -1 else window or None,
    }
    # llama-server knows these two only by Ollama's names.
    return fields if destination.builtin else fields | {"repeat_penalty": penalty, "repeat_last_n": window}


def _within(options: JsonObject, name: str, least: float, most: float) -> float | None:
    value: float | None = options.fields.get(name)
    if value is not None and type(value) not in (int, float, Number):
        raise options.invalid(name, "must be a number")
    return None if value is None else min(most, max(least, value))


def _whole(options: JsonObject, name: str, least: int, most: int = LARGEST_COUNT) -> int | None:
    value = _within(options, name, least, most)
    return None if value is None else int(value)
