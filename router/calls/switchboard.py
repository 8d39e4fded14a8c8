"""The one way to a worker, for HTTP, WebSockets, dialects and Wyoming: a lease, and every reason to try again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from router.calls.call import Call
from router.calls.outgoing import check_for_builtin
from router.config import Model
from router.errors import ApiError
from router.journal import Happening, What
from router.pool.endpoint import NotConnected
from router.pool.lease import Lease
from router.pool.pool import Pool
from router.units import format_duration

Connection = TypeVar("Connection")
Connect = Callable[[Call, Lease], Awaitable[Connection]]

MOST_WORKERS_TRIED = 3
# A full listen queue refuses a connection just as a dead server does, so one refusal proves nothing.
RECONNECT_PAUSES_SECONDS = (0.02, 0.1, 0.4)
# A worker may go on handing requests back for a moment after its drain has been called off.
HANDED_BACK_PAUSE_SECONDS = 0.05


class QueueAgain(Exception):
    """The worker has not begun the request, and wants it queued again."""


class Unreached(ApiError):
    """No connection was made, so the worker provably never saw the request."""

    def __init__(self, lease: Lease, error: Exception) -> None:
        super().__init__(502, "worker_unreachable", f"{lease.model.name!r} can't be reached: {error}")


class Moved(ApiError):
    """A reload has changed what the call's name means."""

    def __init__(self, call: Call) -> None:
        super().__init__(404, "model_not_found", f"{call.name!r} is no longer in the registry.")


class Switchboard:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._waiters: dict[Lease, Call] = {}
        pool.journal.listeners.append(self._follow_reload)

    @asynccontextmanager
    async def reach(
        self,
        call: Call,
        connect: Connect[Connection],
        disconnect: Callable[[Connection], None] = lambda _: None,
        *,
        only_loads: bool = False,
    ) -> AsyncIterator[Connection]:
        """Hold a lease for the block, which gets what `connect` returns. What a worker has begun is never repeated."""
        workers_left, waited_seconds = MOST_WORKERS_TRIED, 0.0
        while True:
            self._resolve(call)
            if call.target.model.builtin and not only_loads:
                check_for_builtin(call, self.pool.registry)
            lease = call.outcome.lease = self.lease(call, waited_seconds, only_loads=only_loads)
            self._waiters[lease] = call
            is_connected = False
            try:
                async with lease:
                    del self._waiters[lease]
                    connection = await self._connect(call, lease, connect)
                    is_connected = True
                    try:
                        yield connection
                    finally:
                        disconnect(connection)
                return
            except QueueAgain:
                await _pause_after_hand_back(lease)
            except ApiError as error:
                workers_left -= isinstance(error, Unreached)
                if is_connected or not (workers_left and self._is_worth_another_try(call, lease, error)):
                    error.message = call.caller.censor(error.message, self.pool.registry.names)
                    error.server_timing = lease.server_timing()
                    raise
            finally:
                self._waiters.pop(lease, None)
            waited_seconds = lease.now() - lease.arrived_at

    def lease(self, call: Call, waited_seconds: float = 0.0, *, only_loads: bool = False) -> Lease:
        """Without `reach`, this is for a socket that is open already and has more to say."""
        return Lease(
            self.pool,
            call.target.model,
            None if only_loads or call.is_opaque else call.builtin_path,
            call.label,
            call.caller.keep_alive_seconds,
            uncapped=only_loads or call.is_socket,
            priority=call.caller.priority_for(call.target),
            key=call.caller.key_id,
            waited_seconds=waited_seconds,
        )

    async def _connect(self, call: Call, lease: Lease, connect: Connect[Connection]) -> Connection:
        pauses = iter(RECONNECT_PAUSES_SECONDS)
        while not self._has_moved(call, lease):
            try:
                return await connect(call, lease)
            except NotConnected as error:
                if lease.worker and (pause := next(pauses, None)):
                    await asyncio.sleep(pause)
                    if not lease.worker.ended.is_set():
                        continue
                unreached = Unreached(lease, error)
                self.pool.report_unreachable(lease, unreached.message)
                raise unreached from error
        raise Moved(call)

    def _is_worth_another_try(self, call: Call, lease: Lease, error: ApiError) -> bool:
        if isinstance(error, Unreached):
            return lease.worker is not None  # a `url` model has no worker to replace
        return isinstance(error, Moved) or (error.code == "model_not_found" and self._has_moved(call, lease))

    def _resolve(self, call: Call) -> None:
        names = self.pool.registry.names
        if names.targets.get(call.name) is not call.target:
            call.target = call.caller.resolve(names, call.name)
            call.outcome.model = call.target.model.name

    def _has_moved(self, call: Call, lease: Lease) -> bool:
        """Give the call the entry now in force, and say whether the lease is no longer the right one for it."""
        try:
            self._resolve(call)
        except ApiError:
            return True
        return call.target.model is not lease.model and _server(call.target.model) != _server(lease.model)

    def _follow_reload(self, happening: Happening) -> None:
        """A waiter whose name has moved leaves its queue at once, rather than wait for the wrong model."""
        if happening.type is What.RELOADED:
            for lease, call in list(self._waiters.items()):
                if self._has_moved(call, lease):
                    lease.end(Moved(call))


def _server(model: Model) -> tuple[object, ...]:
    """Any other change to an entry leaves a waiter in the right queue, and it gets the new worker."""
    return model.name, model.entry.url, model.builtin, model.listed


async def _pause_after_hand_back(lease: Lease) -> None:
    timeout = lease.model.entry.queue_timeout
    if lease.now() - lease.arrived_at >= timeout:
        message = f"Waited {format_duration(timeout)} (queue_timeout) for {lease.model.name!r}: it is short of memory."
        raise ApiError(503, "queue_timeout", message)
    await asyncio.sleep(HANDED_BACK_PAUSE_SECONDS)
