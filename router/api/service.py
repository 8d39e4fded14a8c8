"""What the handlers share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

from router.api.metrics import Metrics
from router.api.snapshots import Snapshots
from router.api.translate_store import ResponseStore
from router.calls.body import Spool
from router.calls.switchboard import Switchboard
from router.pool.pool import Pool
from router.reloading import Reloader


@dataclass
class Service:
    pool: Pool
    reloader: Reloader
    metrics: Metrics
    spool: Spool = field(default_factory=Spool)
    responses: ResponseStore = field(default_factory=ResponseStore)
    forwarding: int = 0  # HTTP requests between their first byte and their answer's last
    closing: bool = False
    switchboard: Switchboard = field(init=False)
    snapshots: Snapshots = field(init=False)

    def __post_init__(self) -> None:
        self.switchboard = Switchboard(self.pool)
        self.snapshots = Snapshots(self.pool, self.reloader)


Handler = Callable[[web.BaseRequest, Service], Awaitable[web.StreamResponse]]
