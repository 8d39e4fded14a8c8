"""Which machine gets a model, and which get a busy one as well. It is pure: no I/O, no await, and no clock.

Machines are known by number. What the routers report is the truth, so a new front starts where the last one stopped.
Only two things are remembered: claims, which stand for a load until a report shows it, and for each model the machines
that are open to its new conversations. The first of those is its home.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from router.front.protocol import Copy, Offer, Report

CLAIM_SECONDS = 5.0  # longer than an offer can be on its way, so that none is older than a forgotten claim
CROWDED_SECONDS = 2.0
CALM_SECONDS = 10.0
MOST_SPELLINGS = 16  # for each model
# Guesses for the cost of a load: how long a busy victim takes to finish, and the idle time that halves its worth.
DRAIN_SECONDS = 30.0
HALF_WORTH_SECONDS = 300.0
DOWNLOAD_BYTES_PER_SECOND = 50 * 10**6
UNKNOWN_DOWNLOAD_SECONDS = 100.0


@dataclass(frozen=True, slots=True)
class Route:
    """Where a name's requests go."""

    open: tuple[int, ...]  # the machines for new conversations, with the home first
    loaded: tuple[int, ...]  # those on which a conversation may go on
    keeps_responses: bool


@dataclass
class Claim:
    copy: Copy
    requests: int = 0  # that are on their way there
    until: float = -math.inf  # once there are none


@dataclass
class _Place:
    open: list[int]
    spellings: dict[str, None] = field(default_factory=dict)  # other names that a router took for it, oldest first
    crowded_since: float | None = None
    needed_at: float = -math.inf  # when it last had use for all its machines


