"""Rules that span several keys."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from router.config.problems import Problem
from router.config.schema import Entry, Settings
from router.config.variables import PORT
from router.errors import did_you_mean

_BUILTIN_ONLY = ("revision", "options", "trust_remote_code", "wire_memory")
_NEEDS_PROCESS = ("pinned", "preload", "memory", "memory_limit", "env", "health_path")
_UNUSED_KEYS = {
    "model": ("health_path", "upstream_model", "api_key"),
    "command": _BUILTIN_ONLY,
    "url": _BUILTIN_ONLY + _NEEDS_PROCESS,
}
_KEY = re.compile(r"[!-~]+")
_SHELL_WORDS = {"&&", "||", "|", ";", ">", ">>", "2>&1", "&"}


def check(settings: Settings) -> Iterator[Problem]:
    owners = {name: name for name in settings.models}
    for name, entry in settings.models.items():
        if not name.strip() or not name.isprintable():
            yield Problem(("models", name), "a model's name must be printable and not blank")
        for key, message in _check_entry(entry):
            yield Problem(("models", name, key), message)
        for alias in entry.aliases:
            if not alias.strip() or not alias.isprintable():
                yield Problem(("models", name, "aliases"), "an alias must be printable and not blank")
            if alias in owners:
                taken = "the name of a model" if owners[alias] == alias else f"an alias of {owners[alias]!r}"
                yield Problem(("models", name, "aliases", alias), f"{alias!r} is already {taken}")
            owners.setdefault(alias, name)
    for kind, name in settings.default_models.items():
        if settings.models and name not in owners and not settings.allow_unlisted:
            yield Problem(("default_models", kind), f"no model is named {name!r}.{did_you_mean(name, owners)}")
    for key in ("api_keys", "admin_keys"):
        if not all(_KEY.fullmatch(secret) for secret in getattr(settings, key)):
            yield Problem((key,), "a key must be ASCII without spaces, and not empty")
    pins = [name for name, entry in settings.models.items() if entry.pinned]
    if 0 < settings.max_resident_models < len(pins):
        message = f"{len(pins)} models are pinned ({', '.join(pins)}), but only {settings.max_resident_models} may be"
        yield Problem(("max_resident_models",), f"{message} resident. Raise it, or pin fewer")


def _check_entry(entry: Entry) -> Iterator[tuple[str, str]]:
    source = next(key for key in _UNUSED_KEYS if getattr(entry, key))
    for key in _UNUSED_KEYS[source]:
        if key in entry.model_fields_set and getattr(entry, key):
            yield key, f"this key does nothing for a model that has `{source}`. Remove it"
    if entry.command:
        if not any(PORT in word for word in (*entry.command, *entry.env.values())):
            yield "command", f"the command must say where to listen, as in `--port {PORT}`"
        if shell := _SHELL_WORDS.intersection(entry.command):
            yield "command", f"there is no shell to read {min(shell)!r}. Use `sh -c '...'` or a script"
        if "#" in entry.command:
            yield "command", "this comment would be passed to the program. Move it above the command"
    if entry.url and not _is_server_address(entry.url):
        yield "url", "expected an address like http://studio.local:8000, with no query, and any key in api_key"
    if not entry.health_path.startswith("/"):
        yield "health_path", "a path starts with /"
    if entry.memory and entry.memory > entry.memory_limit:
        yield "memory_limit", "this is below the model's own `memory`"
    if any("model" in defaults for defaults in (entry.defaults, *entry.aliases.values())):
        yield "defaults", "`model` can't be a default. To send another name, use upstream_model"
    if entry.options.get("float32", "auto") not in (True, False, "auto", "on", "off"):
        yield "options", "float32 must be true, false or auto"
    if entry.options.get("openblas", True) not in (True, False, "on", "off", "yes", "no"):
        yield "options", "openblas must be true or false"
    if not all(name and "=" not in name and name.isprintable() for name in entry.env):
        yield "env", "expected `NAME: value` lines"
    if entry.api_key and not _KEY.fullmatch(entry.api_key):
        yield "api_key", "a key must be ASCII without spaces"
    if entry.model and "://" in entry.model:
        yield "model", "expected a Hugging Face id like owner/name, or a folder. A server's address goes in `url`"


def _is_server_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and not (parts.query or parts.fragment or "@" in parts.netloc)
        )
    except ValueError:
        return False
