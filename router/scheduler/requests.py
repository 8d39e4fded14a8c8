"""The owner of requests: who may wait, who gets a lease next, and in which order models wait to load."""

import dataclasses
import math
from bisect import bisect_left, insort
from operator import attrgetter

from router.scheduler import refusals
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Grant, Refusal, Reject
from router.scheduler.events import Arrived
from router.scheduler.queue import Ticket
from router.scheduler.records import Model, Purpose, Table, Waiter, Worker
from router.scheduler.states import PRIORITIES, Priority, State

_ORDER = attrgetter("order")


class Requests:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self._joined = 0

    def refusal(self, arrival: Arrived) -> Refusal | None:
        """Why it may not wait, if it may not."""
        table, model = self._table, self._table.models.get(arrival.model)
        was_admitted = arrival.waited_seconds > 0
        if table.shutdown_at is not None and not was_admitted:
            return refusals.SHUTTING_DOWN
        if model is None or model.removed:
            return refusals.removed(arrival.model)
        if model.backoff.refuses and model.backoff.until > table.now:
            return refusals.backing_off(model, table.now)
        profile, is_ready = model.profile, model.state is State.READY
        if len(model.queue) < profile.max_queue or was_admitted or (arrival.uncapped and is_ready):
            return None
        # Lower work doesn't count, or a batch that fills the queue would shut out the person who is waiting.
        priority = PRIORITIES[arrival.priority or profile.priority]
        ahead = sum(model.queue.count(each) for each in Priority if each <= priority)
        # Even with no queue allowed, those that can run at once, or right after the load, are let in.
        running = len(model.worker.work.leases) if model.worker and is_ready else 0
        can_run = not ahead and running < profile.max_concurrency
        return None if ahead < profile.max_queue or can_run else refusals.queue_full(model)

    def admit(self, arrival: Arrived, model: Model) -> Ticket:
        priority = PRIORITIES[arrival.priority or model.profile.priority]
        arrived_at = self._table.now - arrival.waited_seconds
        ticket = Ticket(arrival.ticket, arrival.label, priority, arrival.key, arrived_at, arrival.keep_alive_seconds)
        ticket.request_id = arrival.request_id
        self._table.tickets[ticket.id] = ticket, model
        worker = model.worker if model.state is State.READY else None
        # With nobody waiting and more than one place free, the queue has nothing to decide.
        places = model.profile.max_concurrency
        if worker and (arrival.uncapped or (not model.queue and len(worker.work.leases) + 1 < places)):
            self._grant(ticket, worker)
        else:
            model.queue.add(ticket)
            self._agenda.touched.setdefault(model, False)
        return ticket

    def leave(self, ticket_id: int) -> None:
        if found := self._table.tickets.pop(ticket_id, None):
            ticket, model = found
            if model.worker and (work := model.worker.work).leases.pop(ticket_id, None):
                work.running[ticket.priority] -= 1
                work.last_used_at = work.last_ended_at[ticket.priority] = self._table.now
            else:
                model.queue.remove(ticket)
            self._agenda.touched.setdefault(model, model.state is State.LOADING)

    def serve(self, model: Model, worker: Worker) -> None:
        now = self._table.now
        while model.queue and len(worker.work.leases) < model.profile.max_concurrency:
            lowest = Priority.NORMAL if self._keep_place_from_low(model, worker) else Priority.LOW
            if (ticket := model.queue.take(now, model.ageing_step_seconds, lowest)) is None:
                break
            model.headway_at = now
            self._grant(ticket, worker)

    def note_use(self, worker: Worker) -> None:
        """Its idle time counts from now."""
        worker.work.last_used_at = self._table.now

    def note_headway(self, model: Model) -> None:
        model.headway_at = self._table.now

    def time_out(self, model: Model) -> None:
        """Turn away those who have seen no headway for `queue_timeout`."""
        table, timeout = self._table, model.profile.queue_timeout_seconds
        while ticket := model.queue.oldest():
            if self._agenda.awaits(model, max(ticket.arrived_at, model.headway_at) + timeout):
                return
            self._reject(model, ticket, refusals.queue_timed_out(table, model))
            # The drain that this request caused led nowhere, so it is called off and `fair_wait` starts again. That
            # happens once in each timeout at most, or a run of expiring requests would never let a drain finish.
            if (waiter := model.waiter) and waiter.fair_wait_from + timeout <= table.now:
                self._place(model, dataclasses.replace(waiter, fair_wait_from=table.now))

    def reject_all(self, model: Model, refusal: Refusal) -> None:
        for ticket in list(model.queue):
            self._reject(model, ticket, refusal)

    def stand_in_line(self, model: Model, purpose: Purpose | None) -> None:
        """A model stands where its highest request does. With no purpose, it leaves the line."""
        waiter, now = model.waiter, self._table.now
        if purpose is None:
            if waiter:
                self._place(model, None)
            return
        priority = model.queue.highest()
        if priority is None:
            priority = PRIORITIES[model.profile.priority]
        if waiter is None or waiter.purpose is not purpose:
            oldest = model.queue.oldest()
            self._joined += 1
            since, serial = now, self._joined
            fair_wait_from = max(oldest.arrived_at, model.headway_at) if oldest else now
        elif waiter.priority is not priority:
            since, serial, fair_wait_from = waiter.since, waiter.order[1], waiter.fair_wait_from
        else:
            return
        place = math.inf if purpose is Purpose.PRELOAD else model.place_in_line(priority, since)
        self._place(model, Waiter(model, purpose, priority, since, fair_wait_from, (place, serial)))

    def note_load(self, model: Model) -> None:
        """Its load has begun, which is headway for all behind it in the line."""
        if model.waiter:
            line, now = self._table.line, self._table.now
            for behind in line[bisect_left(line, model.waiter.order, key=_ORDER) :]:
                behind.model.headway_at = now
            self._place(model, None)

    def _place(self, model: Model, waiter: Waiter | None) -> None:
        line = self._table.line
        if model.waiter:
            del line[bisect_left(line, model.waiter.order, key=_ORDER)]
        if waiter:
            insort(line, waiter, key=_ORDER)
        model.waiter, self._agenda.replan = waiter, True

    def _keep_place_from_low(self, model: Model, worker: Worker) -> bool:
        """Low work leaves the last place free. Once it has aged it may take that too, but it never holds them all."""
        work = worker.work
        is_last_place = len(work.leases) + 1 >= model.profile.max_concurrency > 1
        if not is_last_place or (oldest := model.queue.oldest(Priority.LOW)) is None:
            return False
        is_all_low = work.running[Priority.LOW] == len(work.leases)
        return is_all_low or self._agenda.awaits(model, oldest.arrived_at + model.ageing_step_seconds)

    def _grant(self, ticket: Ticket, worker: Worker) -> None:
        work = worker.work
        work.leases[ticket.id] = ticket
        work.running[ticket.priority] += 1
        ticket.granted_at = work.last_used_at = self._table.now
        if ticket.keep_alive_seconds is not None:
            work.keep_alive_seconds = ticket.keep_alive_seconds
        self._agenda.commands.append(Grant(ticket.id, worker.id))

    def _reject(self, model: Model, ticket: Ticket, refusal: Refusal) -> None:
        model.queue.remove(ticket)
        del self._table.tickets[ticket.id]
        self._agenda.commands.append(Reject(ticket.id, refusal))
