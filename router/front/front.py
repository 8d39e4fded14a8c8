"""The front's state: the machines, the placement, and the loop that keeps HAProxy in step with both."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from router import tasks
from router.calls.body import Spool
from router.calls.records import Records
from router.config import Config, ConfigError
from router.front import haproxy_config
from router.front.haproxy import HAProxy
from router.front.machines import TICK_SECONDS, Machine, offer_path
from router.front.placement import Placement
from router.front.protocol import Offer

log = logging.getLogger(__name__)


class Front:
    def __init__(self, config: Config, machines: Sequence[Machine], haproxy: HAProxy) -> None:
        self.config = config  # who may read the front's own figures while no router can say
        self.machines = {machine.number: machine for machine in machines}
        self.haproxy, self.placement, self.spool = haproxy, Placement(), Spool()
        self.relayed: Counter[int] = Counter()  # requests that went through the front's own code, by machine
        self.records = Records()  # of what it refuses itself; the routers log the rest
        self.is_closing = False
        self._changed = asyncio.Event()
        self._replicating: set[str] = set()
        self._open: dict[str, tuple[int, ...]] = {}

    @property
    def reachable(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.report]

    def observe(self) -> None:
        reports = {number: machine.report for number, machine in self.machines.items() if machine.report}
        self.placement.observe(reports, time.monotonic())
        self._changed.set()

    def entries(self) -> dict[str, str]:
        tags = {machine.report.tag: number for number, machine in self.machines.items() if machine.report}
        return haproxy_config.entries(self.placement.routes(), tags)

    async def steer(self) -> None:
        while True:
            with tasks.logging_errors("steering HAProxy"):
                self.observe()
                self._changed.clear()
                self._log_places()
                for model in set(self.placement.crowded(time.monotonic())) - self._replicating:
                    self._replicating.add(model)
                    tasks.spawn(self._replicate(model))
                try:
                    await self.haproxy.keep(self.entries())
                except ConfigError as error:
                    log.warning("%s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._changed.wait()

    @contextlib.contextmanager
    def sending(self, machine: Machine, offer: Offer) -> Iterator[None]:
        """Claim the machine for the model. Leave the block normally only if its router has taken the request."""
        claim, was_taken = self.placement.claim(machine.number, offer.copy), False
        try:
            yield
            was_taken = True
            self.relayed[machine.number] += 1
        finally:
            self.placement.release(machine.number, claim, time.monotonic(), was_taken=was_taken)

    async def _replicate(self, model: str) -> None:
        """It only reads. The model is loaded by the first client's request that HAProxy sends there."""
        try:
            asked = (machine.ask("GET", offer_path("", model), machine.own_headers) for machine in self.reachable)
            replies = await asyncio.gather(*asked)
            offers = {reply.machine.number: reply.offer() for reply in replies if reply and reply.is_ok}
            self.placement.replicate(model, offers, time.monotonic())
            self._changed.set()
        finally:
            self._replicating.discard(model)

    def _log_places(self) -> None:
        before, self._open = self._open, self.placement.open_machines()
        for model, numbers in self._open.items():
            if numbers != before.get(model):
                log.info("%s is served by %s", model, " and ".join(self.machines[number].name for number in numbers))
