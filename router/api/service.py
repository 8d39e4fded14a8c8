"""What the handlers share."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

from router.api import guards
from router.api.dialects.store import ResponseStore
from router.api.metrics import Metrics
from router.api.snapshots import Snapshots
from router.calls.call import Call, Calls
from router.pool.pool import Pool
from router.reloading import Reloader

REQUEST_ID = web.RequestKey("request_id", str)


@dataclass
class Service:
    pool: Pool
    reloader: Reloader
    metrics: Metrics
    responses: ResponseStore = field(default_factory=ResponseStore)
    closing: bool = False
    reported_at: float = -math.inf  # to a front
    calls: Calls = field(init=False)
    snapshots: Snapshots = field(init=False)

    def __post_init__(self) -> None:
        self.calls = Calls(self.pool, self.metrics.traffic.observe)
        self.snapshots = Snapshots(self.pool, self.reloader)

    def begin_call(self, http: web.BaseRequest, *, is_socket: bool = False) -> Call:
        caller = guards.caller(http, self.pool.config)
        return self.calls.begin(http.path, caller, http[REQUEST_ID], is_socket=is_socket)

    @property
    def forwarding(self) -> int:
        return self.calls.running


Handler = Callable[[web.BaseRequest, Service], Awaitable[web.StreamResponse]]
