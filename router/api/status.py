"""The table as JSON: what is loaded, what it costs, and what each request is waiting for."""

import math
from collections import Counter
from typing import Any

from router.config import Model
from router.pool.builtin import BuiltinWorker
from router.pool.pool import Pool
from router.scheduler import refusals, turns
from router.scheduler.states import State
from router.scheduler.table import Row


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def memory(pool: Pool) -> dict[str, Any]:
    table, system = pool.scheduler.table, pool.fleet.system
    return {
        "budget_bytes": _finite(table.limits.budget_bytes),
        "charged_bytes": table.charged_bytes,
        "measured_bytes": sum(worker.measured_bytes for worker in table.workers()),
        "spare_bytes": sum(spare.charged_bytes for spare in table.spares.values()),
        "system_total_bytes": system.total_bytes,
        "system_available_bytes": system.available_bytes,
        "system_wired_bytes": system.wired_bytes,
        "pressure": pool.scheduler.pressure.active,
        "pressure_threshold_bytes": _finite(table.limits.pressure_threshold_bytes),
    }


def spares(pool: Pool) -> list[dict[str, Any]]:
    workers = (pool.fleet.workers[spare.id] for spare in pool.scheduler.table.live_spares())
    return [
        {"pid": worker.process.pid, "memory_bytes": worker.measured_bytes, "warmed": worker.warmed}
        for worker in workers
        if isinstance(worker, BuiltinWorker) and worker.process
    ]


def state_of(pool: Pool, name: str) -> State:
    """A `url` model is always ready, as far as the router knows."""
    row = pool.scheduler.table.rows.get(name)
    return row.state if row else State.READY if name in pool.registry.models else State.UNLOADED


def kind_of(pool: Pool, model: Model) -> str | None:
    files = pool.registry.located.get(model.name)
    return (files.kind if files else None) or model.entry.kind


def models(pool: Pool) -> list[dict[str, Any]]:
    rows = pool.scheduler.table.rows
    leaving = {worker.plan.model.name: worker.plan.model for worker in pool.fleet.workers.values() if worker.plan}
    in_flight = Counter(lease.model.name for lease in pool.leases.values() if lease.granted_at is not None)
    listed = pool.registry.models
    every = [*listed.values(), *(model for name, model in leaving.items() if name not in listed)]
    return [_model(pool, model, rows.get(model.name), in_flight[model.name]) for model in every]


def _model(pool: Pool, model: Model, row: Row | None, in_flight: int) -> dict[str, Any]:
    entry, now = model.entry, pool.clock.now()
    worker = row.worker if row else None
    process = pool.fleet.workers[worker.id].process if worker else None
    first = next(iter(row.queue.values()), None) if row else None
    download = pool.downloads.progress.get(model.name)
    idle = expires_in = None
    if row and worker and row.state is State.READY and not worker.leases:
        idle = round(now - worker.last_used_at, 3)
        expires_in = _finite(round(max(0, turns.idle_ttl_seconds(row, worker) - idle), 3))
    cause = worker.cause if worker else None
    return {
        "id": model.name,
        "aliases": list(entry.aliases),
        "source": "model" if entry.model else "command" if entry.command else "url",
        "kind": kind_of(pool, model),
        "pinned": entry.pinned,
        "state": state_of(pool, model.name),
        "pid": process.pid if process else None,
        "memory_bytes": worker.measured_bytes if worker else 0,
        "charged_bytes": worker.charged_bytes if worker else 0,
        "expected_bytes": row.profile.expected_bytes if row else None,
        "not_returned_bytes": pool.fleet.wired.shortfall_bytes.get(model.name, 0),
        "in_flight": in_flight,
        "queued": len(row.queue) if row else 0,
        "oldest_wait_seconds": round(now - first.since, 3) if first else None,
        "waiting_for": refusals.waiting_for(pool.scheduler.table, row) if row and first else None,
        "idle_seconds": idle,
        "expires_in_seconds": expires_in,
        "leaving_because": f"{cause.reason} {cause.detail}".strip() if cause else None,
        "error": row.error if row else None,
        "retry_in_seconds": round(row.retry_at - now, 3) if row and row.retry_at > now else None,
        "download": {"done_bytes": download.done_bytes, "total_bytes": download.total_bytes} if download else None,
    }
