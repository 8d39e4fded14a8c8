"""The pool's life, and its chores once a second: measure, find stalls, save what was learned."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from router import tasks
from router.pool.pool import Pool
from router.processes.awake import Awake

INTERVAL_SECONDS = 1.0
TIDY_SECONDS = 5.0
EMPTY_POLL_SECONDS = 0.02


@contextlib.asynccontextmanager
async def running(pool: Pool) -> AsyncIterator[Pool]:
    """Put the pool's configuration in force. Leaving the block cuts its requests and stops its workers."""
    monitor, chores = Monitor(pool), []
    try:
        await pool.apply(pool.config)
        chores = [tasks.spawn(each) for each in (monitor.run(), monitor.keep_saving(), _keep_store_tidy(pool))]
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


async def _keep_store_tidy(pool: Pool) -> None:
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
            "measuring the workers": self._pool.fleet.sample,
            "logging what was turned away": self._log_refusals,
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
        self._pool.turned_away.flush()
        await self._awake.close()
        await self._save()

    async def _find_stalls(self) -> None:
        pool = self._pool
        now = pool.clock.now()
        pool.stalls.check_all(list(pool.leases.values()), now)
        pool.fleet.replace_hung_spares()

    async def _keep_guarded(self) -> None:
        self._pool.launcher.keep_guarded()

    async def _log_refusals(self) -> None:
        self._pool.turned_away.log(self._pool.clock.now())

    async def _keep_awake(self) -> None:
        await self._awake.update(bool(self._pool.leases), self._pool.clock.now())

    async def _save(self) -> None:
        learned = self._pool.learned
        if (changes := learned.take_changes()) or learned.working_set_bytes != self._saved_working_set:
            self._saved_working_set = learned.working_set_bytes
            await asyncio.to_thread(learned.save, changes)
