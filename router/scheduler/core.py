"""Events in, commands out. An event goes to the owner of what it changes, and then a plan is made if need be."""

import math
from collections.abc import Callable
from typing import Any

from router.scheduler import events
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Command, Reject, WakeAt
from router.scheduler.forecast import Forecast
from router.scheduler.ledger import Ledger
from router.scheduler.lifecycle import Lifecycle
from router.scheduler.plan import Plan
from router.scheduler.planner import make_plan
from router.scheduler.pressure import Pressure
from router.scheduler.records import Model, Table, Worker
from router.scheduler.requests import Requests
from router.scheduler.spares import Spares
from router.scheduler.states import State


class Scheduler:
    def __init__(self, limits: events.Limits) -> None:
        table = self.table = Table(limits)  # the pool's view reads this and `pressure`
        agenda = self._agenda = Agenda(table)
        self.pressure = Pressure(table, agenda)
        self._requests = Requests(table, agenda)
        self._lifecycle = Lifecycle(table, agenda, self._requests, self.pressure)
        self._ledger = Ledger(table, agenda)
        self._spares = Spares(table, agenda)
        self._forecast = Forecast(table, agenda)
        self._is_contended = False
        self._wake_at = math.inf
        about_model = (events.Fetched, events.Checked, events.Wish, events.Unload)
        about_process = (events.Warmed, events.Ready, events.Wants, events.Rests)
        about_end = (events.Hung, events.Died, events.Exited)
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Arrived: self._arrived,
            events.Left: self._left,
            events.Configured: self._configured,
            events.Sampled: self._sampled,
            events.Shutdown: self._shut_down,
            events.Tick: self._tick,
            **dict.fromkeys(about_model, self._tell_model),
            **dict.fromkeys(about_process + about_end, self._tell_process),
        }

    def handle(self, event: events.Event, now: float) -> list[Command]:
        agenda = self._agenda
        self.table.now = now
        agenda.fire_timers()
        self._handlers[type(event)](event)
        self._review_touched()
        if agenda.replan or self._is_contended:
            self._replan()
        if agenda.next_time < self._wake_at:
            self._wake_at = agenda.next_time
            agenda.commands.append(WakeAt(self._wake_at))
        commands, agenda.commands = agenda.commands, []
        return commands

    def plan(self) -> Plan:
        """What should be done as things stand. Asking changes nothing."""
        return make_plan(self.table, self.pressure, self._spares, self._forecast)

    def _review_touched(self) -> None:
        agenda = self._agenda
        while agenda.touched:
            touched, agenda.touched = agenda.touched, {}
            for model, has_changed in touched.items():
                self._lifecycle.review(model, has_changed)

    def _replan(self) -> None:
        table, agenda = self.table, self._agenda
        self._ledger.give_up_on_late_sheds()
        called_off: list[Model] = []
        while True:
            self._forecast.drop_guess_if_stale()
            plan = self.plan()
            table.blockers, table.draining_since = plan.blockers, plan.draining_since
            if self.pressure.asks_for_eviction:
                self.pressure.note_plan(plan.evicted_for_pressure.worker if plan.evicted_for_pressure else None)
            # Once for each worker, so that the loop is sure to end.
            plan.needless_drains = [model for model in plan.needless_drains if model not in called_off]
            if not plan.has_moves:
                break
            called_off += plan.needless_drains
            self._move(plan)
            self._review_touched()
        agenda.replan, agenda.replan_at, self._is_contended = False, plan.good_until, plan.is_contended
        self._ledger.settle(plan)
        if plan.warm_for and (spares := table.live_spares()):
            self._spares.warm(spares[0], plan.warm_for)

    def _move(self, plan: Plan) -> None:
        lifecycle = self._lifecycle
        for model in plan.checks:
            lifecycle.check(model)
        for model in plan.needless_drains:
            lifecycle.call_off_drain(model)
        for model, cause in plan.drains:
            lifecycle.drain(model, cause)
        for model, cause in plan.stops:
            lifecycle.stop(model, cause)
        for load in plan.loads:
            worker = lifecycle.start(load)
            if load.model.profile.uses_spare:
                self._spares.hand_over(load.spare, worker)
            if load.is_guess:
                self._forecast.drop_guess()
        for model in plan.unfit:
            self._agenda.touch(model)
        for model in plan.dropped_preloads:
            lifecycle.give_up_preload(model)
        for model in plan.put_first:
            self._ledger.put_first(self.table.workers[model])
        for spare, reason in plan.spare_stops:
            self._spares.stop(spare, reason)
        for only_for in plan.spare_starts:
            self._spares.start(only_for)

    def _arrived(self, event: events.Arrived) -> None:
        if refusal := self._requests.refusal(event):
            self._agenda.commands.append(Reject(event.ticket, refusal))
            return
        model = self.table.models[event.model]
        self._lifecycle.note_asked_for(model)
        self._forecast.learn(model, self._requests.admit(event, model))

    def _left(self, event: events.Left) -> None:
        self._requests.leave(event.ticket)

    def _tick(self, _: events.Tick) -> None:
        self._wake_at = math.inf

    def _configured(self, event: events.Configured) -> None:
        table, budget_bytes = self.table, self.table.limits.budget_bytes
        table.limits = event.limits or table.limits
        self._lifecycle.configure(event, is_new_budget=table.limits.budget_bytes != budget_bytes)
        self._touch(*table.pins.values())

    def _sampled(self, event: events.Sampled) -> None:
        self._ledger.measure(event.worker_bytes)
        self._spares.learn_sizes()
        if event.system:
            self.pressure.record(event.system)
        # A pin that had no room beside the others may have some now.
        self._touch(*self.table.workers, *self.table.pins.values())

    def _shut_down(self, event: events.Shutdown) -> None:
        self.table.shutdown_at = self.table.now + event.timeout_seconds
        self._lifecycle.shut_down()
        self._agenda.replan = True

    def _tell_model(self, event: events.Fetched | events.Checked | events.Wish | events.Unload) -> None:
        if (model := self.table.models.get(event.model)) is None:
            return
        match event:
            case events.Fetched():
                self._lifecycle.fetched(model, event)
            case events.Checked():
                self._lifecycle.checked(model, event)
            case events.Wish():
                self._lifecycle.wish(model)
            case events.Unload():
                self._lifecycle.unload(model, event.force)
        self._touch(model)

    def _tell_process(self, event: events.ProcessEvent) -> None:
        if spare := self.table.spares.get(event.worker):
            self._spares.hear(spare, event)
            self._agenda.replan = True
        for model, worker in list(self.table.workers.items()):
            if worker.id == event.worker:
                self._tell_worker(model, worker, event)
                self._touch(model)

    def _tell_worker(self, model: Model, worker: Worker, event: events.ProcessEvent) -> None:
        match event:
            case events.Exited():
                self._lifecycle.exited(model, worker)
            case _ if model.state is State.STOPPING:
                pass  # the report crossed the order to stop
            case events.Wants():
                self._ledger.wants(model, worker, event)
            case events.Rests():
                self._ledger.rests(model, worker, event)
            case events.Ready() if model.state is State.LOADING:
                self._ledger.measure({worker.id: event.measured_bytes})
                self._lifecycle.ready(model, worker)
            case events.Died() | events.Hung():
                self._lifecycle.broke(model, worker, event)

    def _touch(self, *models: Model) -> None:
        for model in models:
            self._agenda.touch(model)
        self._agenda.replan = True
