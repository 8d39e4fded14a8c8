"""The request defaults of an entry and its aliases that a built-in worker would ignore, or refuse."""

from collections.abc import Iterator

from router.config import Model
from router.config.schema import NUMBER_FIELDS, Entry
from router.errors import did_you_mean
from workers.contract.kinds import REQUEST_FIELDS
from workers.contract.options import OPTIONS

_TEXT_KINDS = {"chat", "vlm"}
# The router reads these itself, for a text model.
_ROUTERS_OWN = {"system", "store", "context_management"}
# What Ollama and llama.cpp call the same things.
_PEERS_WORDS = {
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "num_ctx": "context_length",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "temp": "temperature",
    "think": "enable_thinking",
    "format": "response_format",
    "keep_alive": "idle_ttl",
    "system_prompt": "system",
}
# Fields that count only in one dialect's requests, each with the field that counts in all.
_ONE_DIALECT = {
    "instructions": ("Responses", "system"),
    "max_output_tokens": ("Responses", "max_tokens"),
    "text": ("Responses", "response_format"),
    "stop_sequences": ("Messages", "stop"),
    "thinking": ("Messages", "enable_thinking"),
    "output_config": ("Messages", "reasoning_effort"),
    "output_format": ("Messages", "response_format"),
}


def ignored(model: Model, kind: str | None) -> Iterator[str]:
    """A sentence for each. Until a model's kind is known, it names the fields that no kind takes."""
    entry, kinds = model.entry, {kind} if kind else set(REQUEST_FIELDS)
    if not (model.builtin and (entry.defaults or entry.aliases or entry.system)):
        return
    known = {"service_tier"}.union(
        *(REQUEST_FIELDS[each] for each in kinds), _ROUTERS_OWN if kinds & _TEXT_KINDS else ()
    )
    for alias, fields in [(None, {"system": entry.system} | entry.defaults), *entry.aliases.items()]:
        for name, value in fields.items():
            is_aliases_own = alias and (name == "adapter" or (name == "priority" and isinstance(value, str)))
            whose = f" of the alias {alias!r}" if alias else ""
            if not (value is None or is_aliases_own or name.removesuffix("[]") in known):
                yield f"the default {name!r}{whose} {_verdict(name, kinds, known)}"
            elif name in NUMBER_FIELDS and isinstance(value, str):
                yield f"the default {name!r}{whose} must be a number, written like 2000 or 0.7"


def _verdict(name: str, kinds: set[str], known: set[str]) -> str:
    if name in _ONE_DIALECT and kinds & _TEXT_KINDS:
        return "counts only in the {} API. For every API, use {!r}".format(*_ONE_DIALECT[name])
    worker = f"the {min(kinds)} worker doesn't read it" if len(kinds) == 1 else "no built-in worker reads it"
    meant = _PEERS_WORDS.get(name, name)
    if meant not in known and any(meant in OPTIONS[each].model_fields for each in kinds & OPTIONS.keys()):
        return f"is ignored: {worker}. Set {meant!r} in the entry's `options`"
    if meant not in known and meant != "system" and meant in Entry.model_fields:
        return f"is ignored: {worker}. {meant!r} is a key of the entry itself"
    return f"is ignored: {worker}.{did_you_mean(meant, known)}".removesuffix(".")
