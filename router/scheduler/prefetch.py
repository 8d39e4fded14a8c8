"""Which model will be asked for next. Each client, meaning a key at a priority, is followed on its own."""

from dataclasses import dataclass, field

from router.scheduler import victims
from router.scheduler.policies.base import Need, take_in_order
from router.scheduler.queue import Ticket
from router.scheduler.records import Intent, Purpose, Row, Waiter
from router.scheduler.room import Plan
from router.scheduler.states import Priority, State
from router.scheduler.table import Table

# A model is expected after another once it has followed it this many times in a row.
REPEATS = 2
# Chance makes patterns too. So a client's expectations are scored, and acted on only while enough come true.
FIRST_ACCURACY, ACCURACY_WEIGHT = 0.8, 0.1
ACCURACY_TO_LOAD, ACCURACY_TO_EVICT = 0.5, 0.7
# A guess that has found no room lapses this long after the work that prompted it.
GUESS_SECONDS = 10.0
LONGEST_FORECAST = 8


@dataclass(slots=True)
class Trail:
    """The models that one client has asked for."""

    present: str
    followers: dict[str, tuple[str, int]] = field(default_factory=dict)  # what came next, and how often in a row
    accuracy: float = FIRST_ACCURACY

    def expected_after(self, model: str) -> str | None:
        follower, times = self.followers.get(model, (None, 0))
        return follower if times >= REPEATS else None

    def move_on(self, model: str) -> None:
        if expected := self.expected_after(self.present):
            self.accuracy += ACCURACY_WEIGHT * ((expected == model) - self.accuracy)
        follower, times = self.followers.get(self.present, (None, 0))
        self.followers[self.present] = model, times + 1 if follower == model else 1
        self.present = model

    def forecast(self) -> list[str]:
        """The present model, and those expected after it."""
        models = [self.present]
        while len(models) < LONGEST_FORECAST and (model := self.expected_after(models[-1])) and model not in models:
            models.append(model)
        return models


@dataclass(frozen=True)
class Guess:
    waiter: Waiter
    after: Row
    trail: Trail


class Prefetch:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._trails: dict[tuple[str, Priority], Trail] = {}
        self.guess: Guess | None = None  # one at a time, and acted on once at most

    def learn(self, ticket: Ticket) -> None:
        table, client = self._table, (ticket.key, ticket.priority)
        trail = self._trails.get(client)
        if (trail and trail.present == ticket.model) or table.limits.prefetch == "off":
            return
        row = table.rows[ticket.model]
        if not row.profile.fetched:
            return  # the name may be made up
        if trail is None:
            self._trails[client] = Trail(ticket.model)
            return
        trail.move_on(ticket.model)
        name = trail.expected_after(ticket.model)
        expected, self.guess = table.rows.get(name) if name else None, None
        if expected and trail.accuracy >= ACCURACY_TO_LOAD:
            self.guess = Guess(Waiter(expected, Purpose.PREFETCH, ticket.priority, table.now, table.now), row, trail)
            table.replan |= expected.worker is None

    def likeliest(self) -> Row | None:
        """The model that the next load will probably be for. On a tight budget, that is the one that just left."""
        rows = (self.guess.waiter.row if self.guess else None, self._table.last_evicted)
        return next((row for row in rows if row and row.worker is None and _may_guess(row)), None)

    def waiter(self) -> Waiter | None:
        """The guess, if it is still worth making and no load that somebody asked for would be slowed by it."""
        table, guess = self._table, self.guess
        if guess is None:
            return None
        row, present = guess.waiter.row, guess.after.worker
        is_working = bool(guess.after.queue or (present and present.leases))
        is_recent = is_working or (present is not None and table.now < present.last_used_at + GUESS_SECONDS)
        if not is_recent or table.limits.prefetch == "off" or table.shutdown_at is not None or not _may_guess(row):
            self.guess = None
            return None
        is_loading = any(other.state is State.LOADING and not worker.prefetched for other, worker in table.workers())
        # A model that is still resident may yet be evicted for the present one, so its guess is kept.
        return None if table.line or is_loading or row.worker else guess.waiter

    def choose_victims(self, plan: Plan, need: Need) -> list[Row] | None:
        """Idle models that will be wanted later than the newcomer, the latest first."""
        assert self.guess
        if self.guess.trail.accuracy < ACCURACY_TO_EVICT:
            return None
        table, forecast = self._table, self.guess.trail.forecast()
        # The present model may be asked for again, and other clients' next steps are wanted as soon as this one's.
        kept = {forecast[0], *(trail.expected_after(trail.present) for trail in self._trails.values())}
        rows = [row for row in plan.candidates(self.guess.waiter) if row.name not in kept]
        candidates = [victims.candidate(table, row, plan.sizes) for row in rows]
        steps = {name: index for index, name in enumerate(forecast)}
        candidates.sort(key=lambda each: (-steps.get(each.name, LONGEST_FORECAST), each.last_used_at))
        return [table.rows[each.name] for each in take_in_order(candidates, need)] if need.met_by(candidates) else None


def _may_guess(row: Row) -> bool:
    profile = row.profile
    is_known = profile.fetched and profile.expected_bytes is not None
    return is_known and not (row.removed or row.error or profile.pinned) and row.intent is Intent.NONE
