"""Who runs and who goes, as a pure function of events.

`Scheduler.handle(event, now)` takes one event and returns commands for the pool to carry out. It does no I/O and reads
no clock, so the state machine and the simulator run the very code that serves.

The state is in `records`. Each piece of it has one owner, which alone changes it:

    requests    each model's `queue`, the leases, and the line of models that wait to load
    lifecycle   each model's state, and its worker from start to exit
    ledger      what each process is charged, and what it has asked for
    spares      the workers that have no model yet
    pressure    what other programs leave of the machine's memory
    forecast    which models will be asked for

The `planner` only reads them. It finds room for each waiter, by the rules in `victims` and `policies`, and `leftovers`
shares what remains among spares and caches. The result is a `plan`, which `core` hands to the owners. Start at `core`.
"""

from router.scheduler.core import Scheduler

__all__ = ["Scheduler"]
