"""What the owners leave for the core: commands to return, and what is to be looked at, now or later."""

import heapq
import math

from router.scheduler.commands import Command
from router.scheduler.records import Model, Table


class Agenda:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.commands: list[Command] = []
        self.touched: dict[Model, bool] = {}  # with whether more than its requests have changed
        self.replan = False
        self.replan_at = math.inf
        self._last_id = 0
        self._timers: list[tuple[float, str]] = []

    @property
    def next_time(self) -> float:
        return min(self.replan_at, self._timers[0][0]) if self._timers else self.replan_at

    def new_id(self) -> int:
        """For a process."""
        self._last_id += 1
        return self._last_id

    def touch(self, model: Model) -> None:
        self.touched[model] = True

    def awaits(self, model: Model, time: float) -> bool:
        """Have the model looked at again at `time`. Returns False if that time has come."""
        if time <= self._table.now:
            return False
        # A later time needs no timer of its own, so a busy model adds none for each request.
        if time < model.wake_at:
            model.wake_at = time
            heapq.heappush(self._timers, (time, model.name))
        return True

    def fire_timers(self) -> None:
        table = self._table
        while self._timers and self._timers[0][0] <= table.now:
            time, name = heapq.heappop(self._timers)
            if (model := table.models.get(name)) and model.wake_at == time:
                model.wake_at = math.inf
                self.touch(model)
        if self.replan_at <= table.now:
            self.replan = True
