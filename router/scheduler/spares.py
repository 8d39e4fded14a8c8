"""The owner of spares: workers that wait with their imports done."""

import math

from router.scheduler import events
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Cause, StartSpare, Stop, Warm
from router.scheduler.records import Backoff, Charge, Model, Spare, Table, Worker
from router.scheduler.states import Reason

FIRST_GUESS_BYTES = 150 * 10**6
FIRST_GUESS_FOR_ONE_BYTES = 130 * 10**6
HEAD_START_SECONDS = 10.0
CLOSE_SWAPS_SECONDS = 5.0


class Spares:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self.backoff = Backoff()
        self._sizes: dict[str | None, int] = {}  # the largest measured, by the spare's `only_for`
        self._taken_at = -math.inf
        self._head_start: Worker | None = None  # the next spare waits for this one's first answer
        self._cold_start: Worker | None = None  # or for this one, which had no spare, to be ready

    def expected_bytes(self, only_for: str | None) -> int:
        return self._sizes.get(only_for, FIRST_GUESS_FOR_ONE_BYTES if only_for else FIRST_GUESS_BYTES)

    def head_start_ends_at(self) -> float:
        """Until then, a new spare's imports would compete with a worker's load or first answer."""
        worker = self._head_start or self._cold_start
        if worker is None or worker.is_leaving_for_good:
            return -math.inf
        first = next(iter(worker.work.leases.values()), None) if worker is self._head_start else None
        is_first = math.isinf(worker.ready_at) or (first is not None and first.granted_at <= worker.ready_at)
        return worker.started_at + HEAD_START_SECONDS if is_first else -math.inf

    def hear(self, spare: Spare, event: events.Event) -> None:
        if isinstance(event, events.Warmed):
            spare.is_warm = True
        elif isinstance(event, events.Exited):
            del self._table.spares[spare.id]
        elif isinstance(event, events.Died | events.Hung) and not spare.is_stopping:
            self.backoff = self.backoff.after_failure(self._table.now)
            self.stop(spare, Reason.FAILURE)

    def learn_sizes(self) -> None:
        """Remembering the real size keeps a spare that outgrew its room from being started over and over."""
        for spare in self._table.live_spares():
            if spare.only_for is None or spare.warmed_for <= {spare.only_for}:
                self._sizes[spare.only_for] = max(self.expected_bytes(spare.only_for), spare.charge.measured_bytes)

    def start(self, only_for: str | None) -> None:
        spare = Spare(self._agenda.new_id(), Charge(self.expected_bytes(only_for)), only_for)
        self._table.spares[spare.id] = spare
        self._agenda.commands.append(StartSpare(spare.id, only_for))

    def warm(self, spare: Spare, model: Model) -> None:
        if model.name not in spare.warmed_for:
            spare.warmed_for.add(model.name)
            self._agenda.commands.append(Warm(spare.id, model.name))

    def stop(self, spare: Spare, reason: Reason) -> None:
        spare.is_stopping = True
        self._agenda.commands.append(Stop(spare.id, Cause(reason)))

    def hand_over(self, spare: Spare | None, worker: Worker) -> None:
        """A built-in model has begun to load, in this spare or without one, and gets a head start on the next spare.

        Not when swaps follow each other closely: then the next one would pay more for the wait than this one gains.
        Nor for a prefetch, which must not leave a real request without a spare for longer than it has to.
        """
        was_warm, now = spare is not None and spare.is_warm, self._table.now
        is_lone_swap = now - self._taken_at >= CLOSE_SWAPS_SECONDS
        self._head_start = worker if was_warm and is_lone_swap and not worker.prefetched else None
        self._cold_start = None if spare else worker
        self._taken_at = now
        if spare:
            del self._table.spares[spare.id]
        if was_warm:
            self.backoff = Backoff()  # not at the imports' end, or spares that die just after would never back off
