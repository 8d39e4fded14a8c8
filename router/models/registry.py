"""The models in force: keeps names, files and sizes in step with the configuration, and the scheduler with them."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from router.config import Config, Model
from router.config.schema import Entry
from router.errors import ApiError
from router.memory.learned import Learned
from router.models import adapters, blas, defaults, details, llama_cpp
from router.models.discovery import Discovery
from router.models.locate import Located, NoSuchModel, locate, locate_all, why_unusable
from router.models.names import Names, Target, kinds_serving, listed_models
from router.models.sizing import LoadPlan, Sizing
from router.scheduler.events import Configured, Event, Profile
from workers.contract import backends
from workers.contract.kinds import KINDS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """All that a configuration needs before it is put in force. With thousands of models it is work for a thread."""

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
    located |= {name: files for name, files in found.items() if isinstance(files, Located)}
    sizing = Sizing(config, learned, located)
    sizing.check_pins()
    problems = {name: problem for name, files in found.items() if (problem := why_unusable(files))}
    warnings = [each for name, model in models.items() for each in _warnings(model, located.get(name))]
    profiles = {name: sizing.profile(model, located.get(name)) for name, model in models.items() if not model.entry.url}
    return Prepared(models, Names(config, models.values()), located, problems, warnings, sizing, profiles)


def _warnings(model: Model, files: Located | None) -> list[str]:
    ignored = defaults.ignored(model, (files and files.kind) or model.entry.kind)
    found = (*(files.warnings if files else ()), *ignored, *adapters.problems(model, files))
    return [f"{model.name}: {warning}" for warning in found]


class Registry:
    def __init__(self, config: Config, learned: Learned, dispatch: Callable[[Event], None]) -> None:
        self.config = config
        self.names = Names(config)
        self.models: dict[str, Model] = {}  # listed, discovered, and unlisted ones that a client has named
        self.located: dict[str, Located] = {}
        self._foreseen: dict[str, Located] = {}  # what a download would bring, until the next reload
        self._learned, self._dispatch = learned, dispatch
        self._sizing = Sizing(config, learned, self.located)
        self._published: dict[str, Profile] = {}
        self._discovery: Discovery | None = None
        self._discovered: set[str] = set()
        self._warned: set[str] = set()  # so that a reload repeats none
        self._has_forgotten = False  # a discovered model, which the next search may find unchanged

    async def apply(self, config: Config) -> None:
        """Put a configuration in force, or raise ConfigError and change nothing."""
        known = {name: (self.models[name].identity, files) for name, files in self.located.items()}
        published, working_set_bytes = dict(self._published), self._learned.working_set_bytes
        new = await asyncio.to_thread(prepare, config, self._learned, known)
        changed = await asyncio.to_thread(new.changed_from, published)
        for name, problem in new.problems.items():
            log.warning("%s can't be loaded: %s", name, problem)
        self._warned.intersection_update(new.warnings)
        self._warn(new.warnings)
        self._keep_unlisted(new.names, new.models)
        # The loop went on while the thread worked, so what was read or learned of a model meanwhile is the newer.
        newer = {name for name, profile in self._published.items() if profile is not published.get(name)}
        newer |= new.models.keys() - config.models.keys()
        self._foreseen.clear()
        for name in newer & new.models.keys() & self.located.keys():
            if self.is_current(new.models[name]):
                new.located[name] = self.located[name]
        is_sized = working_set_bytes == self._learned.working_set_bytes
        self.config, self._sizing = config, new.sizing if is_sized else Sizing(config, self._learned, new.located)
        self._discovery = Discovery(config, self._take_discovered, self._discovery)
        removed = self._replace(new.names, new.models, new.located)
        again = [name for name in self.models if name in newer or name in self._discovered]
        changed |= {each.name: each for each in self._profiles(again)}
        self._publish(Configured(tuple(changed.values()), removed, self._sizing.limits()))
        self._discovery.begin()

    async def refresh(self) -> None:
        """Look for models that have come or gone on disk. It waits 2 s at most, and not at all without `discover`."""
        if self._discovery:
            await self._discovery.refresh()
        if self._has_forgotten:
            self._take_discovered()

    async def resolve(self, name: str) -> Target:
        """Like `names.resolve`, but it looks on disk again before it refuses a name or takes it for one to download."""
        with contextlib.suppress(ApiError):
            target = self.names.resolve(name)
            if target.model.folder or target.model.name in self.models:
                return target
        await self.refresh()
        if self._discovery:
            await self._discovery.finish_finding()
        return self.names.resolve(name)

    def is_current(self, model: Model) -> bool:
        return model.name in self.models and self.models[model.name].identity == model.identity

    def is_real(self, name: str) -> bool:
        """False for a name that a client may have made up."""
        return name in self.located or name in self.config.models

    def admit(self, unlisted: Model) -> None:
        self.models[unlisted.name] = unlisted
        self.names.add(unlisted)
        self.publish(unlisted.name)

    def forget(self, unlisted: str) -> None:
        del self.models[unlisted]
        self._foreseen.pop(unlisted, None)
        self.names.remove(unlisted)
        self._has_forgotten |= unlisted in self._discovered
        self._discovered.discard(unlisted)
        self._publish(Configured(removed=(unlisted,)))

    def publish(self, name: str) -> None:
        if name in self.models:
            self._publish(Configured(self._profiles([name])))

    def foresee(self, name: str, files: Located) -> None:
        """Tell the scheduler how large a model will be once it has been downloaded."""
        self._foreseen[name] = files
        self.publish(name)

    def loaded_bytes(self, model: Model, files: Located) -> int:
        return self._sizing.loaded_bytes(model, files)

    async def renew(self, model: Model) -> Model:
        """A GGUF model from the hub as it runs now: its command depends on the files that have been downloaded."""
        name = model.name
        if model.hub is None or name in self._discovered:
            return model
        written = self.config.models.get(name) or self.config.model(name, Entry(model=str(model.hub)), listed=False)
        new = await asyncio.to_thread(llama_cpp.served, written)
        if new.identity == model.identity or not self.is_current(model):
            return model
        self.models[name] = new
        self.names.add(new)
        self.located.pop(name, None)
        self.publish(name)
        return new

    def set_working_set(self, size_bytes: int) -> None:
        if size_bytes != self._learned.working_set_bytes:
            self._learned.working_set_bytes = size_bytes
            self._sizing = Sizing(self.config, self._learned, self.located)
            self._dispatch(Configured(limits=self._sizing.limits()))

    def plan(self, name: str, expected_bytes: int) -> LoadPlan:
        model, located = self.models[name], self.located[name]
        fingerprint = self._sizing.fingerprint(model, located)
        return LoadPlan(model, located, fingerprint, self._sizing.float32(model, located), expected_bytes)

    def warm_targets(self) -> list[tuple[str, str | None]]:
        """What a spare should import. mlx-vlm would multiply its size, so it is left out unless nothing else runs."""
        used = {history.name for history in self._learned.histories.values()}
        targets: list[tuple[str, str | None]] = []
        for name, model in self.models.items():
            files = self.located.get(name, Located(kind=model.entry.kind))
            # A disk may hold a hundred architectures that nobody asks for.
            if model.builtin and files.kind and not model.entry.env and (name not in self._discovered or name in used):
                targets.append((files.kind, files.architecture))
        if self.config.allow_unlisted or self.config.discover is not None or not targets:
            targets += [(kind, None) for kind in ("chat", "stt", "tts")]
        light = [target for target in targets if not KINDS[target[0]].extra]
        return list(dict.fromkeys(light or targets))

    def check_route(self, name: str, route: str, may_switch: Callable[[], bool]) -> None:
        """Refuse a route that the model's worker wouldn't serve. Where its files tell no kind, the route decides it."""
        files = self.located.get(name)
        if (kind := _kind_for(self.models[name], files, route)) and files:
            if files.kind and not may_switch():
                raise _wrong_kind(name, files.kind, route)
            self.located[name] = _as_kind(files, kind)
            self.publish(name)

    def check_future_route(self, model: Model, files: Located, route: str | None) -> None:
        """The same for a model that has yet to be downloaded."""
        _kind_for(model, files, route or "")

    async def relocate(self, model: Model) -> Located | None:
        """Read a model's files again. None if something has to be downloaded first. Raises Unusable."""
        files = None
        try:
            files = await asyncio.to_thread(locate, model)
        finally:
            if self.is_current(model):
                self._set_files(model.name, files)
        if files is None and model.name in self._discovered and not self.names.allows(model.name):
            raise NoSuchModel("it is no longer on disk. `mlx-swap pull` fetches it again")
        return None if files and files.to_fetch and not files.damage else files

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)

    def _keep_unlisted(self, names: Names, models: dict[str, Model]) -> None:
        """Add the models that clients have named, where a new configuration still allows them."""
        for name, old in self.models.items():
            was_named = not (old.listed or name in self._discovered or name in names.targets)
            if was_named and (target := names.unlisted(name)) and target.model.name == name:
                models[name] = target.model
                names.add(target.model)

    def _take_discovered(self) -> None:
        models = {name: model for name, model in self.models.items() if name not in self._discovered}
        located = {name: files for name, files in self.located.items() if name in models}
        old_models, old_located = self.models, self.located
        removed = self._replace(Names(self.config, models.values()), models, located)
        changed = [
            name
            for name, model in self.models.items()
            if old_models.get(name) is not model or old_located.get(name) is not self.located.get(name)
        ]
        if changed or removed:
            self._publish(Configured(self._profiles(changed), removed))

    def _replace(self, names: Names, models: dict[str, Model], located: dict[str, Located]) -> tuple[str, ...]:
        """Put these in force, with the discovered models added. Returns the names that the scheduler is to drop."""
        discovered = names.take_discovered(self._discovery.found if self._discovery else [])
        for name, found in discovered.items():
            assert isinstance(found.files, Located)
            # What was read for a load is newer than the search, unless that has read the folder again since.
            is_same = self.models.get(name) is found.model and name in self.located
            models[name], located[name] = found.model, self.located[name] if is_same else found.files
        removed = tuple(name for name in self._published if name not in models or models[name].entry.url)
        gone = {name: model for name, model in self.models.items() if name not in models and self.is_real(name)}
        names.former = self.names.former | gone
        self.names, self.models, self.located = names, models, located
        self._discovered, self._has_forgotten = set(discovered), False
        return removed

    def _profiles(self, names: Iterable[str]) -> tuple[Profile, ...]:
        models = (self.models[name] for name in names)
        return tuple(
            self._sizing.profile(each, self.located.get(each.name), self._foreseen.get(each.name))
            for each in models
            if not each.entry.url
        )

    def _publish(self, event: Configured) -> None:
        self._published |= {profile.name: profile for profile in event.profiles}
        for name in event.removed:
            del self._published[name]
        self._dispatch(event)

    def _set_files(self, name: str, files: Located | None) -> None:
        old = self.located.get(name)
        if files is None:
            if self.located.pop(name, None):
                self.names.former[name] = self.models[name]
        elif old and old.kind and old.kind in files.other_kinds:
            self.located[name] = _as_kind(files, old.kind)
        else:
            self.located[name] = files
        if files:
            self._foreseen.pop(name, None)
            self._warn(_warnings(self.models[name], self.located[name]))
        if self.located.get(name) != old:
            self.publish(name)


