"""What the handlers share."""

from dataclasses import dataclass, field

from router.api.metrics import Metrics
from router.pool.pool import Pool
from router.proxy.body import Spool
from router.reloading import Reloader


@dataclass
class Service:
    pool: Pool
    reloader: Reloader
    metrics: Metrics
    spool: Spool = field(default_factory=Spool)
    forwarding: int = 0  # HTTP requests between their first byte and their answer's last
    closing: bool = False
