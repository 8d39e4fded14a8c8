"""What the handlers share."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

from router.api.dialects.store import ResponseStore
from router.api.metrics import Metrics
from router.api.snapshots import Snapshots
from router.calls.call import Calls
from router.pool.pool import Pool
from router.reloading import Reloader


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

    @property
    def forwarding(self) -> int:
        return self.calls.running


Handler = Callable[[web.BaseRequest, Service], Awaitable[web.StreamResponse]]
