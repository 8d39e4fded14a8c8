"""The configuration in force, with inherited keys filled in and paths made absolute."""

import hashlib
import ipaddress
import json
import os
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from router.config.document import Document
from router.config.hub_names import HubName
from router.config.schema import Entry, KeyItem, Settings, Tuning

RESTART_KEYS = ("host", "port", "wyoming_host", "wyoming_port")
LATEST = ":latest"  # the tag that Ollama's clients add to a name

# A change to any other key of an entry takes effect without a new process.
_LAUNCH_KEYS = {"model", "command", "url", "kind", "revision", "env", "options", "trust_remote_code"}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def absolute(path: str, base: Path) -> Path:
    # Unlike pathlib's, these raise nothing at a loop of links or an unknown `~user`.
    return Path(os.path.realpath(base / os.path.expanduser(path)))


def is_name(text: str) -> bool:
    """Printable and not blank. The two joiners are parts of emoji, and of words in Persian and Indic scripts."""
    visible = text.replace("\u200c", "").replace("\u200d", "")
    return bool(visible.strip()) and visible.isprintable()


def _path_globs(glob: str, base: Path) -> list[str]:
    """A bracket may belong to a folder's name, as in `Disk [1]`, so such a glob is also taken that way."""
    pattern = str(absolute(glob, base))
    return list(dict.fromkeys([pattern, pattern.replace("[", "[[]")]))


def matches(name: str, pattern: str) -> bool:
    """Whether a model's name is the pattern, or fits it as a glob. Case is ignored, as it is in a request."""
    name, pattern = name.casefold().removesuffix(LATEST), pattern.casefold().removesuffix(LATEST)
    return name == pattern or fnmatchcase(name, pattern)


@dataclass(frozen=True)
class Key:
    key: str = field(repr=False)
    name: str | None = None
    priority: str | None = None  # that of its requests, and the most that they can ask for
    models: tuple[str, ...] | None = None  # None allows every model
    admin: bool = False

    def allows(self, *names: str) -> bool:
        """Give the name that was resolved and its model's own: a model's name covers its aliases, but not back."""
        return self.models is None or any(matches(name, pattern) for name in names for pattern in self.models)


@dataclass(frozen=True)
class Model:
    name: str
    entry: Entry  # with the file's top-level tuning wherever the entry has none
    base: Path  # what relative paths start from, and the worker's working directory
    folder: Path | None  # for a `model` that isn't a hub id: its folder, or its GGUF file
    allow_paths: tuple[str, ...] | None
    allow_remote_media: bool
    stalls_before_first_byte: bool
    listed: bool
    key_digests: frozenset[str] = field(default=frozenset(), repr=False)  # SHA-256 of each API key in force
    hub: HubName | None = None  # where it is downloaded from

    @property
    def builtin(self) -> bool:
        return self.entry.model is not None

    @cached_property
    def identity(self) -> str:
        """Changes when another model, or the same one with other settings, would be loaded."""
        return digest(self.entry.model_dump(include=_LAUNCH_KEYS), self.base if self.entry.command else self.folder)

    @cached_property
    def revision(self) -> str:
        """Changes when a running worker no longer matches its entry."""
        granted = (self.allow_paths, self.allow_remote_media, self.entry.wire_memory) if self.builtin else None
        return digest(self.identity, granted)


@dataclass(frozen=True)
class Config:
    settings: Settings
    path: Path | None = None
    document: Document = field(default_factory=Document, compare=False, repr=False)

    @cached_property
    def base(self) -> Path:
        return self.path.absolute().parent if self.path else Path.cwd()

    @cached_property
    def models(self) -> dict[str, Model]:
        return {name: self.model(name, entry) for name, entry in self.settings.models.items()}

    @cached_property
    def on_loopback(self) -> bool:
        return is_loopback(self.settings.host)

    @cached_property
    def allow_unlisted(self) -> tuple[str, ...]:
        """Globs. Those of folders are absolute, which no hub id is."""
        if self.settings.allow_unlisted is None:
            return ("*",) if self._trusts_clients else ()
        globs: list[str] = []
        for glob in self.settings.allow_unlisted:
            globs += _path_globs(glob, self.base) if glob.startswith(("/", "~", ".")) else [glob]
        return tuple(globs)

    @cached_property
    def allow_paths(self) -> tuple[str, ...] | None:
        if self.settings.allow_paths is None:
            return None if self._trusts_clients else ()
        return tuple(each for glob in self.settings.allow_paths for each in _path_globs(glob, self.base))

    @cached_property
    def keys(self) -> tuple[Key, ...]:
        """One for each secret. Where both lists have it, admin_keys' item counts."""
        keys: dict[str, Key] = {}
        for admin, items in ((False, self.settings.api_keys), (True, self.settings.admin_keys)):
            for written in items:
                item = written if isinstance(written, KeyItem) else KeyItem(key=written)
                keys[item.key] = Key(item.key, item.name, item.priority, item.models, admin)
        return tuple(keys.values())

    @cached_property
    def key_digests(self) -> frozenset[str]:
        return frozenset(hashlib.sha256(each.key.encode()).hexdigest() for each in self.keys)

    @cached_property
    def prompt_store_dir(self) -> Path | None:
        return absolute(self.settings.prompt_store_dir, self.base) if self.settings.prompt_store_dir else None

    @cached_property
    def discover(self) -> tuple[Path, ...] | None:
        """The folders to search besides the usual ones, or None if no models are to be discovered."""
        setting = self._trusts_clients if self.settings.discover is None else self.settings.discover
        if isinstance(setting, bool):
            return () if setting else None
        # Links aren't followed here, since that would wait for a disk that is away.
        return tuple(Path(os.path.abspath(self.base / os.path.expanduser(folder))) for folder in setting)

    @property
    def _trusts_clients(self) -> bool:
        return self.path is None and self.on_loopback

    def model(self, name: str, entry: Entry, *, listed: bool = True) -> Model:
        own = entry.model_fields_set
        inherited = {key: getattr(self.settings, key) for key in Tuning.model_fields if key not in own}
        source = entry.model
        hub = HubName.parse(source) if source and not os.path.isdir(self.base / source) else None
        if hub:
            hub = replace(hub, revision=entry.revision or hub.revision)
            inherited |= {"model": hub.repo_id, "revision": hub.revision}
        return Model(
            name=name,
            entry=entry.model_copy(update=inherited),
            base=self.base,
            folder=absolute(source, self.base) if source and not hub else None,
            allow_paths=self.allow_paths,
            allow_remote_media=self.settings.allow_remote_media,
            stalls_before_first_byte=source is not None or "stall_timeout" in own,
            listed=listed,
            key_digests=self.key_digests,
            hub=hub,
        )

    def adopt(self, unlisted: Model, name: str) -> Model:
        """A model without an entry, as it is under these settings. No file is read."""
        entry = unlisted.entry.model_copy(update={key: getattr(self.settings, key) for key in Tuning.model_fields})
        return replace(
            unlisted,
            name=name,
            entry=entry,
            key_digests=self.key_digests,
            allow_paths=self.allow_paths,
            allow_remote_media=self.settings.allow_remote_media,
        )
