"""The pool's public face, and the loop behind it: an event goes to the scheduler, and its commands are carried out."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil

from router import tasks
from router.clock import Clock
from router.config import Config, Model
from router.errors import ApiError
from router.journal import GuessSettled, Happening, Journal, Report, What
from router.memory.learned import Learned
from router.models.downloads import Downloads
from router.models.registry import Registry
from router.pool.adapters import AdapterFiles
from router.pool.files import ModelFiles
from router.pool.fleet import Fleet
from router.pool.lease import Lease
from router.pool.remotes import Remotes
from router.pool.stalls import Stalls
from router.pool.store import StoreFolders
from router.pool.turned_away import TurnedAway
from router.pool.view import View
from router.pool.worker import Context
from router.processes.launcher import Launcher
from router.processes.output import Output
from router.scheduler import Scheduler, commands, events, refusals
from router.scheduler.states import State

log = logging.getLogger(__name__)


class Pool:
    """Code outside this package uses `view`, the first group of attributes, and the methods down to `hurry`."""

    def __init__(self, config: Config, learned: Learned, journal: Journal) -> None:
        self.clock, self.journal = Clock(), journal
        self.registry = Registry(config, learned, self.dispatch)
        self.on_change: set[Callable[[], None]] = set()  # called when any model's state has changed
        self.subscribers: list[Callable[[Report], None]] = []

        self.learned, self.launcher, self._scheduler = learned, Launcher(), Scheduler(events.Limits())
        self.store, self.stalls = StoreFolders(self.launcher), Stalls(self.dispatch)
        self.turned_away = TurnedAway()
        self.leases: dict[int, Lease] = {}
        context = Context(
            self.launcher, self.clock, self.store, self.dispatch, self.report, self.registry.set_working_set
        )
        self.fleet = Fleet(context, self.registry, learned, journal)
        downloads = Downloads(self.launcher, self.clock)
        self._remotes = Remotes(self.clock, journal, self._announce_change)
        self.view = View(self._scheduler, self.registry, self.fleet, downloads, self._remotes, self.leases, self.clock)
        self._files = ModelFiles(context, self.registry, journal, downloads, self.view, self._forget_if_made_up)
        self.adapters = AdapterFiles(self.registry, downloads, self.download)
        self._events: deque[events.Event] = deque()
        self._last_ticket = 0
        self._timer: asyncio.TimerHandle | None = None
        self._carry_out: dict[type, Callable[[Any], None]] = {
            commands.Grant: self._grant,
            commands.Reject: self._refuse,
            commands.Cut: self._refuse,
            commands.Fetch: self._files.fetch,
            commands.Check: self._files.check,
            commands.Start: self.fleet.start,
            commands.StartSpare: self.fleet.start_spare,
            commands.Warm: self.fleet.warm,
            commands.Allow: self.fleet.allow,
            commands.Shed: self.fleet.shed,
            commands.Stop: self.fleet.stop,
            commands.Guessed: lambda guess: self.report(GuessSettled(guess.model, guess.used)),
            commands.Changed: self._changed,
            commands.Notice: lambda notice: journal.record(Happening(What.NOTICE, notice.message)),
            commands.WakeAt: self._wake_at,
        }

    @property
    def config(self) -> Config:
        return self.registry.config

    @property
    def prompt_store_bytes(self) -> int:
        return self.store.size_bytes

    @property
    def is_shutting_down(self) -> bool:
        return self.view.is_shutting_down

    @property
    def is_empty(self) -> bool:
        return not (self.fleet.workers or self.leases or self._files.is_fetching())

    def lease(
        self, model: Model, route: str | None, label: str, *, uncapped: bool = False, priority: str | None = None
    ) -> Lease:
        """A hold on a model for the router's own use, to enter with `async with`."""
        return Lease(self, model, route, label, uncapped=uncapped, priority=priority)

    def report_unreachable(self, lease: Lease, cause: str) -> None:
        """Have its worker replaced. Call it before the lease ends, so that no other request is given that worker."""
        if lease.worker:
            self.dispatch(events.Hung(lease.worker.id, cause))

    def output(self, name: str) -> Output | None:
        workers = (worker for worker in self.fleet.workers.values() if worker.plan and worker.name == name)
        # A model that has left the registry keeps its output for as long as its worker runs.
        return self.fleet.outputs.get(name) or next((worker.output for worker in workers), None)

    def processes_of(self, lease: Lease) -> list[psutil.Process]:
        return self.launcher.trees.scan().get(lease.worker.owner, []) if lease.worker else []

    async def apply(self, config: Config) -> None:
        await self.registry.apply(config)
        self.store.configure(config)
        self._remotes.follow(config.models.values())
        self._files.cancel_fetches(only_outdated=True)
        for name in self.fleet.outputs.keys() - self.registry.models.keys():
            del self.fleet.outputs[name]
        self.fleet.rewarm_spares()

    def wish(self, model: Model) -> None:
        """Have a model loaded when its time comes, with no request waiting for it."""
        self._admit(model)
        if self.view.state_of(model.name) not in (State.READY, State.LOADING):
            log.info("an operator has asked for %s to be loaded", model.name)
        self.dispatch(events.Wish(model.name))

    async def download(self, model: Model, *, ends_with_caller: bool = False) -> None:
        """Fetch its files if they are missing, and load nothing. Raises ApiError."""
        self._admit(model)
        if not model.entry.url:
            await self._files.pull(model, ends_with_caller)

    async def unload(self, name: str, force: bool) -> bool:
        """Return once its worker has gone, with whether there was a worker, a wish or a download. Raises ApiError."""
        worker_id, status = self.view.worker_of(name), self.view.model(name)
        worker = self.fleet.workers.get(worker_id) if worker_id is not None else None
        self.dispatch(events.Unload(name, force))
        if worker:
            await worker.gone.wait()
        elif status and status["download"]:
            if waiting := len(self.view.leases_of(name)):
                message = f"The download of {name!r} goes on, since requests wait for it ({waiting}). Force ends both."
                raise ApiError(409, "download_awaited", message)
            if download := self._files.cancel(name):
                await asyncio.wait([download])
        return worker is not None or bool(status and (status["wished"] or status["download"]))

    async def forget_prompts(self, name: str | None) -> tuple[int, int]:
        """Drop one model's prompts, or all, from the store and from its workers. Returns the files' number and size."""
        for worker in list(self.fleet.workers.values()):
            if worker.plan and name in (None, worker.name):
                if not worker.ended.is_set():
                    await worker.forget_prompts()
                if worker.ended.is_set():
                    await worker.gone.wait()  # it may be saving them just now
        return await self.store.forget(name)

    def shut_down(self, timeout_seconds: float) -> None:
        """Admit no new request. Those that wait or run have this long, and are then turned away or cut."""
        for worker in self.fleet.workers.values():
            worker.leaving = True  # or a silent socket would keep its place from the queue
        self.dispatch(events.Shutdown(timeout_seconds))
        self._files.cancel_fetches(only_outdated=False)
        self.adapters.cancel_fetches()
        self._announce_change()

    def cut_all(self) -> None:
        """End the requests that the scheduler doesn't know of: those for `url` models, and those of dead workers."""
        for lease in list(self.leases.values()):
            self._turn_away(lease, refusals.SHUTTING_DOWN)

    def hurry(self) -> None:
        """Kill the workers that are being stopped, without waiting out their grace."""
        for worker in self.fleet.workers.values():
            if worker.process:
                worker.process.hurry = True

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._remotes.close()
        await self.store.settled()
        await self.launcher.close()
        self.store.close()

    def enqueue(self, lease: Lease) -> None:
        name = lease.model.name
        self._last_ticket += 1
        lease.ticket = self._last_ticket
        if self.is_shutting_down and not lease.waited_seconds:
            self.turned_away.count(name if lease.model.listed else "other models", "new", refusals.SHUTTING_DOWN.code)
        self._admit(lease.model, is_new=not lease.waited_seconds)
        if lease.model.entry.url:
            self.leases[lease.ticket] = lease
            self._remotes.admit(lease)
            return
        if lease.route:
            self.registry.check_route(name, lease.route, lambda: self._may_change_kind(name))
        self.leases[lease.ticket] = lease
        details = (lease.keep_alive_seconds, lease.uncapped, lease.priority, lease.key, lease.waited_seconds)
        self.dispatch(events.Arrived(lease.ticket, name, lease.label, *details, lease.request_id))

    def release(self, lease: Lease) -> None:
        if lease.model.entry.url:
            self._remotes.release(lease)
        if self.leases.pop(lease.ticket, None):
            self.stalls.leaving(lease, lambda: self.view.leases_of(lease.model.name), self.clock.now())
            self.dispatch(events.Left(lease.ticket))
        if not lease.model.listed:
            self._forget_if_made_up(lease.model.name)

    def dispatch(self, event: events.Event) -> None:
        """An event that a command causes waits for the commands before it, so all take effect in the order decided."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            try:
                for command in self._scheduler.handle(self._events[0], self.clock.now()):
                    try:
                        self._carry_out[type(command)](command)
                    except Exception as error:
                        self._give_up(command, error)
            except Exception:
                log.exception("the scheduler failed on %s", type(self._events[0]).__name__)
            finally:
                self._events.popleft()

    def _give_up(self, command: commands.Command, error: Exception) -> None:
        """Send the event that the scheduler is waiting for, so that one failed command holds up nothing else."""
        if not isinstance(error, OSError | ValueError):
            log.error("carrying out %s failed", command, exc_info=error)
        match command:
            case commands.Start(worker) | commands.StartSpare(worker):
                self.fleet.died(worker, f"it could not be run: {error}")
            case commands.Fetch(model):
                self.dispatch(events.Fetched(model, f"{model!r} can't be loaded: {error}"))
            case commands.Check(model):
                self.dispatch(events.Checked(model, f"{model!r} can't be loaded: {error}"))
            case commands.Grant(ticket) if ticket in self.leases:
                self.leases[ticket].end(ApiError(500, "internal_error", "The router failed. Its log has the cause."))

    def _admit(self, model: Model, is_new: bool = True) -> None:
        if self.is_shutting_down and is_new:
            raise _error(refusals.SHUTTING_DOWN)
        if model.name not in self.registry.models:
            if model.listed:
                raise _error(refusals.removed(model.name))
            self.registry.admit(model)

    def _may_change_kind(self, name: str) -> bool:
        """A worker that runs, or a request that waits for one, has settled what kind of model this is."""
        return self.view.worker_of(name) is None and not self.view.leases_of(name)

    def _forget_if_made_up(self, name: str) -> None:
        is_unused = self.view.is_unused(name) and not self._files.is_fetching(name)
        if is_unused and name in self.registry.models and not self.registry.is_real(name):
            self.registry.forget(name)

    def _grant(self, command: commands.Grant) -> None:
        worker = self.fleet.workers[command.worker]
        assert worker.endpoint
        self.leases[command.ticket].grant(worker.endpoint, worker)

    def _refuse(self, command: commands.Reject | commands.Cut) -> None:
        self._turn_away(self.leases[command.ticket], command.refusal)

    def _turn_away(self, lease: Lease, refusal: commands.Refusal) -> None:
        if not lease.has_ended:
            stage = "running" if lease.granted_at is not None else "queued" if lease.has_waited else "new"
            self.turned_away.count(lease.model.name, stage, refusal.code)
            lease.end(_error(refusal))

    def _changed(self, command: commands.Changed) -> None:
        worker_id = self.view.worker_of(command.model)
        if worker_id is not None and (worker := self.fleet.workers.get(worker_id)):
            worker.leaving = self.is_shutting_down or command.state in (State.DRAINING, State.STOPPING)
            if command.state is not State.STOPPING:
                worker.draining_since = self.clock.now() if command.state is State.DRAINING else None
        self._announce_change()

    def _announce_change(self) -> None:
        for callback in self.on_change:
            with tasks.logging_errors("telling of a change"):
                callback()

    def report(self, report: Report) -> None:
        for subscriber in self.subscribers:
            with tasks.logging_errors("counting a report"):
                subscriber(report)

    def _wake_at(self, command: commands.WakeAt) -> None:
        if self._timer:
            self._timer.cancel()
        # The loop rounds to milliseconds, and an early tick would only have to be repeated.
        delay = command.time - self.clock.now() + 0.001
        self._timer = asyncio.get_running_loop().call_later(delay, self.dispatch, events.Tick())


def _error(refusal: commands.Refusal) -> ApiError:
    return ApiError(refusal.status, refusal.code, refusal.message, refusal.retry_after_seconds)
