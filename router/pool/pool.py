"""The loop between requests, the scheduler and the fleet: an event goes in, and its commands are carried out."""

import asyncio
from collections.abc import Callable
from typing import Any

from router import tasks
from router.clock import Clock
from router.config import Config, Model
from router.errors import ApiError
from router.journal import Happening, Journal, What
from router.memory.learned import Learned
from router.models.downloads import Downloads
from router.models.locate import NoSuchModel, Unusable
from router.models.registry import Registry
from router.pool.endpoint import Endpoint
from router.pool.fleet import Fleet
from router.pool.lease import Lease
from router.processes.launcher import Launcher
from router.scheduler import Scheduler, commands, events, refusals
from router.scheduler.states import State
from router.units import format_duration, format_size


class Pool:
    def __init__(self, config: Config, learned: Learned, journal: Journal) -> None:
        self.learned, self.journal = learned, journal
        self.clock = Clock()
        self.scheduler = Scheduler(events.Limits())
        self.launcher = Launcher()
        self.registry = Registry(config, learned, self.dispatch)
        self.fleet = Fleet(self.registry, self.launcher, learned, journal, self.clock, self.dispatch)
        self.downloads = Downloads(self.launcher, self.clock)
        self.leases: dict[int, Lease] = {}
        self.on_change: set[Callable[[], None]] = set()
        self._last_ticket = 0
        self._fetches: dict[str, tuple[Model, asyncio.Task[None]]] = {}
        self._remotes: dict[str, Endpoint] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._carry_out: dict[type, Callable[[Any], None]] = {
            commands.Grant: self._grant,
            commands.Reject: self._refuse,
            commands.Cut: self._refuse,
            commands.Fetch: self._fetch,
            commands.Start: self.fleet.start,
            commands.StartSpare: self.fleet.start_spare,
            commands.Warm: self.fleet.warm,
            commands.Stop: self.fleet.stop,
            commands.Changed: self._changed,
            commands.Notice: lambda notice: journal.record(Happening(What.NOTICE, notice.message)),
            commands.WakeAt: self._wake_at,
        }

    def dispatch(self, event: events.Event) -> None:
        """Carrying out a command never dispatches, so commands take effect in the order they were decided."""
        for command in self.scheduler.handle(event, self.clock.now()):
            self._carry_out[type(command)](command)

    async def apply(self, config: Config) -> None:
        await self.registry.apply(config)
        for model, task in self._fetches.values():
            if not self.registry.is_current(model):
                task.cancel()
        for name in self.fleet.outputs.keys() - self.registry.models.keys():
            del self.fleet.outputs[name]
        self.fleet.rewarm_spares()

    def enqueue(self, lease: Lease) -> None:
        name = lease.model.name
        self._last_ticket += 1
        lease.ticket = self._last_ticket
        if url := lease.model.entry.url:
            if self.scheduler.table.shutdown_at is not None:
                raise _error(refusals.SHUTTING_DOWN)
            self.leases[lease.ticket] = lease
            lease.grant(self._remotes.get(url) or self._remotes.setdefault(url, Endpoint.tcp(url)), None)
            return
        if name not in self.registry.models:
            if lease.model.listed:
                raise _error(refusals.removed(name))
            self.registry.admit(lease.model)
        if lease.route:
            self.registry.check_route(name, lease.route, lambda: not self._leases_of(name))
        self.leases[lease.ticket] = lease
        self.dispatch(events.Arrived(lease.ticket, name, lease.label, lease.keep_alive_seconds, lease.uncapped))

    def release(self, lease: Lease) -> None:
        if self.leases.pop(lease.ticket, None):
            self.dispatch(events.Left(lease.ticket))
        if not lease.model.listed:
            self._forget_if_made_up(lease.model.name)

    async def unload(self, name: str, force: bool) -> bool:
        """Return once its worker has gone, with whether there was one."""
        row = self.scheduler.table.rows.get(name)
        worker = self.fleet.workers[row.worker.id] if row and row.worker else None
        self.dispatch(events.Unload(name, force))
        if worker:
            await worker.gone.wait()
        return worker is not None

    def shut_down(self, timeout_seconds: float) -> None:
        self.dispatch(events.Shutdown(timeout_seconds))
        for _, task in self._fetches.values():
            task.cancel()
        self._announce_change()

    def cut_all(self) -> None:
        """End the requests that the scheduler doesn't know of: those for `url` models, and those of dead workers."""
        for lease in list(self.leases.values()):
            lease.end(_error(refusals.SHUTTING_DOWN))

    @property
    def is_empty(self) -> bool:
        return not (self.fleet.workers or self.leases or self._fetches)

    async def close(self) -> None:
        for remote in self._remotes.values():
            await remote.session.close()
        await self.launcher.close()

    def _leases_of(self, name: str) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.model.name == name]

    def _forget_if_made_up(self, name: str) -> None:
        row = self.scheduler.table.rows.get(name)
        unused = row and not (row.queue or row.worker or row.state is State.DOWNLOADING)
        if unused and name in self.registry.models and not self.registry.is_real(name):
            self.registry.forget(name)

    def _grant(self, command: commands.Grant) -> None:
        worker = self.fleet.workers[command.worker]
        assert worker.endpoint
        self.leases[command.ticket].grant(worker.endpoint, worker)

    def _refuse(self, command: commands.Reject | commands.Cut) -> None:
        self.leases[command.ticket].end(_error(command.refusal))

    def _changed(self, command: commands.Changed) -> None:
        row = self.scheduler.table.rows.get(command.model)
        if row and row.worker and (worker := self.fleet.workers.get(row.worker.id)):
            worker.leaving = command.state in (State.DRAINING, State.STOPPING)
            if command.state is not State.STOPPING:
                worker.draining_since = self.clock.now() if worker.leaving else None
        self._announce_change()

    def _announce_change(self) -> None:
        for callback in self.on_change:
            callback()

    def _wake_at(self, command: commands.WakeAt) -> None:
        if self._timer:
            self._timer.cancel()
        # The loop rounds to milliseconds, and an early tick would only have to be repeated.
        delay = command.time - self.clock.now() + 0.001
        self._timer = asyncio.get_running_loop().call_later(delay, self.dispatch, events.Tick())

    def _fetch(self, command: commands.Fetch) -> None:
        model = self.registry.models[command.model]
        task = asyncio.create_task(self._find_files(model))
        self._fetches[model.name] = (model, task)
        tasks.spawn(self._report_fetch(model, task))

    async def _report_fetch(self, model: Model, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task])
        del self._fetches[model.name]
        error = None
        if not task.cancelled() and task.exception() and self.registry.is_current(model):
            error = f"{model.name!r} can't be loaded: {task.exception()}"
            label = model.name if self.registry.is_real(model.name) else None
            self.journal.record(Happening(What.LOAD_FAILED, error, label))
        unknown = not model.listed and not task.cancelled() and isinstance(task.exception(), NoSuchModel)
        self.dispatch(events.Fetched(model.name, error, unknown))
        self._forget_if_made_up(model.name)

    async def _find_files(self, model: Model) -> None:
        name, began = model.name, self.clock.now()
        if await self.registry.relocate(model) is None:
            size = await self.downloads.run(model)
            if await self.registry.relocate(model) is None:
                raise Unusable("its download is incomplete")
            seconds = self.clock.now() - began
            message = f"downloaded {name} ({format_size(size)}) in {format_duration(seconds)}"
            self.journal.record(Happening(What.DOWNLOADED, message, name, size_bytes=size, seconds=seconds))
            for lease in self._leases_of(name):
                lease.download_seconds = min(seconds, self.clock.now() - lease.arrived_at)
        if self.registry.is_current(model):
            if damage := self.registry.located[name].damage:
                raise Unusable(damage)
            self._check_waiting_routes(model)

    def _check_waiting_routes(self, model: Model) -> None:
        """Now that its kind can be told, turn away those who asked the wrong model, before anything is evicted."""
        accepted: list[Lease] = []
        for lease in self._leases_of(model.name):
            try:
                if lease.route:
                    self.registry.check_route(model.name, lease.route, lambda: not accepted)
                    accepted.append(lease)
            except ApiError as error:
                lease.end(error)
                self.release(lease)
        if model.builtin and self.registry.located[model.name].kind is None:
            raise Unusable("its files don't tell what kind of model it is. Set `kind` in its entry")


def _error(refusal: commands.Refusal) -> ApiError:
    return ApiError(refusal.status, refusal.code, refusal.message, refusal.retry_after_seconds)
