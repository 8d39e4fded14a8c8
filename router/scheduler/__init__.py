"""The table of workers and the queue of requests, as a pure function of events.

`Scheduler.handle(event, now)` applies one event and returns commands for the pool to carry out. It does no I/O and
reads no clock, so the property tests and the trace simulator run the very code that serves.

An event only records a fact (`core`). Every decision is then made afresh from the table, in one pass: `turns` tends
each model that was touched, `pressure` answers the rest of the machine, and `placement` finds room for those in line.
"""

from router.scheduler.core import Scheduler

__all__ = ["Scheduler"]
