"""Loading a speech model before its request is whole, and keeping it between one sentence and the next."""

import asyncio
import contextlib

from router import tasks
from router.config import Model
from router.errors import ApiError
from router.pool.pool import Pool

LONGEST_HOLD_SECONDS = 30.0
POLL_SECONDS = 0.05


class Hold:
    """A lease that runs nothing. It ends as soon as its worker is asked to drain, so it keeps nobody waiting."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._task: asyncio.Task[None] | None = None

    async def take(self, model: Model, route: str) -> None:
        if self._task is None and not model.entry.url:
            self._task = tasks.spawn(self._keep(model, route))
            await asyncio.sleep(0)  # lets it join the queue

    def release(self) -> None:
        """It ends at the loop's next round, so a request that is made now finds the worker not yet idle."""
        if self._task:
            self._task.cancel()
            self._task = None

    async def _keep(self, model: Model, route: str) -> None:
        with contextlib.suppress(ApiError):  # the request itself will meet the same error, and report it
            async with self._pool.lease(
                model, route, "a voice assistant's request", uncapped=True, priority="high"
            ) as lease:
                lease.watched = False  # the silence is the speaker's, and no stall of the worker
                deadline = lease.now() + LONGEST_HOLD_SECONDS
                while lease.worker and not lease.worker.leaving and lease.now() < deadline:
                    await asyncio.sleep(POLL_SECONDS)
