"""Which model a name means. Names are opaque: an exact match first, then a unique match ignoring case."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from router.config import Config, Model
from router.config.resolved import HUB_ID, LATEST, absolute
from router.config.schema import Entry
from router.errors import ApiError, did_you_mean
from workers.contract.access import is_within
from workers.contract.kinds import KINDS

LONGEST_NAME = 1024


@dataclass(frozen=True)
class Target:
    model: Model
    defaults: dict[str, Any]
    name: str = ""  # the model's name or the alias, as it is listed
    priority: str | None = None  # the alias's own


def kinds_serving(route: str) -> list[str]:
    return [name for name, kind in KINDS.items() if route in kind.routes]


class Names:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.targets: dict[str, Target] = {}
        self._folded: dict[str, set[str]] = {}
        for model in config.models.values():
            self.add(model)

    def add(self, model: Model) -> None:
        for name, defaults in {model.name: {}, **model.entry.aliases}.items():
            fields = dict(defaults)
            priority = fields.pop("priority").lower() if isinstance(fields.get("priority"), str) else None
            self.targets[name] = Target(model, model.entry.defaults | fields, name, priority)
            self._folded.setdefault(name.casefold(), set()).add(name)

    def remove(self, unlisted: str) -> None:
        del self.targets[unlisted]
        self._folded[unlisted.casefold()].discard(unlisted)
        if not self._folded[unlisted.casefold()]:
            del self._folded[unlisted.casefold()]

    def knows(self, name: str) -> bool:
        return self._untagged(name).casefold() in self._folded

    def _untagged(self, name: str) -> str:
        folded = name.casefold()
        return name[: -len(LATEST)] if folded.endswith(LATEST) and folded not in self._folded else name

    def resolve(self, name: str) -> Target:
        """A target that may be an unlisted model not yet added."""
        if target := self.targets.get(name):
            return target
        name = self._untagged(name)
        if target := self.targets.get(name):
            return target
        matches = self._folded.get(name.casefold(), set())
        if len(matches) == 1:
            return self.targets[min(matches)]
        if not matches and (target := self.unlisted(name)):
            return target
        if matches:
            hint = f" With case ignored it could be {' or '.join(map(repr, sorted(matches)))}."
        elif not self.config.models and self.config.allow_unlisted:
            hint = " Name a Hugging Face id such as 'openai/whisper-tiny', or a folder that exists."
        else:
            hint = did_you_mean(name, self.targets, most=3) + " GET /v1/models lists them all."
        raise ApiError(404, "model_not_found", f"There is no model named {name[:200]!r}.{hint}")

    def default_for(self, route: str) -> str | None:
        defaults = self.config.settings.default_models
        return next((defaults[kind] for kind in kinds_serving(route) if kind in defaults), None)

    def unlisted(self, name: str) -> Target | None:
        source = self._allowed_source(name) if self.config.allow_unlisted and len(name) <= LONGEST_NAME else None
        if source is None:
            return None
        # The same weights get the same worker, under whatever name they are listed.
        models = self.config.models.values()
        listed = next((model.name for model in models if source in (model.entry.model, str(model.folder))), source)
        if listed in self.targets:
            return self.targets[listed]
        return Target(self.config.model(source, Entry(model=source), listed=False), {}, source)

    def _allowed_source(self, name: str) -> str | None:
        globs = self.config.allow_unlisted
        try:
            path = absolute(name, self.config.base)
            is_folder = path.is_dir() and is_within(path, [glob for glob in globs if glob[:1] == "/" or glob == "*"])
        except (OSError, RuntimeError, ValueError):
            return None
        if is_folder:
            return str(path)
        allowed = HUB_ID.fullmatch(name) and any(fnmatchcase(name.casefold(), glob.casefold()) for glob in globs)
        # A folder of that name would be taken in place of the hub's model, and it isn't allowed.
        return name if allowed and not path.is_dir() else None
