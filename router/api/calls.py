"""A call's life: taken in from a client or made by the router itself, and counted once when it ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from types import TracebackType
from typing import Any

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from router.api import guards
from router.api.service import Service
from router.calls.body import Body
from router.calls.call import UPSTREAM_PREFIX, Call, CallOutcome, read_call, read_form, read_upstream_call
from router.calls.caller import ANYONE, Caller
from router.calls.exchange import Answer, exchange
from router.calls.json_fields import encode_json, read_json
from router.errors import CLIENT_LEFT, ApiError
from router.pool.lease import Lease

log = logging.getLogger(__name__)

JSON = "application/json"
SOCKET_OPENED = 101


class Counted:
    """Around one request: gives it a body and an outcome, frees the first and counts the second."""

    def __init__(self, service: Service, route: str, caller: Caller, *, is_socket: bool = False) -> None:
        self._service, self.caller, self._is_socket = service, caller, is_socket
        self.outcome = CallOutcome(route, service.pool.clock.now(), caller.key_name)
        self.body = new_body(service)

    def __enter__(self) -> "Counted":
        self._service.forwarding += not self._is_socket
        return self

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        outcome = self.outcome
        if isinstance(error, ApiError):
            outcome.status = error.status
        elif isinstance(error, asyncio.CancelledError | ConnectionError):
            outcome.status = outcome.status if outcome.status == SOCKET_OPENED else CLIENT_LEFT
        elif error:
            outcome.status = 500
        if self._is_socket:
            outcome.lease = None  # how long a socket stays open says nothing of speed
        self.body.close()
        self._service.forwarding -= not self._is_socket
        self._service.metrics.traffic.observe(outcome)
        if log.isEnabledFor(logging.DEBUG):
            by_key = f" by key {outcome.key_name}" if outcome.key_name else ""
            log.debug("%r for %s%s: %s", outcome.route[:100], outcome.model, by_key, outcome.status)

    def read(self, request: web.BaseRequest, name_fields: Sequence[str] = ("model",)) -> Awaitable[Call]:
        """Take in the body and find the model, or raise ApiError."""
        registry = self._service.pool.registry
        if self.outcome.route.startswith(UPSTREAM_PREFIX):
            return read_upstream_call(request, registry, self.caller, self.outcome, self.body)
        return read_call(request, registry, self.caller, self.outcome, self.body, name_fields)


@asynccontextmanager
async def incoming(
    request: web.BaseRequest, service: Service, name_fields: Sequence[str] = ("model",)
) -> AsyncIterator[Call]:
    with Counted(service, request.path, guards.caller(request, service.pool.config)) as counted:
        yield await counted.read(request, name_fields)


@asynccontextmanager
async def ask(
    service: Service,
    name: str,
    path: str,
    content: Mapping[str, Any] | bytes | Body,
    *,
    content_type: str = JSON,
    within: Call | None = None,
    caller: Caller = ANYONE,
    route: str | None = None,
) -> AsyncIterator[Answer]:
    """POST to a model as a client would. Enter it and read the answer in one task, which a cut interrupts.

    `within` is the client's call that this serves: it says who asks, and only it is counted. Without one, `caller`
    asks, and the request is counted under `route`.
    """
    with ExitStack() as stack:
        if within:
            caller, outcome, body = within.caller, within.outcome, new_body(service)
            stack.callback(body.close)
        else:
            counted = stack.enter_context(Counted(service, route or path, caller))
            outcome, body = counted.outcome, counted.body
        target = await caller.find(service.pool.registry, name)
        if isinstance(content, Body):
            body = content  # which stays its maker's to close
        else:
            await body.fill(content if isinstance(content, bytes) else encode_json(content))
        fields = await read_json(body) if content_type == JSON else await read_form(body, content_type)
        headers = CIMultiDictProxy(CIMultiDict({"Content-Type": content_type}))
        call = Call(name, target, caller, outcome, "POST", path, "", headers, body, fields)
        async with exchange(service.switchboard, call) as answer:
            yield answer


async def load_now(service: Service, call: Call) -> str:
    """Return its Server-Timing once the call's model is ready, having sent it nothing."""

    async def send_nothing(_: Call, lease: Lease) -> Lease:
        return lease

    async with service.switchboard.reach(call, send_nothing, only_loads=True) as lease:
        return lease.server_timing()


def new_body(service: Service) -> Body:
    return Body(service.spool, service.pool.config.settings.max_body_size)
