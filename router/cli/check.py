"""`mlx-swap check`: what a registry would run, worked out by the code that `serve` uses. No key is printed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.terminal import NOTHING, duration, failing_on, say, size, table
from router.config import Config, ConfigError, Model, Sources, load
from router.memory.learned import Learned, state_folder
from router.models.locate import Located
from router.models.registry import prepare
from workers.contract.kinds import KINDS

_HEADINGS = ("MODEL", "KIND", "MEMORY", "FILES", "STAYS", "SOURCE", "ALIASES")


def check(
    file: Annotated[Path, Argument(metavar="FILE", envvar="MLX_SWAP_CONFIG", help="The registry.")],
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    no_auth: options.NoAuth = False,
) -> None:
    """Check a registry, and print what would run. Nothing is started or downloaded."""
    with failing_on(ConfigError):
        report = RegistryReport(load(Sources(file.expanduser(), no_auth=no_auth)))
    table(list(report.settings()))
    if report.config.models:
        say()
        table(list(report.models()))
    warnings = list(report.warnings())
    for warning in warnings:
        say(f"warning: {warning}", err=True)
    if warnings and strict:
        raise typer.Exit(1)


class RegistryReport:
    def __init__(self, config: Config) -> None:
        """Raises ConfigError where `serve` would."""
        self.config = config
        prepared = prepare(config, Learned(state_folder()))
        self._models, self._names, self._located = prepared.models, prepared.names, prepared.located
        self._problems, self._profiles = prepared.problems, prepared.profiles
        self._budget_bytes, self._warnings = prepared.sizing.budget_bytes, prepared.warnings

    def settings(self) -> Iterator[tuple[str, str]]:
        settings = self.config.settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        keys = f"{len(settings.api_keys)} for clients, {len(settings.admin_keys)} for admins"
        yield "address", f"http://{host}:{settings.port}"
        yield "keys", keys if settings.api_keys or settings.admin_keys else "none"
        yield "budget", size(self._budget_bytes, "off") + (" (auto)" if settings.memory_budget is None else "")
        yield "pressure", f"above {size(bar)} in use" if size(bar := settings.memory_pressure_threshold, "") else "off"
        yield "resident", f"at most {settings.max_resident_models}" if settings.max_resident_models else "no cap"
        yield "eviction", settings.eviction
        if self.config.allow_unlisted:
            yield "unlisted", ", ".join(self.config.allow_unlisted)
        if self.config.discover is not None:
            yield "discover", ", ".join(["the hub's cache", "LM Studio", "Ollama", *map(str, self.config.discover)])
        if settings.wyoming_port is not None:
            yield "wyoming", f"{settings.wyoming_host}, port {settings.wyoming_port}"
        if self.config.prompt_store_dir:
            yield "prompts", f"kept in {self.config.prompt_store_dir}"
        if settings.default_models:
            yield "defaults", ", ".join(f"{kind}: {name}" for kind, name in settings.default_models.items())

    def models(self) -> Iterator[tuple[str, ...]]:
        yield _HEADINGS
        for name, model in self._models.items():
            profile = self._profiles.get(name)
            memory = size(profile.expected_bytes, "unknown") if profile else NOTHING
            aliases = ", ".join(model.entry.aliases) or NOTHING
            yield name, self._kind(model), memory, self._files(model), _stay(model), self._source(model), aliases

    def warnings(self) -> Iterator[str]:
        """Trouble that `serve` starts in spite of, since it leaves the other models working."""
        pins = [profile for profile in self._profiles.values() if profile.pinned]
        room = self._budget_bytes - sum(pin.least_bytes for pin in pins)
        settings = self.config.settings
        if settings.wyoming_port is not None and not settings.default_models.keys() & {"stt", "tts"}:
            yield "wyoming_port has nothing to serve: default_models names no stt or tts model"
        for kind, name in settings.default_models.items():
            target = self._names.targets.get(name)
            found = self._located.get(target.model.name) if target else None
            if found and found.kind and not set(KINDS[kind].routes) & set(KINDS[found.kind].routes):
                yield f"default_models gives {name} for {kind}, but it is a model of kind {found.kind}"
        for name, profile in self._profiles.items():
            if problem := self._problems.get(name):
                yield f"{name} can't be loaded: {problem}"
            elif (found := self._located.get(name)) and self._models[name].builtin and found.kind is None:
                yield f"{name}: its files don't tell its kind, so the first request's route will. Set `kind`"
            if profile.pinned:
                continue
            if 0 < settings.max_resident_models <= len(pins):
                yield f"{name} can never be loaded: pinned models take every place that max_resident_models allows"
            elif profile.least_bytes > room:
                limit = f"the pins leave {size(room, 'nothing')}" if pins else f"the budget is {size(room)}"
                yield f"{name} can never be loaded: it needs {size(profile.least_bytes)}, and {limit}"
        yield from self._warnings

    def _kind(self, model: Model) -> str:
        files = self._located.get(model.name)
        fallback = "unknown" if model.builtin else "command" if model.entry.command else "url"
        return (files and files.kind) or model.entry.kind or fallback

    def _files(self, model: Model) -> str:
        if model.name in self._problems:
            return "unusable"
        if (found := self._located.get(model.name)) is None:
            return "to download"
        if found.to_fetch:
            return "tokenizer to download"
        if not found.weights.size_bytes:
            return NOTHING
        return f"{'cached' if model.hub else 'local'}, {size(found.weights.size_bytes)}"

    def _source(self, model: Model) -> str:
        entry = model.entry
        if entry.command and not (model.folder or model.hub):
            # Any other argument may be a key.
            files = self._located.get(model.name, Located())
            weights = [Path(path).name for path, *_ in files.weights.stamp[:1]]
            return " ".join([Path(entry.command[0]).name, "...", *weights])
        return entry.url or str(model.hub or model.folder)


def _stay(model: Model) -> str:
    entry = model.entry
    if entry.url or entry.pinned:
        return "pinned" if entry.pinned else NOTHING
    idle = duration(entry.idle_ttl, "")
    return ("preloaded, " if entry.preload else "") + (f"until idle {idle}" if idle else "until evicted")
