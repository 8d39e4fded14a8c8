"""All that a new configuration needs before it is put in force. With thousands of models that is work for a thread."""

from collections.abc import Mapping
from dataclasses import dataclass

from router.config import Config, Model
from router.memory.learned import Learned
from router.models import blas
from router.models.locate import Located, locate_all, why_unusable
from router.models.names import Names, listed_models
from router.models.sizing import Sizing
from router.scheduler.events import Profile


@dataclass(frozen=True)
class Prepared:
    models: dict[str, Model]
    names: Names
    located: dict[str, Located]
    problems: dict[str, str]  # why a model can't be loaded
    warnings: list[str]  # of models that load all the same
    sizing: Sizing
    profiles: dict[str, Profile]  # of all but `url` models

    def changed_from(self, published: Mapping[str, Profile]) -> dict[str, Profile]:
        return {name: profile for name, profile in self.profiles.items() if profile != published.get(name)}


def prepare(config: Config, learned: Learned, known: Mapping[str, tuple[str, Located]] | None = None) -> Prepared:
    """Raises ConfigError. A model in `known`, which has its identity and files, isn't read again unless it changed."""
    blas.openblas()
    models = listed_models(config)
    located = {
        name: files
        for name, (identity, files) in (known or {}).items()
        if name in models and models[name].identity == identity
    }
    found = locate_all(model for name, model in models.items() if name not in located)
    fresh = {name: files for name, files in found.items() if isinstance(files, Located)}
    located |= fresh
    sizing = Sizing(config, learned, located)
    sizing.check_pins()
    problems = {name: problem for name, files in found.items() if (problem := why_unusable(files))}
    warnings = [f"{name}: {warning}" for name, files in fresh.items() for warning in files.warnings]
    profiles = {name: sizing.profile(model, located.get(name)) for name, model in models.items() if not model.entry.url}
    return Prepared(models, Names(config, models.values()), located, problems, warnings, sizing, profiles)
