"""What is loaded, what it costs, and what each request waits for. Only this reads the scheduler's table."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from router.clock import Clock
from router.config import Model
from router.front.protocol import Copy, Offer
from router.models import adapters, kind
from router.models.downloads import Downloads
from router.models.registry import Registry
from router.pool.builtin import BuiltinWorker
from router.pool.fleet import Fleet
from router.pool.lease import Lease
from router.pool.remotes import Remotes
from router.scheduler import Scheduler, refusals
from router.scheduler.commands import Refusal
from router.scheduler.records import Intent
from router.scheduler.states import PRIORITIES, State

Status = dict[str, Any]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class View:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        fleet: Fleet,
        downloads: Downloads,
        remotes: Remotes,
        leases: Mapping[int, Lease],
        clock: Clock,
    ) -> None:
        self._table, self._pressure = scheduler.table, scheduler.pressure
        self._registry, self._fleet, self._downloads = registry, fleet, downloads
        self._remotes, self._leases, self._clock = remotes, leases, clock

    @property
    def is_shutting_down(self) -> bool:
        return self._table.shutdown_at is not None

    @property
    def budget_bytes(self) -> float:
        return self._table.limits.budget_bytes

    def state_of(self, name: str) -> State:
        """A `url` model is ready, or has failed its health check."""
        if record := self._table.models.get(name):
            return record.state
        if (model := self._registry.models.get(name)) is None:
            return State.UNLOADED
        return State.FAILED if self._remotes.problem(model) else State.READY

    def kind_of(self, model: Model) -> str | None:
        files = self._registry.located.get(model.name)
        return (files.kind if files else None) or model.entry.kind or self._remotes.kind(model)

    def is_leaving_for_good(self, name: str) -> bool:
        """Whether its worker is to end whatever room there is, as after a fault or an unload."""
        model = self._table.models.get(name)
        return bool(model and model.worker and model.worker.is_leaving_for_good)

    def worker_of(self, name: str) -> int | None:
        record = self._table.models.get(name)
        return record.worker.id if record and record.worker else None

    def leases_of(self, name: str) -> list[Lease]:
        return [lease for lease in self._leases.values() if lease.model.name == name and not lease.has_ended]

    def is_to_be_loaded(self, name: str) -> bool:
        """Whether it is pinned, or an operator or the registry wants it loaded."""
        record = self._table.models.get(name)
        return name in self._table.pins or (record is not None and record.intent in (Intent.WISH, Intent.PRELOAD))

    def most_bytes(self, name: str) -> float:
        record = self._table.models.get(name)
        return self._table.most_bytes(record) if record else self.budget_bytes

    def why_too_large(self, name: str) -> Refusal | None:
        record = self._table.models.get(name)
        return refusals.can_never_fit(self._table, record) if record and record.worker is None else None

    def is_unused(self, name: str) -> bool:
        """Whether the scheduler knows the model, and has no worker, download or waiter for it."""
        record = self._table.models.get(name)
        return record is not None and not (
            record.queue or record.worker or record.waiter or record.state is State.DOWNLOADING
        )

    def memory(self) -> Status:
        table, system = self._table, self._fleet.system
        return {
            "budget_bytes": _finite(table.limits.budget_bytes),
            "charged_bytes": table.charged_bytes,
            "measured_bytes": table.measured_bytes,
            "spare_bytes": sum(spare.charge.total_bytes for spare in table.spares.values()),
            "system_total_bytes": system.total_bytes,
            "system_available_bytes": system.available_bytes,
            "system_wired_bytes": system.wired_bytes,
            "pressure": self._pressure.is_active,
            "pressure_threshold_bytes": _finite(table.limits.pressure_threshold_bytes),
        }

    def spares(self) -> list[Status]:
        workers = (self._fleet.workers.get(spare.id) for spare in self._table.live_spares())
        return [
            {"pid": worker.process.pid, "memory_bytes": worker.measured_bytes, "warmed": worker.warmed}
            for worker in workers
            if isinstance(worker, BuiltinWorker) and worker.process
        ]

    def models(self) -> list[Status]:
        """Every model, including those that have left the registry and still have a worker."""
        return list(self.each_model())

    def each_model(self) -> Iterator[Status]:
        """Each is described only when its place comes, so that a reader of thousands can pause in between."""
        in_flight = self._in_flight()
        return (self._describe(model, in_flight[name]) for name, model in self._every().items())

    def active_models(self) -> list[Status]:
        """Like `models`, without those that are unloaded and have only zeros to report. It suits a large registry."""
        in_flight, missing = self._in_flight(), self._fleet.wired.shortfall_bytes
        records = self._table.models
        return [
            self._describe(model, in_flight[name])
            for name, model in self._every().items()
            if (record := records.get(name)) is None
            or record.state is not State.UNLOADED
            or record.queue
            or name in missing
        ]

    def model(self, name: str) -> Status | None:
        model = self._registry.models.get(name) or self._leaving().get(name)
        return self._describe(model, self._in_flight()[name]) if model else None

    def copies(self) -> tuple[Copy, ...]:
        """For a front: the models that have room or wait for it, and the `url` models that answer."""
        in_flight = self._in_flight()
        return tuple(
            self._copy(model, in_flight[name])
            for name, model in self._every().items()
            if (not self.is_unused(name) if name in self._table.models else self.state_of(name) is State.READY)
        )

    def offer(self, name: str, model: Model) -> Offer:
        """For a front: how this machine would serve a model, which may be one that nobody has named yet."""
        copy, record = self._copy(model, self._in_flight()[model.name]), self._table.models.get(model.name)
        if record is None:
            return Offer(name, copy, has_files=copy.is_remote, is_failing=copy.state == State.FAILED)
        too_large = self.why_too_large(model.name)
        is_failing = record.worker is None and record.backoff.until > self._clock.now()
        return Offer(name, copy, record.profile.fetched, is_failing, too_large.message if too_large else None)

    def _copy(self, model: Model, in_flight: int) -> Copy:
        entry, record = model.entry, self._table.models.get(model.name)
        copy = Copy(
            model.name,
            tuple(entry.aliases),
            self.state_of(model.name),
            in_flight=in_flight,
            is_pinned=entry.pinned,
            is_remote=entry.url is not None,
            keeps_responses=not model.builtin and "responses" in entry.apis,
        )
        if record is None:
            return copy
        profile, worker = record.profile, record.worker
        return replace(
            copy,
            size_bytes=int(worker.charge.firm_bytes if worker else profile.expected_bytes or 0),
            load_seconds=profile.load_seconds,
            queued=len(record.queue),
            max_concurrency=int(profile.max_concurrency) if math.isfinite(profile.max_concurrency) else None,
            idle_seconds=max(0.0, self._clock.now() - worker.work.last_used_at) if worker and not in_flight else 0.0,
        )

    def _every(self) -> dict[str, Model]:
        listed = self._registry.models
        return listed | {name: model for name, model in self._leaving().items() if name not in listed}

    def _leaving(self) -> dict[str, Model]:
        return {worker.plan.model.name: worker.plan.model for worker in self._fleet.workers.values() if worker.plan}

    def _in_flight(self) -> Counter[str]:
        return Counter(lease.model.name for lease in self._leases.values() if lease.granted_at is not None)

    def _describe(self, model: Model, in_flight: int) -> Status:
        entry, now, record = model.entry, self._clock.now(), self._table.models.get(model.name)
        worker = record.worker if record else None
        running = self._fleet.workers.get(worker.id) if worker else None
        first = record.queue.oldest() if record else None
        download = self._downloads.progress.get(model.name)
        idle = expires_in = None
        if record and worker and record.state is State.READY and not worker.work.leases:
            idle = round(now - worker.work.last_used_at, 3)
            expires_in = _finite(round(max(0, record.idle_ttl_seconds - idle), 3))
        cause = worker.departure.cause if worker and worker.departure else None
        growth = worker.charge.growth if record and worker and record.state is not State.STOPPING else None
        too_large = self.why_too_large(model.name)
        retry_in = record.backoff.until - now if record else 0
        return {
            "id": model.name,
            "aliases": list(entry.aliases),
            "adapters": list(adapters.of(model)),
            "source": "model" if entry.model else "command" if entry.command else "url",
            "kind": (known_kind := self.kind_of(model)),
            "likely_kind": known_kind or (kind.guess(model.hub.repo_id.partition("/")[2]) if model.hub else None),
            "pinned": entry.pinned,
            "state": self.state_of(model.name),
            "pid": running.process.pid if running and running.process else None,
            "device": running.device if running else None,
            "memory_bytes": worker.charge.measured_bytes if worker else 0,
            "charged_bytes": worker.charge.total_bytes if worker else 0,
            "cached_bytes": worker.charge.cached_bytes if worker else 0,
            "expected_bytes": record.profile.expected_bytes if record else None,
            "not_returned_bytes": self._fleet.wired.shortfall_bytes.get(model.name, 0),
            "in_flight": in_flight,
            "queued": len(record.queue) if record else 0,
            "queued_by_priority": {
                word: record.queue.count(each) if record else 0 for word, each in PRIORITIES.items()
            },
            "waiting_for_memory": growth.waiting if growth else 0,
            "wished": record is not None and record.intent is Intent.WISH,
            "prefetched": worker is not None and worker.prefetched,
            "oldest_wait_seconds": round(now - first.arrived_at, 3) if first else None,
            "waiting_for": refusals.waiting_for(self._table, record) if record and first else None,
            "idle_seconds": idle,
            "expires_in_seconds": expires_in,
            "leaving_because": f"{cause.reason} {cause.detail}".strip() if cause else None,
            "error": too_large.message if too_large else record.error if record else self._remotes.problem(model),
            "retry_in_seconds": round(retry_in, 3) if retry_in > 0 else None,
            "download": {"done_bytes": download.done_bytes, "total_bytes": download.total_bytes} if download else None,
        }
