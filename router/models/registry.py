"""The models in force: keeps names, files and sizes in step with the configuration, and the scheduler with them."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable

from router.config import Config, Model
from router.errors import ApiError
from router.memory.learned import Learned
from router.models import blas
from router.models.locate import Located, locate, locate_all, missing_extra, why_unusable
from router.models.names import Names, kinds_serving
from router.models.plan import LoadPlan
from router.models.sizing import Sizing
from router.scheduler.events import Configured, Event
from workers.contract.kinds import KINDS

log = logging.getLogger(__name__)


class Registry:
    def __init__(self, config: Config, learned: Learned, dispatch: Callable[[Event], None]) -> None:
        self.config = config
        self.names = Names(config)
        self.models: dict[str, Model] = {}  # listed, and unlisted ones that a client has named
        self.located: dict[str, Located] = {}
        self._learned, self._dispatch = learned, dispatch
        self._sizing = Sizing(config, learned, self.located)

    async def apply(self, config: Config) -> None:
        """Put a configuration in force, or raise ConfigError and change nothing."""
        await asyncio.to_thread(blas.openblas)
        fresh = [model for model in config.models.values() if not self._keeps_files(model)]
        found = await asyncio.to_thread(locate_all, fresh)
        names, models = Names(config), dict(config.models)
        for name, old in self.models.items():
            target = None if old.listed or name in names.targets else names.unlisted(name)
            if target and target.model.name == name:
                models[name] = target.model
                names.add(target.model)
        located = {name: self.located[name] for name, model in models.items() if self._keeps_files(model)}
        located |= {name: files for name, files in found.items() if isinstance(files, Located)}
        sizing = Sizing(config, self._learned, located)
        sizing.check_pins()
        for name, files in found.items():
            if problem := why_unusable(files):
                log.warning("%s can't be loaded: %s", name, problem)
        managed = {name: model for name, model in models.items() if not model.entry.url}
        removed = tuple(self.models.keys() - managed.keys())
        self.config, self.names, self.models, self.located, self._sizing = config, names, models, located, sizing
        profiles = tuple(sizing.profile(model, located.get(name)) for name, model in managed.items())
        self._dispatch(Configured(profiles, removed, sizing.limits()))

    def _keeps_files(self, model: Model) -> bool:
        return model.name in self.located and self.is_current(model)

    def is_current(self, model: Model) -> bool:
        return model.name in self.models and self.models[model.name].identity == model.identity

    def admit(self, unlisted: Model) -> None:
        self.models[unlisted.name] = unlisted
        self.names.add(unlisted)
        self.publish(unlisted.name)

    def is_real(self, name: str) -> bool:
        """False for a name that a client may have made up."""
        return name in self.located or name in self.config.models

    def forget(self, unlisted: str) -> None:
        del self.models[unlisted]
        self.names.remove(unlisted)
        self._dispatch(Configured(removed=(unlisted,)))

    def publish(self, name: str) -> None:
        if (model := self.models.get(name)) and not model.entry.url:
            self._dispatch(Configured((self._sizing.profile(model, self.located.get(name)),)))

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
        targets: list[tuple[str, str | None]] = []
        for name, model in self.models.items():
            files = self.located.get(name, Located(kind=model.entry.kind))
            if model.builtin and files.kind and not model.entry.env:
                targets.append((files.kind, files.architecture))
        if self.config.allow_unlisted or not targets:
            targets += [(kind, None) for kind in ("chat", "stt", "tts")]
        light = [target for target in targets if not KINDS[target[0]].extra]
        return list(dict.fromkeys(light or targets))

    def check_route(self, name: str, route: str, may_switch: Callable[[], bool]) -> None:
        """Refuse a route that the model's worker wouldn't serve, before anything is loaded or evicted for it."""
        model, files = self.models[name], self.located.get(name)
        kind = files.kind if files else model.entry.kind
        if not model.builtin or (kind and route in KINDS[kind].routes):
            return
        fitting = kinds_serving(route)
        if not fitting:
            raise ApiError(404, "unknown_route", f"{name!r} is a built-in model, and none of those serves {route}.")
        if files is None and kind is None:
            return  # its files will tell
        other = next((each for each in fitting if files and each in files.other_kinds), None)
        advice = missing_extra(other or fitting[0])
        if files and other and not advice and (kind is None or may_switch()):
            self.located[name] = dataclasses.replace(files, kind=other)
            self.publish(name)
            return
        serves = f"a model of kind {kind}, which serves {', '.join(KINDS[kind].routes)}" if kind else "of another kind"
        remedy = (
            f"{route} needs kind {' or '.join(fitting)}: name such a model, or set `kind: {fitting[0]}` on this one"
        )
        raise ApiError(400, "wrong_kind", f"{name!r} is {serves}. {remedy}." + (f" Also, {advice}" if advice else ""))

    async def relocate(self, model: Model) -> Located | None:
        """Read a model's files again. Raises Unusable."""
        files = None
        try:
            files = await asyncio.to_thread(locate, model)
        finally:
            if self.is_current(model):
                self._set_files(model.name, files)
        return files

    def _set_files(self, name: str, files: Located | None) -> None:
        old = self.located.get(name)
        if files is None:
            self.located.pop(name, None)
        elif old and old.kind in files.other_kinds:
            self.located[name] = dataclasses.replace(files, kind=old.kind)  # a route has decided it
        else:
            self.located[name] = files
        if self.located.get(name) != old:
            self.publish(name)
