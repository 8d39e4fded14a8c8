"""Which model a name means, for every route and command.

The first of these counts: an exact match, a unique one ignoring case, a folder or file, a discovered model's short
name, and a model on the hub.
"""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from router.config import Config, Model
from router.config.hub_names import HubName, gguf_stem
from router.config.resolved import LATEST, absolute
from router.config.schema import Entry
from router.errors import ApiError, did_you_mean
from router.models import adapters, discovery, gguf, llama_cpp, quants
from router.models.discovery import Found
from workers.contract.access import is_within
from workers.contract.kinds import KINDS

LONGEST_NAME = 1024
_MOST_NAMED = 10
_HOW_TO_ALLOW = "set `discover: true` in the registry, add it to `allow_unlisted`, or give it an entry"


@dataclass(frozen=True)
class Target:
    model: Model
    defaults: dict[str, Any]
    name: str = ""  # the model's name or the alias, as it is listed
    priority: str | None = None  # the alias's own
    system: str | None = None  # for a conversation that has no system prompt: the alias's, or else the entry's
    adapter: str | None = None  # the alias's: a folder or a hub id


def kinds_serving(route: str) -> list[str]:
    return [name for name, kind in KINDS.items() if route in kind.routes]


def listed_models(config: Config) -> dict[str, Model]:
    """The registry's models as they will run. It reads files."""
    return {name: llama_cpp.served(model) for name, model in config.models.items()}


