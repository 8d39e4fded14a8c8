"""The owner of each model's state, and of its worker from start to exit."""

import math

from router.scheduler import events, refusals
from router.scheduler.agenda import Agenda
from router.scheduler.commands import Cause, Changed, Check, Cut, Fetch, Guessed, Refusal, Start, Stop
from router.scheduler.events import Profile
from router.scheduler.ledger import OVERSHOOT_SHARE
from router.scheduler.plan import Load
from router.scheduler.pressure import Pressure
from router.scheduler.records import Backoff, Charge, Departure, Intent, Model, Purpose, Table, Work, Worker
from router.scheduler.requests import Requests
from router.scheduler.states import TRANSITIONS, IllegalTransition, Reason, State
from router.units import format_duration, format_size

# A worker that lasted this long wasn't part of a crash loop.
STABLE_SECONDS = 60.0
_WITHOUT_A_WORKER_TO_COME = (State.UNLOADED, State.FAILED, State.STOPPING)


class Lifecycle:
    def __init__(self, table: Table, agenda: Agenda, requests: Requests, pressure: Pressure) -> None:
        self._table, self._agenda, self._requests, self._pressure = table, agenda, requests, pressure

    # What the registry, the operator and the pool say

    def configure(self, event: events.Configured, is_new_budget: bool) -> None:
        table = self._table
        if is_new_budget:
            for model in table.models.values():
                if model.oversize_bytes:
                    self._forgive(model)
        for model in filter(None, map(table.models.get, event.removed)):
            model.removed = True
            table.pins.pop(model.name, None)
            self._agenda.touch(model)
        for profile in sorted(event.profiles, key=lambda profile: not profile.pinned):
            self._register(profile)

    def note_asked_for(self, model: Model) -> None:
        """A request or a wish undoes an operator's unload, and proves a guess right."""
        table = self._table
        if model.intent is Intent.ONLY_IF_ASKED:
            model.intent = Intent.NONE
        is_unpinned = model.profile.pinned and model.name not in table.pins and table.shutdown_at is None
        if is_unpinned and not refusals.can_never_fit(table, model):
            table.pins[model.name] = model
        self._settle_guess(model, used=True)

    def wish(self, model: Model) -> None:
        if not model.removed and self._table.shutdown_at is None:
            self.note_asked_for(model)
            model.intent = Intent.WISH

    def unload(self, model: Model, force: bool) -> None:
        self._table.pins.pop(model.name, None)
        model.intent = Intent.ONLY_IF_ASKED
        if force:
            refusal = refusals.unloaded_by_force(model)
            self._refuse_all(model, refusal)
            self.stop(model, Cause(Reason.MANUAL, "by force"), cut=refusal, at_once=True)
        self.drain(model, Cause(Reason.MANUAL), final=True)

    def fetched(self, model: Model, event: events.Fetched) -> None:
        self._requests.note_headway(model)
        model.checked_at = -math.inf if event.error else self._table.now
        if event.error:
            self._fail_start(model, Refusal(event.status, event.code, event.error))
        self._show_no_worker(model)

    def checked(self, model: Model, event: events.Checked) -> None:
        model.check_began_at, model.checked_at = None, -math.inf if event.error else self._table.now
        if event.error and model.waiter:
            self._fail_start(model, Refusal(502, "load_failed", event.error))
        elif event.error and model.intent is Intent.NONE:
            model.intent = Intent.ONLY_IF_ASKED  # the check was for a prefetch

    def ready(self, model: Model, worker: Worker) -> None:
        table, measured_bytes = self._table, worker.charge.measured_bytes
        worker.ready_at = table.now
        if refusal := refusals.can_never_fit(table, model, measured_bytes):
            model.oversize_bytes, model.error = measured_bytes, refusal.message
            self._refuse_all(model, refusal)
            self.stop(model, Cause(Reason.LIMIT, refusal.message))
            return
        model.error = None
        self._requests.note_use(worker)
        self._requests.note_headway(model)
        self._move(model, State.READY)
        # The first of those who waited are served whatever comes next, so that no load is in vain.
        self._requests.serve(model, worker)
        if worker.departure:
            self._move(model, State.DRAINING)

    def broke(self, model: Model, worker: Worker, event: events.Died | events.Hung) -> None:
        cause, is_dead = Cause(Reason.FAILURE, event.cause), isinstance(event, events.Died)
        if model.state is not State.LOADING:
            worker.is_broken = True
            self._replace(model, worker, cause)
            if is_dead:
                self.stop(model, cause)
        elif is_dead:
            self._fail_load(model, worker, event.cause)

    def exited(self, model: Model, worker: Worker) -> None:
        assert worker.departure
        model.worker = None
        del self._table.workers[model]
        went_wrong = worker.departure.cause.reason in (Reason.FAILURE, Reason.LIMIT)
        if not went_wrong and model.backoff.until <= self._table.now:
            model.backoff, model.error = Backoff(), None
        self._show_no_worker(model)

    def shut_down(self) -> None:
        """From now on a model is loaded only for the requests that wait for it."""
        self._table.pins.clear()
        for model in self._table.models.values():
            self._agenda.touch(model)

    # What follows from that, and from the time

    def review(self, model: Model, has_changed: bool) -> None:
        """`has_changed` is False if only its requests have, which spares each request most of these checks."""
        table = self._table
        if has_changed:
            self._follow_changes(model)
        worker = model.worker
        if worker and model.state is State.READY and model.queue:
            self._requests.serve(model, worker)
        if model.queue and model.state not in (State.DOWNLOADING, State.LOADING):
            self._requests.time_out(model)
        if table.shutdown_at is not None:
            self._wind_down(model, table.shutdown_at)
        if worker and model.state is State.READY and not worker.work.leases:
            if not self._agenda.awaits(model, worker.work.last_used_at + model.idle_ttl_seconds):
                self.stop(model, Cause(Reason.IDLE))
        elif worker and model.state is State.DRAINING:
            self._follow_drain(model, worker)
        if model.state in _WITHOUT_A_WORKER_TO_COME:
            self._requests.stand_in_line(model, self._prepare_load(model))
            is_done_with = model.removed and model.worker is None and model.check_began_at is None
            if is_done_with and table.models.get(model.name) is model:
                del table.models[model.name]

    def _follow_changes(self, model: Model) -> None:
        worker = model.worker
        if model.removed:
            self._refuse_all(model, refusals.removed(model.name))
            self._retire(model, Cause(Reason.RELOAD, "as it left the registry"))
        elif worker and worker.revision != model.profile.revision:
            self._retire(model, Cause(Reason.RELOAD, "as its entry changed"))
        if worker is None:
            if model.state is not State.DOWNLOADING:
                self._show_no_worker(model)
        elif model.state is State.LOADING:
            self._follow_load(model, worker)
        elif model.state is not State.STOPPING:
            self._enforce_limit(model, worker)
            if model.state is State.READY and model.intent in (Intent.WISH, Intent.PRELOAD):
                model.intent = Intent.NONE
                self._requests.note_use(worker)

    def _follow_load(self, model: Model, worker: Worker) -> None:
        timeout = model.profile.load_timeout_seconds
        if worker.departure and not model.queue:
            self.stop(model, worker.departure.cause)
        elif not self._agenda.awaits(model, worker.started_at + timeout):
            self._fail_load(model, worker, f"it wasn't ready within load_timeout ({format_duration(timeout)}).")

    def _enforce_limit(self, model: Model, worker: Worker) -> None:
        charge, limit, budget = worker.charge, model.profile.limit_bytes, self._table.limits.budget_bytes
        tolerated = min(limit, budget)
        if charge.growth:
            # Its estimate may be off, and a reload may have lowered a limit since its grant. A rest mends both.
            granted = charge.allowed_bytes if charge.allowed_bytes > charge.lasting_bytes else 0
            tolerated = max(granted, min(limit, budget * (1 + OVERSHOOT_SHARE)))
        if charge.measured_bytes - charge.cached_bytes > tolerated:
            which = (
                f"{'its memory_limit' if limit <= budget else 'the whole budget'} of {format_size(min(limit, budget))}"
            )
            detail = f"as it grew to {format_size(charge.measured_bytes)}, past {which}"
            self._replace(model, worker, Cause(Reason.LIMIT, detail))

    def _follow_drain(self, model: Model, worker: Worker) -> None:
        departure = worker.departure
        assert departure
        if not worker.work.leases:
            # A drain for room is ended by the planner, which knows whether the room is still wanted.
            if departure.final:
                self.stop(model, departure.cause)
        elif departure.final or model.name not in self._table.pins:  # a pin drains only to give back its growth
            deadline = max(departure.since, worker.ready_at) + model.profile.drain_timeout_seconds
            if not self._agenda.awaits(model, deadline):
                self.stop(model, departure.cause, cut=refusals.drain_timed_out(model))

    def _wind_down(self, model: Model, deadline: float) -> None:
        """In a shutdown, a model serves its queue until the deadline. A download would outlast that."""
        cause, is_over = Cause(Reason.SHUTDOWN), not self._agenda.awaits(model, deadline)
        if is_over or not (model.queue and model.profile.fetched):
            self._refuse_all(model, refusals.SHUTTING_DOWN)
            if is_over and model.worker and model.worker.work.leases:
                self.stop(model, cause, cut=refusals.SHUTTING_DOWN, at_once=True)
            self._retire(model, cause)

    def _prepare_load(self, model: Model) -> Purpose | None:
        """Returns why the model needs room now, if it does. One that lacks its files is sent to fetch them first."""
        if model.queue or model.intent is Intent.WISH or model.name in self._table.pins:
            purpose = Purpose.LOAD
        elif model.intent is Intent.PRELOAD:
            purpose = Purpose.PRELOAD
        else:
            return None
        if refusal := refusals.can_never_fit(self._table, model):
            self._refuse_all(model, refusal)
        elif not self._agenda.awaits(model, model.backoff.until):
            if model.profile.fetched:
                return purpose
            if model.worker is None:
                self._agenda.commands.append(Fetch(model.name))
                self._move(model, State.DOWNLOADING)
        return None

    # What a plan asks for

    def check(self, model: Model) -> None:
        model.check_began_at = self._table.now
        self._agenda.commands.append(Check(model.name))

    def give_up_preload(self, model: Model) -> None:
        model.intent = Intent.NONE
        self._agenda.touch(model)

    def start(self, load: Load) -> Worker:
        model, spare, now = load.model, load.spare, self._table.now
        worker_id = spare.id if spare else self._agenda.new_id()
        charge = Charge(load.size_bytes, spare.charge.measured_bytes if spare else 0)
        worker = Worker(worker_id, model.profile.revision, now, charge, Work(now), load.is_guess)
        model.worker = self._table.workers[model] = worker
        if model.intent is Intent.PRELOAD:
            model.intent = Intent.NONE
        self._requests.note_load(model)
        self._agenda.commands.append(Start(worker_id, model.name, load.size_bytes, load.is_guess))
        self._move(model, State.LOADING)
        return worker

    def drain(self, model: Model, cause: Cause, final: bool = False) -> None:
        """The worker takes no more requests. A worker that is still loading does so once it has taken the first."""
        worker = model.worker
        if worker is None or model.state is State.STOPPING:
            return
        if model.state is State.READY:
            self._move(model, State.DRAINING)
        if worker.departure is None or (final and not worker.departure.final):
            worker.departure = Departure(cause, worker.departure.since if worker.departure else self._table.now, final)
            self._agenda.replan = True

    def call_off_drain(self, model: Model) -> None:
        self._table.workers[model].departure = None
        self._move(model, State.READY)

    def stop(self, model: Model, cause: Cause, cut: Refusal | None = None, at_once: bool = False) -> None:
        """`cut` ends the requests that it still runs. `at_once` leaves it no time to save its prompts."""
        worker, now = model.worker, self._table.now
        if worker is None or model.state is State.STOPPING:
            return
        if cut:
            self._agenda.commands += [Cut(ticket, cut) for ticket in worker.work.leases]
        has_prompts = model.state is not State.LOADING and not worker.prefetched
        saves = has_prompts and not (worker.is_broken or at_once or self._pressure.is_critical)
        if worker.departure and worker.departure.final and cause.reason not in (Reason.FAILURE, Reason.MANUAL):
            cause = worker.departure.cause  # it was leaving already, so the first reason is the true one
        worker.departure = Departure(cause, now, final=True)
        if cause.reason in (Reason.CAPACITY, Reason.BUDGET):
            self._table.last_evicted = model
        self._settle_guess(model, used=False)
        self._agenda.commands.append(Stop(worker.id, cause, now - worker.work.last_used_at, saves))
        self._move(model, State.STOPPING)

    # Steps that several of those share

    def _register(self, profile: Profile) -> None:
        table = self._table
        model = table.models.get(profile.name)
        old = model.profile if model and not model.removed else None
        model = model or table.models.setdefault(profile.name, Model(profile.name, profile))
        model.profile, model.removed = profile, False
        renewed = old is None or old.revision != profile.revision
        if renewed or (old and _stated_sizes(old) != _stated_sizes(profile)):
            self._forgive(model)
        if not profile.pinned:
            table.pins.pop(model.name, None)
        elif table.shutdown_at is None and (renewed or not (old and old.pinned)):
            table.pins[model.name] = model
        if profile.preload and (renewed or not (old and old.preload)) and model.intent is not Intent.WISH:
            model.intent = Intent.PRELOAD
        self._agenda.touch(model)

    def _move(self, model: Model, state: State) -> None:
        if state not in TRANSITIONS[model.state]:
            raise IllegalTransition(f"{model.name}: {model.state} to {state}")
        model.state = state
        self._agenda.commands.append(Changed(model.name, state))
        self._agenda.touch(model)
        self._agenda.replan = True

    def _show_no_worker(self, model: Model) -> None:
        """A model with no worker and no download has failed if its error still stands."""
        state = State.FAILED if model.error else State.UNLOADED
        if model.state is not state:
            self._move(model, state)

    def _retire(self, model: Model, cause: Cause) -> None:
        """The worker is to take no request at all from now on."""
        if model.state is State.LOADING:
            self.stop(model, cause)
        else:
            self.drain(model, cause, final=True)

    def _replace(self, model: Model, worker: Worker, cause: Cause) -> None:
        """Drain a worker that went wrong after it had started. Its waiters wait out the backoff."""
        if worker.is_leaving_for_good:
            return
        if worker.prefetched:
            model.intent = Intent.ONLY_IF_ASKED
        else:
            earlier = Backoff() if self._table.now - worker.started_at >= STABLE_SECONDS else model.backoff
            model.backoff = earlier.after_failure(self._table.now)
        model.error = cause.detail
        self.drain(model, cause, final=True)

    def _fail_load(self, model: Model, worker: Worker, trouble: str) -> None:
        refusal = refusals.failed_to_start(model, trouble)
        if worker.prefetched:
            model.intent, model.error = Intent.ONLY_IF_ASKED, refusal.message  # a backoff would delay a real request
        else:
            self._fail_start(model, refusal)
        self.stop(model, Cause(Reason.FAILURE, refusal.message))

    def _fail_start(self, model: Model, refusal: Refusal) -> None:
        model.backoff, model.error = model.backoff.after_failure(self._table.now, refuses=True), refusal.message
        self._refuse_all(model, refusal)

    def _refuse_all(self, model: Model, refusal: Refusal) -> None:
        """Turn away all who wait for this model, a preload or a wish among them."""
        if model.intent in (Intent.PRELOAD, Intent.WISH):
            model.intent = Intent.NONE
        self._requests.reject_all(model, refusal)

    def _forgive(self, model: Model) -> None:
        """Forget what went wrong with a model, since what caused it has changed."""
        model.backoff, model.error, model.oversize_bytes = Backoff(), None, 0
        self._agenda.touch(model)

    def _settle_guess(self, model: Model, used: bool) -> None:
        if model.worker and model.worker.prefetched:
            model.worker.prefetched = False
            self._agenda.commands.append(Guessed(model.name, used))
            self._agenda.replan = True


def _stated_sizes(profile: Profile) -> tuple[float, int | None]:
    return profile.limit_bytes, profile.expected_bytes if profile.declared else None