def _as_kind(files: Located, kind: str) -> Located:
    return dataclasses.replace(files, kind=kind, capabilities=details.capabilities(kind, files.details))


def _kind_for(model: Model, files: Located | None, route: str) -> str | None:
    """The kind that the model must become for this route, or None if it serves it as it is. Raises ApiError."""
    kind = (files.kind if files else None) or model.entry.kind
    fitting = kinds_serving(route) if model.builtin or llama_cpp.is_served(model) else []
    if not model.builtin:
        hears = kind == "vlm" and "stt" in fitting  # a projector may be for sound
        if fitting and kind and kind not in fitting and not hears:
            raise _wrong_kind(model.name, kind, route)
        return None
    if not fitting:
        raise ApiError(404, "unknown_route", f"{model.name!r} is a built-in model, and none of those serves {route}.")
    if kind in fitting or (kind is None and (files is None or files.damage)):
        return None  # with no kind, its download or its damage comes first
    if other := next((each for each in fitting if files and each in files.other_kinds), None):
        return other
    raise _wrong_kind(model.name, kind, route)


def _wrong_kind(name: str, kind: str | None, route: str) -> ApiError:
    fitting = kinds_serving(route)
    serves = f"a model of kind {kind}, which serves {', '.join(KINDS[kind].routes)}" if kind else "of another kind"
    remedy = f"{route} needs kind {' or '.join(fitting)}: name such a model, or set `kind: {fitting[0]}` on this one"
    advice = backends.missing_extra(fitting[0])
    return ApiError(400, "wrong_kind", f"{name!r} is {serves}. {remedy}." + (f" Also, {advice}" if advice else ""))
