"""The pool's chores, once a second: measure, find stalls, save what was learned."""

import asyncio
import logging

from router.errors import ApiError
from router.journal import Happening, What
from router.pool.lease import Lease
from router.pool.pool import Pool
from router.processes.awake import Awake
from router.scheduler.events import Wedged
from router.units import format_duration, format_size

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0


class Monitor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._awake = Awake()
        self._saved_working_set = pool.learned.working_set_bytes

    async def run(self) -> None:
        while True:
            try:
                await self._round()
            except Exception:
                log.exception("a round of monitoring failed")
            await asyncio.sleep(INTERVAL_SECONDS)

    async def close(self) -> None:
        await self._awake.close()
        await self._save()

    async def _round(self) -> None:
        pool = self._pool
        now = pool.clock.now()
        for lease in list(pool.leases.values()):
            self._check_stall(lease, now)
        pool.launcher.keep_guarded()
        pool.dispatch(await pool.fleet.measure())
        if (wired_bytes := pool.fleet.system.wired_bytes) is not None:
            for model in pool.fleet.wired.observe(wired_bytes, pool.fleet.measured_bytes(), now):
                missing = format_size(pool.fleet.wired.shortfall_bytes[model])
                message = f"{missing} of wired memory has not come back since {model} exited; a restart may be needed"
                pool.journal.record(Happening(What.NOTICE, message, model))
        await self._awake.update(bool(pool.leases), now)
        await self._save()

    def _check_stall(self, lease: Lease, now: float) -> None:
        if lease.granted_at is None or not (lease.watched or lease.writing):
            return
        worker = None if lease.writing else lease.worker
        timeout = lease.model.entry.stall_timeout
        if now - max(lease.progress_at, worker.progress_at if worker else 0) < timeout:
            return
        waited = f"{format_duration(timeout)} (stall_timeout)"
        if lease.writing:
            lease.end(ApiError(504, "client_stalled", f"The client read nothing for {waited}."))
            return
        lease.end(ApiError(504, "stalled", f"{lease.model.name!r} made no progress for {waited}."))
        if worker:
            self._pool.dispatch(Wedged(worker.id, f"it made no progress on {lease.label} for {waited}"))

    async def _save(self) -> None:
        learned = self._pool.learned
        if (changes := learned.take_changes()) or learned.working_set_bytes != self._saved_working_set:
            self._saved_working_set = learned.working_set_bytes
            await asyncio.to_thread(learned.save, changes)
