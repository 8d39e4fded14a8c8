"""The owner of what past requests say of future ones: how likely a model is to be wanted again, and which is next."""

from dataclasses import dataclass, field

from router.scheduler.agenda import Agenda
from router.scheduler.queue import Ticket
from router.scheduler.records import Intent, Model, Purpose, Table, Waiter
from router.scheduler.states import Priority, State

HALF_LIFE_VISITS = 50
SOON_VISITS = 3
_LONGEST_GAP = 39
_OLDEST_AGE = 30  # older ones look alike, as too few return to tell them apart
_GAP_DECAY = 0.99

# A model is expected after another once it has followed it this many times in a row.
REPEATS = 2
# Chance makes patterns too. So a client's expectations are scored, and acted on only while enough come true.
FIRST_ACCURACY, ACCURACY_WEIGHT = 0.8, 0.1
ACCURACY_TO_LOAD, ACCURACY_TO_EVICT = 0.5, 0.7
# A guess that has found no room lapses this long after the work that prompted it.
GUESS_SECONDS = 10.0
LONGEST_FORECAST = 8


class Demand:
    """How likely a model is to be wanted again soon.

    Time is counted in visits, a visit being a run of requests for one model. A visit costs one load at most, and a
    quiet night should forget nothing. Popularity alone serves independent requests well, but in a pipeline it keeps
    yesterday's favourite and evicts the next stage. So it is weighted by how often models that were away as long came
    back soon.
    """

    def __init__(self) -> None:
        self._visit = 0
        self._gaps = [0.0] * (_LONGEST_GAP + 1)  # how often a model came back after this many visits

    def count(self, model: Model) -> None:
        if model.visits and model.last_visit == self._visit:
            return
        self._visit += 1
        self._gaps = [count * _GAP_DECAY for count in self._gaps]
        self._gaps[min(self._visit - model.last_visit, _LONGEST_GAP) if model.visits else _LONGEST_GAP] += 1
        model.visits, model.last_visit = self._popularity(model) + 1, self._visit

    def estimate(self, model: Model) -> float:
        later = self._gaps[min(self._visit - model.last_visit, _OLDEST_AGE) + 1 :]
        chance_soon = (sum(later[:SOON_VISITS]) + 0.5) / (sum(later) + 2)  # one in four, until there is evidence
        return self._popularity(model) * chance_soon

    def _popularity(self, model: Model) -> float:
        return float(model.visits * 0.5 ** ((self._visit - model.last_visit) / HALF_LIFE_VISITS))


@dataclass(slots=True)
class History:
    """The models that one client, meaning a key at a priority, has asked for."""

    present: str
    followers: dict[str, tuple[str, int]] = field(default_factory=dict)  # what came next, and how often in a row
    accuracy: float = FIRST_ACCURACY

    def expected_after(self, name: str) -> str | None:
        follower, times = self.followers.get(name, (None, 0))
        return follower if times >= REPEATS else None

    def move_on(self, name: str) -> None:
        if expected := self.expected_after(self.present):
            self.accuracy += ACCURACY_WEIGHT * ((expected == name) - self.accuracy)
        follower, times = self.followers.get(self.present, (None, 0))
        self.followers[self.present] = name, times + 1 if follower == name else 1
        self.present = name

    def ahead(self) -> list[str]:
        """The present model, and those expected after it."""
        names = [self.present]
        while len(names) < LONGEST_FORECAST and (name := self.expected_after(names[-1])) and name not in names:
            names.append(name)
        return names


@dataclass(frozen=True)
class Guess:
    waiter: Waiter
    after: Model
    history: History


class Forecast:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self.demand = Demand()
        self._histories: dict[tuple[str, Priority], History] = {}
        self._guess: Guess | None = None  # one at a time, and acted on once at most

    def learn(self, model: Model, ticket: Ticket) -> None:
        self.demand.count(model)
        table, client = self._table, (ticket.key, ticket.priority)
        history = self._histories.get(client)
        if (history and history.present == model.name) or table.limits.prefetch == "off":
            return
        if not model.profile.fetched:
            return  # the name may be made up
        if history is None:
            self._histories[client] = History(model.name)
            return
        history.move_on(model.name)
        name = history.expected_after(model.name)
        expected, self._guess = table.models.get(name) if name else None, None
        if expected and history.accuracy >= ACCURACY_TO_LOAD:
            self._guess = Guess(
                Waiter(expected, Purpose.PREFETCH, ticket.priority, table.now, table.now), model, history
            )
            self._agenda.replan |= expected.worker is None

    def drop_guess(self) -> None:
        self._guess = None

    def drop_guess_if_stale(self) -> None:
        table, guess = self._table, self._guess
        if guess is None:
            return
        work = guess.after.worker.work if guess.after.worker else None
        is_recent = guess.after.queue or (work and (work.leases or table.now < work.last_used_at + GUESS_SECONDS))
        is_allowed = table.limits.prefetch != "off" and table.shutdown_at is None
        if not (is_recent and is_allowed and _may_guess(guess.waiter.model)):
            self._guess = None

    def guess(self) -> Waiter | None:
        """The model to prefetch, if no load that somebody asked for would be slowed by it."""
        table, guess = self._table, self._guess
        # A model that is still resident may yet be evicted for the present one, so its guess waits.
        if guess is None or table.line or guess.waiter.model.worker:
            return None
        is_loading = any(model.state is State.LOADING and not each.prefetched for model, each in table.workers.items())
        return None if is_loading else guess.waiter

    def likeliest(self) -> Model | None:
        """The model that the next load will probably be for. On a tight budget, that is the one that just left."""
        models = (self._guess.waiter.model if self._guess else None, self._table.last_evicted)
        return next((model for model in models if model and model.worker is None and _may_guess(model)), None)

    def wanted_after_guess(self, resident: list[Model]) -> list[Model]:
        """Those of these that will be wanted later than the guess, the latest first. None, if the guess is unsure."""
        assert self._guess
        if self._guess.history.accuracy < ACCURACY_TO_EVICT:
            return []
        ahead, workers = self._guess.history.ahead(), self._table.workers
        # The present model may be asked for again, and other clients' next steps are wanted as soon as this one's.
        kept = {ahead[0], *(history.expected_after(history.present) for history in self._histories.values())}
        steps = {name: index for index, name in enumerate(ahead)}
        later = (model for model in resident if model.name not in kept)
        return sorted(
            later, key=lambda each: (-steps.get(each.name, LONGEST_FORECAST), workers[each].work.last_used_at)
        )


def _may_guess(model: Model) -> bool:
    profile = model.profile
    is_known = profile.fetched and profile.expected_bytes is not None
    return is_known and not (model.removed or model.error or profile.pinned) and model.intent is Intent.NONE
