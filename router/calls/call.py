"""A call's whole life: who asks for which model, its bodies, each lease and try, and its count at the end.

Every port does the same:

    with calls.begin(route, caller) as call:
        await call.find(name)
        async with call.open(request) as answer:
            ...

A call may open several requests in turn, as when a dialect counts tokens first. It is still counted once.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Protocol, TypeVar

from router.calls.body import Body, Spool
from router.calls.caller import Caller
from router.calls.records import Record, Records
from router.calls.tries import HANDED_BACK_PAUSE_SECONDS, Tries
from router.config import Model
from router.errors import CLIENT_LEFT, ApiError
from router.journal import Happening, Report, Usage, Used, What
from router.models.names import Target
from router.pool.endpoint import NotConnected
from router.pool.lease import Lease
from router.pool.pool import Pool

Reached = TypeVar("Reached", covariant=True)

SOCKET_OPENED = 101
# A full listen queue refuses a connection just as a dead server does, so one refusal proves nothing.
RECONNECT_PAUSES_SECONDS = (0.02, 0.1, 0.4)


class Sendable(Protocol[Reached]):
    """What a call can open: an HTTP request, a WebSocket or a `Load`."""

    @property
    def route(self) -> str | None:
        """What the model must serve."""

    @property
    def label(self) -> str:
        """How the status and errors speak of it."""

    @property
    def uncapped(self) -> bool:
        """Whether it takes none of the worker's `max_concurrency`."""

    def check(self, call: "Call") -> None:
        """Refuse now what the worker would refuse only after a load, and perhaps an eviction."""

    async def send(self, call: "Call", lease: Lease, held: AsyncExitStack) -> Reached:
        """Raises NotConnected or HandedBack if the worker has not begun it. `held` is closed before the lease ends."""


@dataclass(frozen=True)
class Load:
    """Sends nothing, so opening it only holds the model."""

    label: str
    route: str | None = None
    uncapped: bool = True

    def check(self, call: "Call") -> None:
        pass

    async def send(self, call: "Call", lease: Lease, held: AsyncExitStack) -> Lease:
        return lease


class HandedBack(Exception):
    """The worker has no memory for the request, and wants it queued again."""


class _Moved(ApiError):
    """A reload has changed what the call's name means."""

    def __init__(self, name: str) -> None:
        super().__init__(404, "model_not_found", f"{name!r} is no longer in the registry.")


class _Unreached(ApiError):
    """No connection was made, so the worker provably never saw the request."""

    def __init__(self, lease: Lease, error: Exception) -> None:
        super().__init__(502, "worker_unreachable", f"{lease.model.name!r} can't be reached: {error}")


class Calls:
    """What all calls share."""

    def __init__(self, pool: Pool, count: Callable[["Call"], None]) -> None:
        self.pool, self.count = pool, count
        self.spool, self.records = Spool(), Records()
        self.open: dict[int, Call] = {}  # by serial
        self.serials = itertools.count(1)
        self.running = 0  # between their first byte and their answer's last, sockets aside
        self.waiting: dict[Lease, Call] = {}
        pool.journal.listeners.append(self._follow_reload)
        pool.subscribers.append(self._take_usage)

    def begin(self, route: str, caller: Caller, request_id: str, *, is_socket: bool = False) -> "Call":
        """Enter it to have it counted. One that only loads a model for the router's own ends needn't be."""
        return Call(self, route, caller, request_id, is_socket)

    def _take_usage(self, report: Report) -> None:
        if isinstance(report, Used) and (call := self.open.get(report.call)):
            call.usage = call.usage + report.usage if call.usage else report.usage

    def _follow_reload(self, happening: Happening) -> None:
        """A call whose name has moved leaves its queue at once, rather than wait for the wrong model."""
        if happening.type is What.RELOADED:
            for lease, call in list(self.waiting.items()):
                if call.has_moved(lease):
                    lease.end(_Moved(call.name))