class Placement:
    def __init__(self) -> None:
        self._reports: Mapping[int, Report] = {}
        self._copies: dict[str, dict[int, Copy]] = {}  # those that are held, by model and machine
        self._claims: dict[int, dict[str, Claim]] = {}
        self._places: dict[str, _Place] = {}

    def observe(self, reports: Mapping[int, Report], now: float) -> None:
        """Take the latest report of each machine that is up."""
        self._reports, self._copies = reports, {}
        self._claims = {
            machine: {model: each for model, each in claims.items() if each.requests or each.until > now}
            for machine, claims in self._claims.items()
            if machine in reports
        }
        for machine, report in reports.items():
            if not report.is_closing:
                claimed = [claim.copy for claim in self._claims.get(machine, {}).values()]
                for copy in (*claimed, *filter(_is_held, report.copies)):
                    self._copies.setdefault(copy.model, {})[machine] = copy
        self._places = {model: self._follow(model, copies, now) for model, copies in self._copies.items()}

    def choose(
        self, name: str, offers: Mapping[int, Offer], *, stay_on: int | None = None, is_new: bool = False
    ) -> int | None:
        """The machine for a request, or None if it fits on none. `stay_on` had its conversation's last turn."""
        # A name that is exact on one machine doesn't mean another machine's model that differs from it only in case.
        is_exact = any(offer.name == name and offer.has_files for offer in offers.values())
        usable = {
            machine: offer
            for machine, offer in offers.items()
            if machine in self._reports
            and not offer.too_large
            and not (is_exact and offer.name != name and offer.name.casefold() == name.casefold())
        }
        known_bytes = max((offer.copy.size_bytes for offer in offers.values()), default=0)

        def rank(machine: int) -> tuple[float, ...]:
            offer, report = usable[machine], self._reports[machine]
            is_last_resort = report.is_closing or offer.is_failing
            if _is_held(offer.copy) or offer.copy.model in self._claims.get(machine, ()):
                return is_last_resort, 0, machine != stay_on, *self._rank_holder(machine, offer.copy, is_new)
            return is_last_resort, *self._rank_load(machine, offer, offer.copy.size_bytes or known_bytes)

        return min(usable, key=rank, default=None)

    def claim(self, machine: int, copy: Copy) -> Claim:
        """A request is on its way there. Until a little after `release`, others follow it and its room is taken."""
        claims = self._claims.setdefault(machine, {})
        claim = claims.setdefault(copy.model, Claim(replace(copy, state="loading", in_flight=0, queued=0)))
        claim.requests += 1
        return claim

    def release(self, machine: int, claim: Claim, now: float, *, was_taken: bool) -> None:
        claim.requests -= 1
        if was_taken:
            claim.until = now + CLAIM_SECONDS
        elif not claim.requests and claim.until <= now and self._claims.get(machine, {}).get(claim.copy.model) is claim:
            del self._claims[machine][claim.copy.model]

    def learn(self, spelling: str, model: str) -> None:
        """A router has served the model under this name. It is forgotten when the model is unloaded."""
        if place := self._places.get(model):
            place.spellings[spelling] = None
            if len(place.spellings) > MOST_SPELLINGS:
                del place.spellings[next(iter(place.spellings))]

    def crowded(self, now: float) -> list[str]:
        """The models that have had a queue on each of their machines for longer than another load would take."""
        return [
            model
            for model, place in self._places.items()
            if place.crowded_since is not None
            and now - place.crowded_since >= max(CROWDED_SECONDS, self._copies[model][place.open[0]].load_seconds)
        ]

    def replicate(self, model: str, offers: Mapping[int, Offer], now: float) -> int | None:
        """Open one more machine to a crowded model, if one has it loaded, or has its files and free room."""
        if (place := self._places.get(model)) is None:
            return None
        place.crowded_since = None
        willing = {
            machine: offer
            for machine, offer in offers.items()
            if machine in self._reports
            and machine not in place.open
            and offer.copy.model == model
            and not (offer.too_large or offer.is_failing or self._reports[machine].is_closing)
            and (
                _is_held(offer.copy)
                or (offer.has_files and self._fits(machine, offer.copy.size_bytes or self._size(model)))
            )
        }
        if (machine := self.choose(model, willing)) is not None:
            claim = self.claim(machine, willing[machine].copy)
            self.release(machine, claim, now, was_taken=True)
            self._copies[model].setdefault(machine, claim.copy)
            place.open.append(machine)
            place.needed_at = now
        return machine

    def routes(self) -> dict[str, Route]:
        """For each name of each model that is ready somewhere. Every other request is placed by `choose`."""
        listed: dict[str, Route] = {}
        spelt: dict[str, Route] = {}
        for model, place in self._places.items():
            copies = self._copies[model]
            for name in {model, *(alias for copy in copies.values() for alias in copy.aliases)}:
                having = {machine: copy for machine, copy in copies.items() if name == model or name in copy.aliases}
                if route := _route(place, having):
                    listed.setdefault(name, route)
            if route := _route(place, copies):
                spelt |= dict.fromkeys(place.spellings, route)
        return spelt | listed

    def open_machines(self) -> dict[str, tuple[int, ...]]:
        return {model: tuple(place.open) for model, place in self._places.items()}

    def _follow(self, model: str, copies: Mapping[int, Copy], now: float) -> _Place:
        place = self._places.get(model) or _Place([])
        place.open = [machine for machine in place.open if machine in copies] or [
            max(copies, key=lambda machine: (copies[machine].in_flight, -copies[machine].idle_seconds))
        ]
        serving = [copies[machine] for machine in place.open]
        others = serving[:-1]
        if not all(copy.state == "ready" and copy.queued for copy in serving):
            place.crowded_since = None
        elif place.crowded_since is None:
            place.crowded_since = now
        # The queue has gone only if it wouldn't be back without the last machine.
        demand = sum(copy.in_flight + copy.queued for copy in serving)
        if any(copy.queued for copy in serving) or demand > sum(copy.max_concurrency or math.inf for copy in others):
            place.needed_at = now
        elif others and now - place.needed_at >= CALM_SECONDS:
            place.open.pop()
        return place

    def _rank_holder(self, machine: int, copy: Copy, is_new: bool) -> tuple[float, ...]:
        place, claim = self._places.get(copy.model), self._claims.get(machine, {}).get(copy.model)
        if place is None or machine not in place.open:
            return 1, claim is None, machine
        load = max(copy.in_flight + copy.queued, claim.requests if claim else 0)
        return 0, load if is_new else 0, place.open.index(machine)

    def _rank_load(self, machine: int, offer: Offer, size_bytes: int) -> tuple[float, ...]:
        free_bytes, running = self._free(machine)[0], sum(copy.in_flight for copy in self._tenants(machine))
        # The tightest fit keeps the large machines for large models. A model of unknown size gets the most room.
        slack = free_bytes - size_bytes if size_bytes else -free_bytes
        if offer.has_files and self._fits(machine, size_bytes):
            return 1, running, slack, machine
        seconds = offer.copy.load_seconds + self._eviction_seconds(machine, size_bytes)
        if not offer.has_files:
            seconds += size_bytes / DOWNLOAD_BYTES_PER_SECOND or UNKNOWN_DOWNLOAD_SECONDS
        return 2, seconds, slack, machine

    def _eviction_seconds(self, machine: int, size_bytes: int) -> float:
        """What the victims would cost, if the router takes those that have been idle longest."""
        (free_bytes, free_places), seconds = self._free(machine), 0.0
        tenants = (copy for copy in self._tenants(machine) if not copy.is_pinned)
        victims = sorted(tenants, key=lambda copy: (not _is_busy(copy), copy.idle_seconds))
        while free_bytes < size_bytes or free_places < 1:
            if not victims:
                return math.inf
            victim = victims.pop()
            free_bytes, free_places = free_bytes + victim.size_bytes, free_places + 1
            place = self._places.get(victim.model)
            if _is_busy(victim):
                seconds += DRAIN_SECONDS + victim.load_seconds
            elif place is None or machine in place.open:  # a copy that was left behind is worth nothing
                seconds += victim.load_seconds / (1 + victim.idle_seconds / HALF_WORTH_SECONDS)
        return seconds

    def _fits(self, machine: int, size_bytes: int) -> bool:
        free_bytes, free_places = self._free(machine)
        return size_bytes <= free_bytes and free_places >= 1 and not self._reports[machine].is_under_pressure

    def _free(self, machine: int) -> tuple[float, float]:
        """Bytes, and places under max_resident_models."""
        report, sizes = self._reports[machine], [copy.size_bytes for copy in self._tenants(machine)]
        return (report.budget_bytes or math.inf) - sum(sizes), (report.max_resident or math.inf) - len(sizes)

    def _tenants(self, machine: int) -> Iterator[Copy]:
        copies = {model: claim.copy for model, claim in self._claims.get(machine, {}).items()}
        copies |= {copy.model: copy for copy in self._reports[machine].copies}
        return (copy for copy in copies.values() if not copy.is_remote)

    def _size(self, model: str) -> int:
        return max(copy.size_bytes for copy in self._copies[model].values())


def _is_held(copy: Copy) -> bool:
    """It is loaded, or on its way."""
    return copy.state in ("downloading", "loading", "ready") or copy.queued > 0


def _is_busy(copy: Copy) -> bool:
    return copy.state != "ready" or copy.in_flight + copy.queued > 0


def _route(place: _Place, copies: Mapping[int, Copy]) -> Route | None:
    ready = [machine for machine, copy in copies.items() if copy.state == "ready"]
    opened = [machine for machine in place.open if machine in copies] or ready[:1]
    if not opened or opened[0] not in ready:
        return None
    return Route(tuple(opened), tuple(sorted({*ready, *opened})), any(each.keeps_responses for each in copies.values()))
