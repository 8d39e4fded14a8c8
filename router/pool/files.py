"""Finding, downloading and checking a model's files. A `Fetch` always ends in `Fetched`, and a `Check` in `Checked`."""

import asyncio
from collections import Counter
from collections.abc import Callable

from router import tasks
from router.config import Model
from router.errors import ApiError
from router.journal import Happening, Journal, What
from router.models.downloads import Downloads
from router.models.locate import Located, NoSuchModel, Unusable, find
from router.models.registry import Registry
from router.pool.lease import Lease
from router.pool.view import View
from router.pool.worker import Context
from router.scheduler import commands, events
from router.units import format_duration, format_size

# A check reads a few headers. One that takes this long has met a disk that is away, and so would the load.
CHECK_SECONDS = 30.0


class _NoDisk(Unusable):
    pass


class _Needless(ApiError):
    """The download wasn't begun, and that is no failure of the model."""


class ModelFiles:
    def __init__(
        self,
        context: Context,
        registry: Registry,
        journal: Journal,
        downloads: Downloads,
        view: View,
        on_fetched: Callable[[str], None],
    ) -> None:
        self._clock, self._dispatch = context.clock, context.dispatch
        self._registry, self._journal, self._downloads, self._view = registry, journal, downloads, view
        self._on_fetched = on_fetched
        self._fetches: dict[str, tuple[Model, asyncio.Task[None]]] = {}
        self._pulls: Counter[str] = Counter()  # those who wait for a model's files, with no load to follow

    def is_fetching(self, name: str | None = None) -> bool:
        return name in self._fetches if name else bool(self._fetches)

    def fetch(self, command: commands.Fetch) -> None:
        model = self._registry.models[command.model]
        tasks.spawn(self._report_fetch(model, self._start_fetch(model)))

    async def pull(self, model: Model, ends_with_caller: bool) -> None:
        """Have its files fetched with no load to follow. Raises ApiError."""
        self._pulls[model.name] += 1
        try:
            await asyncio.wait([task := self._start_fetch(model)])
        finally:
            self._pulls -= Counter([model.name])
            if ends_with_caller and not self._is_wanted(model.name):
                self.cancel(model.name)
        if task.cancelled():
            message = f"An unload, a reload or a shutdown ended the download of {model.name!r}."
            raise ApiError(503, "download_cancelled", message)
        if problem := task.exception():
            raise problem if isinstance(problem, _Needless) else _refusal(model, problem)

    def check(self, command: commands.Check) -> None:
        tasks.spawn(self._check(self._registry.models[command.model]))

    def cancel(self, name: str) -> asyncio.Task[None] | None:
        """Returns the task, which ends once the download's process has. What it has fetched is kept."""
        _, task = self._fetches.get(name, (None, None))
        if task and task.cancel() and name in self._downloads.progress:
            label = name if self._registry.is_real(name) else None
            self._journal.record(Happening(What.NOTICE, f"cancelled the download of {name}", label))
        return task

    def cancel_fetches(self, only_outdated: bool) -> None:
        for model, task in self._fetches.values():
            if not (only_outdated and self._registry.is_current(model)):
                task.cancel()

    def _is_wanted(self, name: str) -> bool:
        return bool(self._pulls[name] or self._view.leases_of(name) or self._view.is_to_be_loaded(name))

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
        self._failure(model, _problem_of(task))
        self._on_fetched(model.name)

    async def _report_fetch(self, model: Model, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task])
        if (problem := _problem_of(task)) and self._registry.is_current(model):
            error = _refusal(model, problem)
            self._dispatch(events.Fetched(model.name, error.message, error.status, error.code))
        else:
            self._dispatch(events.Fetched(model.name))
        self._on_fetched(model.name)

    def _failure(self, model: Model, problem: object) -> str | None:
        """Journal a problem and return its message, unless the model's entry has changed since it was found."""
        if problem is None or not self._registry.is_current(model):
            return None
        label = model.name if self._registry.is_real(model.name) else None
        self._journal.record(Happening(What.LOAD_FAILED, message := _refusal(model, problem).message, label))
        return message

    async def _find(self, model: Model) -> None:
        name, began, registry = model.name, self._clock.now(), self._registry
        if await registry.relocate(model := await registry.renew(model)) is None:
            size = await self._download(model)
            if await registry.relocate(model := await registry.renew(model)) is None:
                raise Unusable("its download is incomplete")
            seconds = self._clock.now() - began
            message = f"downloaded {name} ({format_size(size)}) in {format_duration(seconds)}"
            self._journal.record(Happening(What.DOWNLOADED, message, name, size_bytes=size, seconds=seconds))
            for lease in self._view.leases_of(name):
                lease.download_seconds = min(seconds, self._clock.now() - lease.arrived_at)
        if registry.is_current(model):
            if damage := registry.located[name].damage:
                raise Unusable(damage)
            self._check_waiting_routes(model)

    async def _download(self, model: Model) -> int:
        size_bytes = 0
        async with self._downloads.of(model):
            files = await asyncio.to_thread(find, model)
            if model.hub and not isinstance(files, Located):
                size_bytes = await self._download_weights(model)
                files = await asyncio.to_thread(find, model)
            if isinstance(files, Located) and files.to_fetch:
                size_bytes += await self._downloads.fetch_processor(model, files.to_fetch)
        return size_bytes

    async def _download_weights(self, model: Model) -> int:
        """Only once its configs and headers have shown that it can run here, for those who wait for it."""
        name, registry, room_bytes = model.name, self._registry, self._view.most_bytes(model.name)
        seen = await self._downloads.look(model, lambda each, files: registry.loaded_bytes(each, files) <= room_bytes)
        if seen.problem or not seen.files:
            raise Unusable(seen.problem)
        if registry.is_current(model):
            registry.foresee(name, seen.files)
        if refusal := self._view.why_too_large(name):
            raise _Needless(refusal.status, refusal.code, refusal.message)
        files = seen.files
        turned_away = self._turn_away(name, lambda lease: registry.check_future_route(seen.model, files, lease.route))
        if turned_away and not self._is_wanted(name):
            raise _Needless(turned_away.status, turned_away.code, turned_away.message)
        if cause := await asyncio.to_thread(seen.why_no_disk):
            raise _NoDisk(cause)
        if seen.choice:
            message = f"chose {seen.choice} for {name}, which names no quantization"
            self._journal.record(Happening(What.NOTICE, message, name if registry.is_real(name) else None))
        return await self._downloads.fetch(model, seen.order)

    def _check_waiting_routes(self, model: Model) -> None:
        """Now that its kind can be told, turn away those who asked the wrong model, before anything is evicted."""
        accepted: list[Lease] = []

        def check(lease: Lease) -> None:
            self._registry.check_route(model.name, lease.route or "", lambda: not accepted)
            accepted.append(lease)

        self._turn_away(model.name, check)
        if model.builtin and self._registry.located[model.name].kind is None:
            raise Unusable("its files don't tell what kind of model it is. Set `kind` in its entry")

    def _turn_away(self, name: str, check: Callable[[Lease], None]) -> ApiError | None:
        """Those with a route for which `check` raises ApiError. Returns the last such error."""
        last = None
        for lease in filter(lambda lease: lease.route, self._view.leases_of(name)):
            try:
                check(lease)
            except ApiError as error:
                lease.end(last := error)
                self._dispatch(events.Left(lease.ticket))
        return last


def _problem_of(task: asyncio.Task[None]) -> BaseException | None:
    problem = None if task.cancelled() else task.exception()
    return None if isinstance(problem, _Needless) else problem


def _refusal(model: Model, problem: object) -> ApiError:
    status, code = 502, "load_failed"
    if isinstance(problem, _NoDisk):
        status, code = 507, "disk_full"
    elif isinstance(problem, NoSuchModel) and not model.listed:
        status, code = 404, "model_not_found"
    return ApiError(status, code, f"{model.name!r} can't be loaded: {problem}")