class Call:
    target: Target  # what the name means now; a reload may change it

    def __init__(self, calls: Calls, route: str, caller: Caller, request_id: str, is_socket: bool) -> None:
        self._calls, self._is_socket = calls, is_socket
        self.pool, self.registry = calls.pool, calls.pool.registry
        self.route, self.caller, self.id = route, caller, request_id
        self.serial = next(calls.serials)  # unlike its id, no other call has it
        self.name = ""  # of the model or an alias, as the client sent it; empty until it has been found
        self.status = 200
        self.error_code: str | None = None
        self.usage: Usage | None = None
        self.began_at = self.pool.clock.now()
        self.first_byte_at: float | None = None
        self.lease: Lease | None = None  # the latest
        self.adapter: Path | None = None  # the folder of the target's
        self._bodies: list[Body] = []
        self._was_sent = False
        self._ahead: list[Call] = []  # the earlier calls that were open when it was last handed back
        self._leases: list[Lease] = []  # the last of each request that it has opened

    def __enter__(self) -> "Call":
        self._calls.running += not self._is_socket
        self._calls.open[self.serial] = self
        return self

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, ApiError):
            self.fail(error)
        elif isinstance(error, asyncio.CancelledError | ConnectionError):
            self.status = self.status if self.status == SOCKET_OPENED else CLIENT_LEFT
        elif error:
            self.status, self.error_code = 500, "internal_error"
        while self._bodies:
            self._bodies.pop().close()
        if self.lease and self.lease.worker:
            self.lease.worker.catch_up()  # it told its usage before its answer's end, but on another socket
        del self._calls.open[self.serial]
        self._ahead.clear()
        self._calls.records.add(self._record(), self.caller.key_id)
        if self._is_socket:
            self.lease = None  # how long a socket stays open says nothing of speed
        self._calls.running -= not self._is_socket
        self._calls.count(self)

    def fail(self, error: ApiError) -> None:
        """This is how it ends, and what its client will be told."""
        self.status, self.error_code = error.status, error.code
        error.request_id, error.was_sent = self.id, self._was_sent

    def _record(self) -> Record:
        record = Record(self.id, self.route, self.status, self.error_code, self.caller.key_name or None)
        record.total_seconds = self.pool.clock.now() - self.began_at
        if self.name:
            record.model = self.target.model.name
            record.alias = self.target.name if self.target.name != record.model else None
        if self._leases:
            record.queue_seconds = sum(lease.queue_seconds for lease in self._leases)
            record.load_seconds = sum(lease.load_seconds for lease in self._leases)
            record.download_seconds = sum(lease.download_seconds for lease in self._leases) or None
        if self.first_byte_at:
            record.first_byte_seconds = self.first_byte_at - self.began_at
        if usage := self.usage:
            record.audio_seconds = usage.audio_seconds or None
            if usage.prompt_tokens or usage.generated_tokens:
                record.prompt_tokens, record.cached_tokens = usage.prompt_tokens, usage.cached_tokens
                record.generated_tokens = usage.generated_tokens
        return record

    @property
    def model_name(self) -> str | None:
        return self.target.model.name if self.name else None

    def new_body(self) -> Body:
        """It is freed when the call ends."""
        self._bodies.append(body := Body(self._calls.spool, self.registry.config.settings.max_body_size))
        return body

    async def find(self, name: str) -> None:
        """Make it a call for this model. Raises ApiError."""
        self.target = await self.caller.find(self.registry, name)
        self.name = name

    @asynccontextmanager
    async def open(self, request: Sendable[Reached]) -> AsyncIterator[Reached]:
        """The one way to a worker. It holds a lease for the block, which a cut interrupts with an ApiError.

        A request is queued again only if no worker has begun it.
        """
        tries, waited_seconds, earlier = Tries(), 0.0, self._leases
        while True:
            self._resolve()
            request.check(self)
            self.adapter = await self._find_adapter() if self.target.adapter is not None else None
            lease = self.lease = self.new_lease(request, waited_seconds)
            self._calls.waiting[lease], self._leases = self, [*earlier, lease]
            has_begun = False
            try:
                async with lease, AsyncExitStack() as held:
                    del self._calls.waiting[lease]
                    reached = await self._send(request, lease, held, tries)
                    has_begun = True
                    yield reached
                return
            except HandedBack:
                await asyncio.sleep(HANDED_BACK_PAUSE_SECONDS)
            except ApiError as error:
                if has_begun or not self._is_worth_another_try(lease, error, tries):
                    error.message = self.caller.censor(error.message, self.registry.names)
                    error.server_timing = lease.server_timing()
                    raise
            finally:
                self._calls.waiting.pop(lease, None)
            waited_seconds = lease.now() - lease.arrived_at

    async def load(self) -> Lease:
        """Return once the model is ready. The lease has ended by then, and tells how long it took."""
        async with self.open(Load(f"POST {self.route}")) as lease:
            return lease

    def new_lease(self, request: Sendable[object], waited_seconds: float = 0.0) -> Lease:
        """Without `open`, this is for a socket that is connected already and has more to say."""
        return Lease(
            self.pool,
            self.target.model,
            request.route,
            request.label,
            self.caller.keep_alive_seconds,
            uncapped=request.uncapped,
            priority=self.caller.priority_for(self.target),
            key=self.caller.key_id,
            waited_seconds=waited_seconds,
            request_id=self.id,
        )

    def has_moved(self, lease: Lease) -> bool:
        """Whether a reload has made it a lease of the wrong server, or for another adapter."""
        try:
            target = self._present_target()
        except ApiError:
            return True
        return target.adapter != self.target.adapter or _server(target.model) != _server(lease.model)

    def _present_target(self) -> Target:
        names = self.registry.names
        return self.target if names.targets.get(self.name) is self.target else self.caller.resolve(names, self.name)

    def _resolve(self) -> None:
        self.target = self._present_target()

    async def _find_adapter(self) -> Path:
        try:
            return await self.pool.adapters.folder_of(self.target)
        except ApiError as error:
            error.message = self.caller.censor(error.message, self.registry.names)
            raise

    async def _send(self, request: Sendable[Reached], lease: Lease, held: AsyncExitStack, tries: Tries) -> Reached:
        if self.has_moved(lease):
            raise _Moved(self.name)
        self._resolve()
        self._was_sent = True
        try:
            return await request.send(self, lease, held)
        except NotConnected as error:
            unreached = _Unreached(lease, error)
            self.pool.report_unreachable(lease, unreached.message)
            raise unreached from error
        except HandedBack:
            self._note_hand_back(lease, tries)
            raise

    def _note_hand_back(self, lease: Lease, tries: Tries) -> None:
        open_calls, model = self._calls.open, lease.model
        if any(call.serial not in open_calls and call.status < 400 for call in self._ahead):
            tries.note_headway()
        self._ahead = [call for call in open_calls.values() if call.serial < self.serial]
        lost_worker = lease.worker.id if lease.worker and self.pool.view.is_leaving_for_good(model.name) else None
        tries.note_hand_back(model.name, lost_worker, model.entry.queue_timeout, lease.now())

    def _is_worth_another_try(self, lease: Lease, error: ApiError, tries: Tries) -> bool:
        if isinstance(error, _Unreached):
            # A `url` model has no worker to replace.
            return lease.worker is not None and tries.may_follow(lease.worker.id)
        return isinstance(error, _Moved) or (error.code == "model_not_found" and self.has_moved(lease))


async def connect(lease: Lease, attempt: Callable[[], Awaitable[Reached]]) -> Reached:
    """Try a worker's address a few times, for as long as the worker lives. Raises NotConnected."""
    for pause in RECONNECT_PAUSES_SECONDS if lease.worker else ():
        try:
            return await attempt()
        except NotConnected:
            await asyncio.sleep(pause)
            if lease.worker and lease.worker.ended.is_set():
                raise
    return await attempt()


def _server(model: Model) -> tuple[object, ...]:
    """Any other change to an entry leaves a waiter in the right queue, and it gets the new worker."""
    return model.name, model.entry.url, model.builtin, model.listed
