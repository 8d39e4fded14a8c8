"""Rules that span several keys."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from router.config.document import Problem
from router.config.hub_names import HubName
from router.config.resolved import LATEST, is_name, matches
from router.config.schema import NO_HEALTH_CHECK, PRIORITIES, Entry, KeyItem, Settings
from router.config.variables import PORT
from router.errors import did_you_mean

_BUILTIN_ONLY = ("revision", "options", "trust_remote_code", "wire_memory")
_NEEDS_PROCESS = ("pinned", "preload", "memory", "memory_limit", "env")
_UNUSED_KEYS = {
    "model": ("health_path", "upstream_model", "api_key", "apis"),
    "command": _BUILTIN_ONLY,
    "url": _BUILTIN_ONLY + _NEEDS_PROCESS,
}
_KEY = re.compile(r"[!-~]+")
_SHELL_WORDS = {"&&", "||", "|", ";", ">", ">>", "2>&1", "&"}


def check(settings: Settings) -> Iterator[Problem]:
    owners = {name: name for name in settings.models}
    for name, entry in settings.models.items():
        if not is_name(name):
            yield Problem(("models", name), "a model's name must be printable and not blank")
        for key, message in _check_entry(entry):
            yield Problem(("models", name, key), message)
        for alias in entry.aliases:
            if not is_name(alias):
                yield Problem(("models", name, "aliases"), "an alias must be printable and not blank")
            if alias in owners:
                taken = "the name of a model" if owners[alias] == alias else f"an alias of {owners[alias]!r}"
                yield Problem(("models", name, "aliases", alias), f"{alias!r} is already {taken}")
            owners.setdefault(alias, name)
    for kind, name in settings.default_models.items():
        if _lists_every_name(settings) and name.removesuffix(LATEST) not in owners and name not in owners:
            yield Problem(("default_models", kind), f"no model has this name.{did_you_mean(name, owners)}")
    yield from _check_keys(settings, owners)
    if settings.wyoming_port and settings.wyoming_port == settings.port:
        yield Problem(("wyoming_port",), "this must differ from `port`. Home Assistant's usual one is 10300")
    pins = [name for name, entry in settings.models.items() if entry.pinned]
    if 0 < settings.max_resident_models < len(pins):
        message = f"{len(pins)} models are pinned ({', '.join(pins)}), but only {settings.max_resident_models} may be"
        yield Problem(("max_resident_models",), f"{message} resident. Raise it, or pin fewer")


def _lists_every_name(settings: Settings) -> bool:
    return bool(settings.models) and not settings.allow_unlisted and settings.discover in (None, False)


def _check_keys(settings: Settings, names: Collection[str]) -> Iterator[Problem]:
    for section in ("api_keys", "admin_keys"):
        seen: dict[str, KeyItem] = {}
        for index, written in enumerate(getattr(settings, section)):
            item = written if isinstance(written, KeyItem) else KeyItem(key=written)
            place = (section, index)
            if not _KEY.fullmatch(item.key):
                yield Problem(place, "a key must be ASCII without spaces, and not empty")
            elif item.name is not None and not (is_name(item.name) and len(item.name) <= 64):
                yield Problem((*place, "name"), "a key's name must be printable, and of 1 to 64 characters")
            elif item.name == item.key:
                yield Problem((*place, "name"), "the name shows in metrics and logs, so it must not be the key")
            if seen.setdefault(item.key, item).model_dump() != item.model_dump():
                yield Problem(place, "this key is also listed above, with other settings")
            for number, pattern in enumerate(item.models or ()):
                if _lists_every_name(settings) and not any(matches(name, pattern) for name in names):
                    yield Problem((*place, "models", number), f"no model has this name.{did_you_mean(pattern, names)}")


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
    if entry.url and not _is_server_address(entry.url):
        yield "url", "expected an address like http://studio.local:8000, with no query, and any key in api_key"
    if not (entry.health_path.startswith("/") or (entry.url and entry.health_path == NO_HEALTH_CHECK)):
        yield "health_path", "a path starts with /"
    if entry.memory and entry.memory > entry.memory_limit:
        yield "memory_limit", "this is below the model's own `memory`"
    if any("model" in defaults for defaults in (entry.defaults, *entry.aliases.values())):
        yield "defaults", "`model` can't be a default. To send another name, use upstream_model"
    if not entry.apis:
        yield "apis", "name at least one, such as [chat]"
    for alias, defaults in entry.aliases.items():
        # A number is a request field of some servers, and is passed on.
        if isinstance(word := defaults.get("priority"), str) and word.lower() not in PRIORITIES:
            yield "aliases", f"the priority of {alias!r} must be one of {', '.join(PRIORITIES)}"
    if entry.options.get("float32", "auto") not in (True, False, "auto", "on", "off"):
        yield "options", "float32 must be true, false or auto"
    if entry.options.get("openblas", True) not in (True, False, "on", "off", "yes", "no"):
        yield "options", "openblas must be true or false"
    if not all(name and "=" not in name and name.isprintable() for name in entry.env):
        yield "env", "expected `NAME: value` lines"
    if entry.api_key and not _KEY.fullmatch(entry.api_key):
        yield "api_key", "a key must be ASCII without spaces"
    hub = HubName.parse(entry.model or "")
    if hub and hub.revision and entry.revision not in (None, hub.revision):
        yield "revision", "`model` names another revision. Remove one of the two"
    if entry.model and "://" in entry.model and not hub:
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
