"""`doctor`'s experiment: one load and one eviction by the router's own pool, watched from outside it.

The pool has no port and a state folder of its own, so a router that is running notices nothing.
"""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import aiohttp
import psutil

from router import memory
from router.cli.verdict import Outcome, Reading, is_settled
from router.config import Config, Model
from router.config.schema import Settings
from router.errors import ApiError
from router.journal import Journal, What
from router.memory.learned import Learned
from router.pool.lease import Lease
from router.pool.monitor import running
from router.pool.pool import Pool

POLL_SECONDS = 0.1
SETTLE_SECONDS = 15.0  # the system's figures can lag behind an exit
ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=300)
_CHAT = "/v1/chat/completions"


async def run(registry: Config, model: Model, tell: Callable[[str], None]) -> Outcome:
    """Raises ApiError if the model doesn't load or answer."""
    plain = {"pinned": False, "preload": False, "idle_ttl": float("inf"), "prompt_store": False}
    entry = model.entry.model_copy(update=plain)
    # With no spare, no worker is there before or after. Pressure would end the trial early.
    own = {"models": {model.name: entry}, "spare_workers": 0, "memory_pressure_threshold": float("inf")}
    settings = Settings().model_copy(update={**own, "memory_budget": registry.settings.memory_budget})
    config, journal = Config(settings, registry.path), Journal()
    journal.listeners.append(lambda each: None if each.type is What.LOAD_FAILED else tell(each.message))
    async with _pool(config, journal) as pool:
        before = _read([])
        async with Lease(pool, pool.registry.models[model.name], None, "the doctor's trial") as lease:
            if pool.registry.located[model.name].kind in ("chat", "vlm"):
                await _generate(lease)
                tell(f"{model.name} answered a request")
            tree = pool.processes_of(lease)
            during = _read(tree)
        await pool.unload(model.name, force=False)
        deadline = time.monotonic() + SETTLE_SECONDS
        while not is_settled(outcome := Outcome(before, during, _read(tree))) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return outcome


@contextlib.asynccontextmanager
async def _pool(config: Config, journal: Journal) -> AsyncIterator[Pool]:
    with tempfile.TemporaryDirectory(prefix="mlx-swap-doctor-") as folder:
        async with running(Pool(config, Learned(Path(folder)), journal)) as pool:
            yield pool


async def _generate(lease: Lease) -> None:
    """Metal wires the weights only once they are used."""
    body = {"model": lease.model.name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    try:
        async with lease.endpoint.session.post(lease.endpoint.url(_CHAT), json=body, timeout=ANSWER_TIMEOUT) as answer:
            text = await answer.text(errors="replace")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ApiError(502, "worker_failed", f"it loaded, but gave no answer ({error!r})") from error
    if answer.status != 200:
        raise ApiError(502, "worker_failed", f"it loaded, but answered {answer.status}: {text[:400]}")


def _read(tree: list[psutil.Process]) -> Reading:
    meter = memory.meter()
    alive = [process for process in tree if _is_alive(process)]
    system = meter.system()
    worker_bytes = sum(meter.process_bytes(process.pid) for process in alive)
    return Reading(len(alive), worker_bytes, system.used_bytes, system.wired_bytes)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
