"""Finding, downloading and checking a model's files. A `Fetch` always ends in `Fetched`, and a `Check` in `Checked`."""

import asyncio
from collections.abc import Callable

from router import tasks
from router.config import Model
from router.errors import ApiError
from router.journal import Happening, Journal, What
from router.models.downloads import Downloads
from router.models.locate import NoSuchModel, Unusable
from router.models.registry import Registry
from router.pool.lease import Lease
from router.pool.worker import Context
from router.scheduler import commands, events
from router.units import format_duration, format_size

# A check reads a few headers. One that takes this long has met a disk that is away, and so would the load.
CHECK_SECONDS = 30.0


class ModelFiles:
    def __init__(
        self,
        context: Context,
        registry: Registry,
        journal: Journal,
        leases_of: Callable[[str], list[Lease]],
        on_fetched: Callable[[str], None],
    ) -> None:
        self._clock, self._dispatch = context.clock, context.dispatch
        self._registry, self._journal = registry, journal
        self._leases_of, self._on_fetched = leases_of, on_fetched
        self.downloads = Downloads(context.launcher, context.clock)
        self._fetches: dict[str, tuple[Model, asyncio.Task[None]]] = {}

    def is_fetching(self, name: str | None = None) -> bool:
        return name in self._fetches if name else bool(self._fetches)

    def fetch(self, command: commands.Fetch) -> None:
        model = self._registry.models[command.model]
        tasks.spawn(self._report_fetch(model, self._start_fetch(model)))

    async def pull(self, model: Model) -> None:
        """Have its files fetched with no load to follow. That goes on if the caller leaves. Raises ApiError."""
        await asyncio.wait([task := self._start_fetch(model)])
        if task.cancelled():
            raise ApiError(503, "download_cancelled", f"A reload or a shutdown ended the download of {model.name!r}.")
        if problem := task.exception():
            status, code = (404, "model_not_found") if isinstance(problem, NoSuchModel) else (502, "load_failed")
            raise ApiError(status, code, _cannot_load(model, problem))

    def check(self, command: commands.Check) -> None:
        tasks.spawn(self._check(self._registry.models[command.model]))

    def cancel_fetches(self, only_outdated: bool) -> None:
        for model, task in self._fetches.values():
            if not (only_outdated and self._registry.is_current(model)):
                task.cancel()

    async def _check(self, model: Model) -> None:
        problem: object = None
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                files = await self._registry.relocate(model)
            problem = files.damage if files else None
        except TimeoutError:
            problem = f"its files could not be read within {format_duration(CHECK_SECONDS)}"
        except Exception as error:
            problem = error
        self._dispatch(events.Checked(model.name, self._failure(model, problem)))

    def _start_fetch(self, model: Model) -> asyncio.Task[None]:
        """Or return the one under way."""
        if model.name not in self._fetches:
            task = asyncio.create_task(self._find(model))
            task.add_done_callback(lambda _: self._end_fetch(model, task))
            self._fetches[model.name] = (model, task)
        return self._fetches[model.name][1]

    def _end_fetch(self, model: Model, task: asyncio.Task[None]) -> None:
        del self._fetches[model.name]
        self._failure(model, None if task.cancelled() else task.exception())
        self._on_fetched(model.name)

    async def _report_fetch(self, model: Model, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task])
        problem = None if task.cancelled() or not self._registry.is_current(model) else task.exception()
        error = _cannot_load(model, problem) if problem else None
        self._dispatch(events.Fetched(model.name, error, not model.listed and isinstance(problem, NoSuchModel)))
        self._on_fetched(model.name)

    def _failure(self, model: Model, problem: object) -> str | None:
        """Journal a problem and return its message, unless the model's entry has changed since it was found."""
        if problem is None or not self._registry.is_current(model):
            return None
        label = model.name if self._registry.is_real(model.name) else None
        self._journal.record(Happening(What.LOAD_FAILED, _cannot_load(model, problem), label))
        return _cannot_load(model, problem)

    async def _find(self, model: Model) -> None:
        name, began, registry = model.name, self._clock.now(), self._registry
        if await registry.relocate(model) is None:
            size = await self.downloads.run(model)
            if await registry.relocate(model) is None:
                raise Unusable("its download is incomplete")
            seconds = self._clock.now() - began
            message = f"downloaded {name} ({format_size(size)}) in {format_duration(seconds)}"
            self._journal.record(Happening(What.DOWNLOADED, message, name, size_bytes=size, seconds=seconds))
            for lease in self._leases_of(name):
                lease.download_seconds = min(seconds, self._clock.now() - lease.arrived_at)
        if registry.is_current(model):
            if damage := registry.located[name].damage:
                raise Unusable(damage)
            self._check_waiting_routes(model)

    def _check_waiting_routes(self, model: Model) -> None:
        """Now that its kind can be told, turn away those who asked the wrong model, before anything is evicted."""
        accepted: list[Lease] = []
        for lease in self._leases_of(model.name):
            try:
                if lease.route:
                    self._registry.check_route(model.name, lease.route, lambda: not accepted)
                    accepted.append(lease)
            except ApiError as error:
                lease.end(error)
                self._dispatch(events.Left(lease.ticket))
        if model.builtin and self._registry.located[model.name].kind is None:
            raise Unusable("its files don't tell what kind of model it is. Set `kind` in its entry")


def _cannot_load(model: Model, problem: object) -> str:
    return f"{model.name!r} can't be loaded: {problem}"
