"""Precedence: flag, `MLX_SWAP_*`, `MLX_AUDIO_*`, file, default."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from router.config import checks, document, llama_swap, variables
from router.config.document import ConfigError, Problem
from router.config.resolved import Config
from router.config.schema import Entry, KeyItem, Settings
from router.errors import did_you_mean

KEY_OF_VARIABLE = {
    "MLX_AUDIO_MAX_RESIDENT_MODELS": "max_resident_models",
    "MLX_AUDIO_MODEL_IDLE_TTL_SECONDS": "idle_ttl",
    "MLX_AUDIO_ALLOWED_ORIGINS": "allowed_origins",
    **{f"MLX_SWAP_{key.upper()}": key for key in Settings.model_fields if key != "models"},
}
_FLAGS = {"idle_ttl": "--model-idle-ttl-seconds"}
_LISTS = ("allow_unlisted", "allow_paths", "api_keys", "admin_keys", "allowed_origins", "allowed_hosts", "discover")
# What llama-swap and Ollama call the same things.
_PEERS_WORDS = {"ttl": "idle_ttl", "keep_alive": "idle_ttl", "cmd": "command", "checkEndpoint": "health_path"}
_PLAIN_WORDS = {
    "model_type": "expected `key: value` lines here, indented under it",
    "dict_type": "expected `key: value` lines here, indented under it",
    "tuple_type": "expected a list",
    "missing": "this is required",
    "string_type": "expected text",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "int_type": "expected a whole number",
    "string_too_short": "this can't be empty",
    "int_parsing": "expected a whole number",
}


@dataclass(frozen=True)
class Sources:
    """Where the configuration comes from. A reload reads the same sources again."""

    path: Path | None = None
    flags: Mapping[str, str | None] = field(default_factory=dict)  # by registry key
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    no_auth: bool = False


def default_registry() -> Path:
    """Where `init` writes. It is the same on macOS. `serve` reads it only when it is given with --config."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "mlx-swap/registry.yaml"


def read_address(sources: Sources) -> tuple[str, int]:
    """Where the router listens. The rest of the file may be mid-edit, or need variables that only the router has."""
    settings = load(replace(sources, no_auth=True), only=("host", "port")).settings
    return settings.host, settings.port


def load(sources: Sources, only: tuple[str, ...] = ()) -> Config:
    """Raises ConfigError. With `only`, the other keys are passed over."""
    source = document.read(sources.path) if sources.path else document.Document()
    if not only and llama_swap.is_llama_swaps(source.data):
        advice = f"Convert it with `mlx-swap init --from {shlex.quote(source.name)}`"
        raise ConfigError(f"{source.name}: this looks like llama-swap's config. {advice}")
    problems: list[Problem] = []
    origins: dict[str | int, str] = {}
    overrides = {}
    for key, origin, text in _overrides(sources):
        if not only or key in only:
            origins[key], overrides[key] = origin, _parse_override(key, text)
    written = {key: value for key, value in source.data.items() if key not in overrides and (not only or key in only)}
    data = variables.expand(written, sources.environ, problems) | overrides
    # A blank list of keys is more likely a slip, or half a save, than a wish to let everyone in.
    blank = [key for key in ("api_keys", "admin_keys") if data.get(key, ()) is None]
    problems += [Problem((key,), "no key is given. For none, remove this line or write []") for key in blank]
    if data.get("models", ()) is None:
        problems.append(Problem(("models",), "no model is indented under this line. For none, write `models: {}`"))
    try:
        config = Config(Settings.model_validate(data), sources.path, source)
    except ValidationError as error:
        # An unset variable spoils its value, and a misspelt key its variables, as `${PORT}` under `comand`.
        unknown = [each for each in error.errors() if each["type"] == "extra_forbidden"]
        places = {tuple(each["loc"]) for each in unknown}
        found = unknown if problems else error.errors()
        problems = [each for each in problems if places.isdisjoint(each.key[:count] for count in (1, 3))]
        problems += map(_explain, found)
    else:
        if not problems:
            problems += checks.check(config.settings)
            if not (config.on_loopback or config.settings.api_keys or config.settings.admin_keys or sources.no_auth):
                message = "anyone who can reach this address could use the router. Set api_keys, or pass --no-auth"
                problems.append(Problem(("host",), message))
        if not problems:
            return config
    lines = (each.describe(origins.get(each.key[0]) or source.place(each.key)) for each in problems)
    raise ConfigError("\n".join(lines))


def _overrides(sources: Sources) -> Iterator[tuple[str, str, str]]:
    """Each key that is set outside the file, with its origin and text. A later one wins."""
    for variable, key in KEY_OF_VARIABLE.items():
        if text := sources.environ.get(variable, "").strip():
            yield key, variable, text
    for key, value in sources.flags.items():
        if value is not None:
            yield key, _FLAGS.get(key, "--" + key.replace("_", "-")), value


def _parse_override(key: str, text: str) -> Any:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if key == "default_models":
        return dict(item.partition("=")[::2] for item in items)
    return items if key in _LISTS else text


def _explain(error: ErrorDetails) -> Problem:
    key = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "extra_forbidden":
        if key[0] in ("api_keys", "admin_keys"):
            # The unknown word isn't repeated, since `name: secret` and `secret: name` are both easy to write.
            return Problem(key[:-1], f"a key's item takes only {', '.join(KeyItem.model_fields)}")
        in_entry = len(key) > 1
        here, elsewhere = (Entry, Settings) if in_entry else (Settings, Entry)
        if key[-1] in elsewhere.model_fields:
            return Problem(key, f"this key belongs {'at the top of the file' if in_entry else 'under a model'}")
        name = str(key[-1])
        if not in_entry and isinstance(error["input"], dict) and error["input"].keys() & {"model", "command", "url"}:
            return Problem(key, "unknown key. If this is a model, indent it under `models:`")
        near = did_you_mean(_PEERS_WORDS.get(name, re.split(r"[:= ]", name)[0]), here.model_fields)
        is_word = re.fullmatch(r"[A-Za-z_]{1,30}", name) and (near or error["input"] is not None)
        return Problem(key, f"unknown key.{near}", hides_last=not is_word)
    if error["type"] == "model_type" and len(key) == 2 and key[1] in Entry.model_fields | Settings.model_fields:
        return Problem(key, "this is indented like a model's name. Indent it under its model, or not at all")
    if error["type"] == "string_type" and error["input"] is None:
        message = 'this is blank. Give it a value, write "" for empty text, or remove the line'
        return Problem(key, message, hides_last=not re.fullmatch(r"[A-Z_]+|[a-z_]+", str(key[-1])))
    message = _PLAIN_WORDS.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    return Problem(key, message.replace("Input should be", "must be"))
