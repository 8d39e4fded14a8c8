"""The table of workers and the queues of requests, as a pure function of events.

`Scheduler.handle(event, now)` applies one event and returns commands for the pool to carry out. It does no I/O and
reads no clock, so the property tests and the trace simulator run the very code that serves.

An event only records a fact in the table (`facts`). One pass (`core`) then makes every decision afresh:

    admission   lets a new request into its model's `queue`, or refuses it
    lifecycle   moves each model that was touched through its states
    tending     serves that model's queue, keeps its deadlines, and puts it in the `line` if it needs room
    pressure    answers other programs' use of memory
    placement   walks the line and finds `room` for each waiter: a load, a worker's `growth`, or a `prefetch`

To get room, a waiter consults these in turn:

    victims     the one test of whether it may evict a worker; `policies` choose among those that it may
    patience    how long it lets busy victims go on before they drain
    checks      whether its own model can still load, before anything is drained or stopped for it

What is left over goes to `spares`. Start reading at `records`, which has a `Row` for each model, and `core`.
"""

from router.scheduler.core import Scheduler

__all__ = ["Scheduler"]
