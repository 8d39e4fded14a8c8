"""The pool's life, and its chores once a second: measure, find stalls, save what was learned."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from router import tasks
from router.journal import Happening, What
from router.pool.pool import Pool
from router.processes.awake import Awake
from router.scheduler.events import Sampled
from router.units import format_duration, format_size

INTERVAL_SECONDS = 1.0
TIDY_SECONDS = 5.0
EMPTY_POLL_SECONDS = 0.02
# Far above what imports take on a cold disk. A spare that is still at them would hang the next load too.
LONGEST_WARMING_SECONDS = 180.0


@contextlib.asynccontextmanager
async def running(pool: Pool) -> AsyncIterator[Pool]:
    """Put the pool's configuration in force. Leaving the block cuts its requests and stops its workers."""
    monitor, chores = Monitor(pool), []
    try:
        await pool.apply(pool.config)
        chores = [tasks.spawn(each) for each in (monitor.run(), monitor.keep_saving(), _tend_store(pool))]
        yield pool
    finally:
        pool.shut_down(0)
        pool.cut_all()
        while not pool.is_empty:
            await asyncio.sleep(EMPTY_POLL_SECONDS)
        for chore in chores:
            chore.cancel()
        with tasks.logging_errors("closing the monitor"):
            await monitor.close()
        await pool.close()


async def _tend_store(pool: Pool) -> None:
    await pool.store.sweep()
    while True:
        await pool.store.tidy()
        await asyncio.sleep(TIDY_SECONDS)


class Monitor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._awake = Awake()
        self._saved_working_set = pool.learned.working_set_bytes

    async def run(self) -> None:
        chores = {
            "looking for stalls": self._find_stalls,
            "replacing the guard": self._keep_guarded,
            "measuring the workers": self._measure,
            "keeping the machine awake": self._keep_awake,
        }
        while True:
            for step, chore in chores.items():
                with tasks.logging_errors(step):
                    await chore()
            await asyncio.sleep(INTERVAL_SECONDS)

    async def keep_saving(self) -> None:
        """What waits for a disk runs apart from the other chores, which a slow disk must not hold up."""
        while True:
            with tasks.logging_errors("saving what was learned"):
                await self._save()
            await asyncio.sleep(INTERVAL_SECONDS)

    async def close(self) -> None:
        await self._awake.close()
        await self._save()

    async def _find_stalls(self) -> None:
        pool = self._pool
        now = pool.clock.now()
        pool.stalls.check_all(list(pool.leases.values()), now)
        for spare in pool.fleet.spares():
            if spare.process and spare.warming_since is not None and not spare.ended.is_set():
                spare.process.resume()
                if now - spare.warming_since > LONGEST_WARMING_SECONDS:
                    pool.fleet.died(spare.id, f"its imports took over {format_duration(LONGEST_WARMING_SECONDS)}")

    async def _keep_guarded(self) -> None:
        self._pool.launcher.keep_guarded()

    async def _measure(self) -> None:
        pool, fleet = self._pool, self._pool.fleet
        system = await fleet.measure()
        pool.dispatch(Sampled(fleet.measured_bytes(), system))
        if system and system.wired_bytes is not None:
            for model in fleet.wired.observe(system.wired_bytes, fleet.measured_bytes(), pool.clock.now()):
                missing = format_size(fleet.wired.shortfall_bytes[model])
                message = f"{missing} of wired memory has not come back since {model} exited; a restart may be needed"
                pool.journal.record(Happening(What.NOTICE, message, model))

    async def _keep_awake(self) -> None:
        await self._awake.update(bool(self._pool.leases), self._pool.clock.now())

    async def _save(self) -> None:
        learned = self._pool.learned
        if (changes := learned.take_changes()) or learned.working_set_bytes != self._saved_working_set:
            self._saved_working_set = learned.working_set_bytes
            await asyncio.to_thread(learned.save, changes)
