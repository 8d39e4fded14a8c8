"""Finding workers and requests that have stopped making progress."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from router.errors import ApiError
from router.pool.lease import Lease
from router.pool.worker import Worker
from router.scheduler.events import Event, Hung
from router.units import format_duration


@dataclass
class _Silence:
    """How long requests have waited on a worker since it last made progress, whether or not their clients stayed."""

    heard_at: float = 0.0
    counted_until: float = 0.0
    seconds: float = 0.0


class Stalls:
    def __init__(self, dispatch: Callable[[Event], None]) -> None:
        self._dispatch = dispatch
        self._silences: weakref.WeakKeyDictionary[Worker, _Silence] = weakref.WeakKeyDictionary()

    def check_all(self, leases: list[Lease], now: float) -> None:
        for lease in leases:  # first, since any one of them may show that its worker is alive
            self._hear(lease)
        for lease in leases:
            self._check_request(lease, now)
            self._check_worker(lease, now)

    def leaving(self, lease: Lease, others: Callable[[], list[Lease]], now: float) -> None:
        """Add the last of this request's wait to its worker's clock."""
        self._hear(lease)
        if self._count(lease, now) >= lease.model.entry.stall_timeout:
            for other in others():
                self._hear(other)
            self._check_worker(lease, now)

    def _silence_of(self, worker: Worker) -> _Silence:
        return self._silences.get(worker) or self._silences.setdefault(worker, _Silence())

    def _hear(self, lease: Lease) -> None:
        if lease.worker and lease.granted_at is not None:
            silence = self._silence_of(lease.worker)
            heard_at = max(lease.worker.progress_at, lease.progress_at if lease.progress_at > lease.granted_at else 0)
            if heard_at > silence.heard_at:
                silence.heard_at, silence.seconds = heard_at, 0.0

    def _count(self, lease: Lease, now: float) -> float:
        if lease.worker is None or lease.granted_at is None or lease.writing or not lease.watched:
            return 0.0
        silence = self._silence_of(lease.worker)
        silence.seconds += max(0.0, now - max(silence.counted_until, silence.heard_at, lease.granted_at))
        silence.counted_until = now
        return silence.seconds

    def _check_worker(self, lease: Lease, now: float) -> None:
        """The worker is replaced, but this cuts no request: each has the whole of stall_timeout for itself."""
        if lease.worker and self._count(lease, now) >= lease.model.entry.stall_timeout:
            self._report_hang(lease)

    def _check_request(self, lease: Lease, now: float) -> None:
        if lease.granted_at is None or not (lease.watched or lease.writing):
            return
        worker = None if lease.writing else lease.worker
        if now - max(lease.progress_at, worker.progress_at if worker else 0) < lease.model.entry.stall_timeout:
            return
        if lease.writing:
            lease.end(ApiError(504, "client_stalled", f"The client read nothing for {_timeout(lease)}."))
        else:
            lease.end(ApiError(504, "stalled", f"{lease.model.name!r} made no progress for {_timeout(lease)}."))
            self._report_hang(lease)

    def _report_hang(self, lease: Lease) -> None:
        if lease.worker:
            self._dispatch(Hung(lease.worker.id, f"it made no progress on {lease.label} for {_timeout(lease)}"))


def _timeout(lease: Lease) -> str:
    return f"{format_duration(lease.model.entry.stall_timeout)} (stall_timeout)"
