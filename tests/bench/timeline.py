"""The real scheduler against a simulated clock, on which loads, exits and requests take their time."""

import heapq
import itertools
import math

from router.scheduler import events
from tests.support.world import World

EXIT_SECONDS = 0.05


class Timeline(World):
    def __init__(self, *profiles, **limits):
        self._agenda, self._serials = [], itertools.count()
        self._work = {}  # ticket -> how long it runs, and what to do after it
        self.waits = {}  # ticket -> seconds from its arrival to its lease
        self.loading_seconds = 0.0
        super().__init__(*profiles, **limits)

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._serials), action))

    def request(self, model, seconds, then=None, **fields):
        self._work[self.tickets + 1] = seconds, then
        return self.ask(model, **fields)

    def follow(self, steps, **fields):
        """One client's requests, each (pause before it, model, seconds of work), one after another.

        Returns a list that fills with their tickets.
        """
        steps, tickets = iter(steps), []

        def go_on():
            if step := next(steps, None):
                pause, model, seconds = step
                self.after(pause, lambda: tickets.append(self.request(model, seconds, go_on, **fields)))

        go_on()
        return tickets

    def play(self, until=lambda: False):
        while (self._agenda or self.waiting) and not until():
            due = self._agenda[0][0] if self._agenda else self.wake_at
            if self.wake_at <= due:
                assert self.wake_at < math.inf, "requests wait, and nothing is left to happen"
                self.now, self.wake_at = max(self.now, self.wake_at), math.inf
                self.send(events.Tick())
            else:
                self.now, _, action = heapq.heappop(self._agenda)
                action()

    def _on_start(self, command, event):
        super()._on_start(command, event)
        process, seconds = self.processes[command.worker], self.profiles[command.model].load_seconds
        self.loading_seconds += seconds
        self.after(seconds, lambda: process.stop or self.ready(process.model))

    def _on_stop(self, command, event):
        super()._on_stop(command, event)
        self.after(EXIT_SECONDS, lambda: self.exit(self.processes[command.worker]))

    def _on_grant(self, command, event):
        super()._on_grant(command, event)
        self.waits[command.ticket] = self.now - self.arrivals[command.ticket][0]
        seconds, then = self._work.pop(command.ticket)

        def end():
            self.leave(command.ticket)
            if then:
                then()

        self.after(seconds, end)
