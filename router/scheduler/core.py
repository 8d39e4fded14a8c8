"""Events in, commands out: record the fact, then make one pass."""

import math

from router.scheduler import admission, events, growth, lifecycle, tending
from router.scheduler.commands import Command, WakeAt
from router.scheduler.events import Limits
from router.scheduler.facts import Facts
from router.scheduler.placement import Placement
from router.scheduler.prefetch import Prefetch
from router.scheduler.pressure import Pressure
from router.scheduler.records import Row
from router.scheduler.spares import Spares
from router.scheduler.table import Table


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.table = Table(limits)  # for the pool's view to read, never to change
        self.pressure = Pressure(self.table)
        self._facts = Facts(self.table, self.pressure)
        self._spares = Spares(self.table, self.pressure)
        self._prefetch = Prefetch(self.table)
        self._contended = False  # any request's arrival or end may change the plan
        self._wake_at = math.inf

    def handle(self, event: events.Event, now: float) -> list[Command]:
        table = self.table
        table.now = now
        self._facts.record(event)
        self._make_pass()
        if type(event) is events.Tick:
            self._wake_at = math.inf
        if table.next_timer < self._wake_at:
            self._wake_at = table.next_timer
            table.commands.append(WakeAt(self._wake_at))
        commands, table.commands = table.commands, []
        return commands

    def _make_pass(self) -> None:
        table = self.table
        table.fire_timers()
        if table.arrival:
            arrival, table.arrival = table.arrival, None
            if ticket := admission.admit(table, arrival):
                self._prefetch.learn(ticket)
        self._tend_touched()
        if not (table.replan or self._contended):
            return
        self._spares.review()
        self.pressure.relieve()
        self._tend_touched()
        # A plan's own moves may change what is best, so it is made again until nothing moves.
        table.replan = True
        called_off: set[Row] = set()
        while table.replan:
            table.replan, table.replan_at = False, math.inf
            placement = Placement(table, self.pressure, self._spares, self._prefetch, called_off)
            self._contended = placement.run()
            self._tend_touched()
        growth.tell_workers(table, placement.plan)

    def _tend_touched(self) -> None:
        table = self.table
        while table.touched:
            touched, table.touched = table.touched, {}
            for row, has_changed in touched.items():
                if has_changed:
                    lifecycle.advance(table, row)
                tending.tend(table, row)