class Names:
    def __init__(self, config: Config, listed: Iterable[Model] | None = None) -> None:
        self.config = config
        self.targets: dict[str, Target] = {}
        self.former: dict[str, Model] = {}  # those that have gone, which older messages may still name
        self._folded: dict[str, set[str]] = {}
        self._by_source: dict[str, str] = {}  # so that the same weights get one worker, under whatever name
        self._short: dict[str, set[str]] = {}
        self._unusable: dict[str, str] = {}  # the cause, by each name of a discovered model that can't run
        for model in config.models.values() if listed is None else listed:
            self.add(model)

    def add(self, model: Model) -> None:
        for name in (model.name, *model.entry.aliases):
            self.targets[name] = _target(model, name)
            self._folded.setdefault(name.casefold(), set()).add(name)
        for source in filter(None, (_source(model), model.entry.model if model.listed and model.hub else None)):
            self._by_source.setdefault(source, model.name)

    def remove(self, unlisted: str) -> None:
        source = _source(self.targets.pop(unlisted).model) or ""
        if self._by_source.get(source) == unlisted:
            del self._by_source[source]
        self._folded[unlisted.casefold()].discard(unlisted)
        if not self._folded[unlisted.casefold()]:
            del self._folded[unlisted.casefold()]

    def take_discovered(self, found: Iterable[Found], with_unusable: bool = False) -> dict[str, Found]:
        """Returns those that can run and have no entry, by name. Where a name is taken, the path stands in."""
        added: dict[str, Found] = {}
        for each in found:
            own = _short_forms(each.model.name) | _short_forms(each.group or each.model.name)
            aliases = {alias: _short_forms(alias) for alias in each.model.entry.aliases}
            if each.problem and not with_unusable:
                self._unusable |= dict.fromkeys(own.union(*aliases.values()), each.problem)
                continue
            name = self.name_of(each.model)
            if name is None:
                name = each.source if each.model.name in self.targets else each.model.name
                if name in self.targets or (each.kind is None and not with_unusable):
                    continue
                added[name] = self._with_free_names(each, name)
                self.add(added[name].model)
            for listed, forms in ((name, own), *aliases.items()):
                for form in forms:
                    self._short.setdefault(form, set()).add(listed)
        return added

    def _with_free_names(self, found: Found, name: str) -> Found:
        entry = found.model.entry
        if (free := {key: value for key, value in entry.aliases.items() if key not in self.targets}) != entry.aliases:
            model = dataclasses.replace(found.model, entry=entry.model_copy(update={"aliases": free}))
            found = dataclasses.replace(found, model=model)
        return found.under(self.config, name) if name != found.model.name else found

    def name_of(self, model: Model) -> str | None:
        """The name under which the same weights are served already."""
        return self._by_source.get(_source(model) or "")

    def knows(self, name: str) -> bool:
        return bool(self._candidates(self._untagged(name)))

    def resolve(self, name: str) -> Target:
        """A target that may be an unlisted model not yet added."""
        if target := self.targets.get(name) or self.targets.get(name := self._untagged(name)):
            return target
        candidates = self._candidates(name)
        # A folder that is named by its path comes before a short name.
        target = self.unlisted(name) if name.casefold() not in self._folded else None
        if target and not (candidates and target.model.hub):
            return target
        if len(candidates) == 1:
            return self.targets[candidates[0]]
        raise ApiError(404, "model_not_found", f"There is no model named {name[:200]!r}.{self._hint(name, candidates)}")

    def default_for(self, route: str) -> str | None:
        defaults = self.config.settings.default_models
        return next((defaults[kind] for kind in kinds_serving(route) if kind in defaults), None)

    def allows(self, unlisted: str) -> bool:
        return self._allowed_source(unlisted) is not None

    def unlisted(self, name: str) -> Target | None:
        source = self._allowed_source(name)
        if source is None:
            return None
        if target := self.targets.get(self._by_source.get(source, source)):
            return target
        model = llama_cpp.served(self.config.model(source, Entry(model=source), listed=False))
        return self.targets.get(self.name_of(model) or source) or Target(model, {}, source)

    def _untagged(self, name: str) -> str:
        folded = name.casefold()
        return name[: -len(LATEST)] if folded.endswith(LATEST) and folded not in self._folded else name

    def _candidates(self, name: str) -> list[str]:
        names = self._spelt(name)
        if not names and len(name) <= LONGEST_NAME and (hub := HubName.parse(name)):
            names = self._spelt(str(hub))
            if not names and hub.quant and not hub.revision:
                files = {each: self.targets[each].model.folder for each in self._spelt(hub.repo_id)}
                stems = {gguf_stem(file.name): each for each, file in files.items() if file and file.suffix == ".gguf"}
                names = [stems[stem] for stem in quants.matching(stems, hub.quant.rpartition("/")[2])]
        return sorted(names)

    def _spelt(self, name: str) -> list[str]:
        names = self._folded.get(name.casefold()) or self._short.get(name.casefold(), set())
        return [each for each in names if each in self.targets]

    def _hint(self, name: str, candidates: list[str]) -> str:
        if candidates:
            how = "With case ignored it" if name.casefold() in self._folded else "It"
            return f" {how} could be {' or '.join(map(repr, candidates[:_MOST_NAMED]))}."
        if cause := self._unusable.get(name.casefold()):
            # No full stop, since the cause may end in a command to copy.
            return f" One is on disk, but it can't be loaded: {cause}"
        if self.config.discover is None and len(name) <= LONGEST_NAME and discovery.is_on_disk(name):
            return f" One is on disk, but is not served under that name. To allow it, {_HOW_TO_ALLOW}."
        if name.startswith(("/", "~", "./")) and "*" not in self.config.allow_unlisted:
            # Whether the folder exists is not for every client to learn.
            return " To serve a folder, add it to `discover` or `allow_unlisted` in the registry, or give it an entry."
        near = did_you_mean(name, self.targets, most=3)
        if not self.config.models and self.config.allow_unlisted:
            return f"{near} Name a Hugging Face id such as 'openai/whisper-tiny', or a folder that exists."
        return f"{near} GET /v1/models lists them all."

    def _allowed_source(self, name: str) -> str | None:
        globs = self.config.allow_unlisted
        if not globs or len(name) > LONGEST_NAME:
            return None
        try:
            path = absolute(name, self.config.base)
            is_gguf = gguf.is_gguf(Path(name)) and path.is_file()
            is_local = is_gguf or path.is_dir()
            is_allowed = is_local and is_within(path, [glob for glob in globs if glob[:1] == "/" or glob == "*"])
        except (OSError, RuntimeError, ValueError):
            return None
        if is_allowed:
            return str(absolute(os.path.dirname(name), self.config.base) / os.path.basename(name) if is_gguf else path)
        # A folder of that name would be taken in place of the hub's model, and it isn't allowed.
        if is_local or not (hub := HubName.parse(name)) or os.path.isdir(self.config.base / str(hub)):
            return None
        # Anyone can add a revision to a repo, by a pull request, so an id alone allows only its main branch.
        forms = {str(hub).casefold(), str(dataclasses.replace(hub, quant=None)).casefold()}
        return str(hub) if any(fnmatchcase(form, glob.casefold()) for form in forms for glob in globs) else None


def _short_forms(name: str) -> set[str]:
    """Ollama puts `hf.co/` before what it has from the hub."""
    forms = {name, name.removeprefix("hf.co/"), name.rpartition("/")[2]}
    return {each.casefold() for form in forms for each in (form, form.removesuffix(LATEST))}


def _target(model: Model, name: str) -> Target:
    """`priority` and `system` are the router's own as text. In any other form they are some server's request field."""
    entry, own = model.entry, dict(model.entry.aliases.get(name, {}))
    priority = own.pop("priority").lower() if isinstance(own.get("priority"), str) else None
    adapter = adapters.of_alias(model, name)
    own = {key: value for key, value in own.items() if key != "adapter" or adapter is None}
    defaults = entry.defaults | ({} if entry.system is None else {"system": entry.system}) | own
    system = defaults.pop("system", None) if isinstance(defaults.get("system"), str | None) else None
    return Target(model, defaults, name, priority, system or None, adapter)


def _source(model: Model) -> str | None:
    return str(source) if (source := model.folder or model.hub) else None
