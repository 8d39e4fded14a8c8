"""Placement with the time passed in, and no process."""

from hypothesis import given, settings
from hypothesis import strategies as st

from router.front.placement import CALM_SECONDS, CLAIM_SECONDS, CROWDED_SECONDS, MOST_SPELLINGS, Placement
from router.front.protocol import Copy, Offer, Report
from tests.bench.simulate_front import by_count, by_placement, simulate

GB = 10**9


def held(model, gb=1, **fields):
    return Copy(model, state="ready", size_bytes=gb * GB, **fields)


def offer(model="m", gb=1, **fields):
    return Offer(model, Copy(model, size_bytes=gb * GB), **fields)


def machine(budget_gb, *copies, **fields):
    return Report(budget_gb * GB, copies, **fields)


def placement(*reports):
    (made := Placement()).observe(dict(enumerate(reports, 1)), 0)
    return made


def test_a_model_goes_where_it_is_loaded_however_full_that_is():
    places = placement(machine(100), machine(1, held("m", in_flight=9)))
    assert places.choose("m", {1: offer(), 2: Offer("m", held("m"))}) == 2


def test_else_where_its_files_are_and_it_fits_most_tightly():
    places = placement(machine(100), machine(8), machine(4), machine(8, held("other", 6)))
    offers = {1: offer(gb=4), 2: offer(gb=4), 3: offer(gb=4, has_files=False), 4: offer(gb=4)}
    assert places.choose("m", offers) == 2


def test_else_where_the_victims_are_worth_least():
    busy, recent, stale = held("a", 8, in_flight=1), held("b", 8), held("c", 8, idle_seconds=3000)
    places = placement(
        machine(8, busy), machine(8, recent), machine(8, stale), machine(8, held("d", 8, is_pinned=True))
    )
    offers = dict.fromkeys((1, 2, 3, 4), offer(gb=4))
    assert [places.choose("m", {n: offers[n] for n in among}) for among in ((1, 2, 3, 4), (1, 2, 4), (1, 4))] == [
        3,
        2,
        1,
    ]


def test_requests_follow_the_first_until_a_report_shows_its_load_and_its_room_is_taken():
    reports = {1: machine(4), 2: machine(5)}
    places, offers = placement(*reports.values()), dict.fromkeys(reports, offer(gb=3))
    claim = places.claim(2, offers[2].copy)
    assert places.choose("m", offers) == 2
    assert places.choose("n", dict.fromkeys(reports, offer("n", 3))) == 1
    places.release(2, claim, 0, was_taken=True)
    places.observe(reports, CLAIM_SECONDS + 1)
    assert places.choose("m", offers) == 1


def test_a_long_queue_gets_a_machine_with_free_room_and_loses_it_when_the_queue_has_gone():
    def observe(now, first, second=None):
        places.observe({1: machine(4, first), 2: machine(4, *filter(None, [second])), 3: machine(1, held("x"))}, now)

    places, crowded = Placement(), held("m", in_flight=2, queued=5, max_concurrency=2)
    observe(0, crowded)
    assert places.crowded(CROWDED_SECONDS - 0.1) == [] and places.crowded(CROWDED_SECONDS) == ["m"]
    assert places.replicate("m", {3: offer()}, 2) is None
    assert places.replicate("m", {2: offer(), 3: offer()}, 2) == 2
    full = held("m", in_flight=2, max_concurrency=2)
    observe(60, full, full)
    assert places.routes()["m"].open == (1, 2)
    observe(60 + CALM_SECONDS, full, held("m"))
    assert (places.routes()["m"].open, places.routes()["m"].loaded) == ((1,), (1, 2))


def test_aliases_and_a_bounded_number_of_spellings_go_with_their_model():
    places = placement(machine(4), machine(4, held("m", aliases=("nick",))))
    for number in range(1000):
        places.learn(f"M{number}", "m")
        places.learn(f"made-up{number}", "absent")
    routes = places.routes()
    assert len(routes) == 2 + MOST_SPELLINGS and {route.open for route in routes.values()} == {(2,)}


copies = st.builds(
    Copy,
    st.sampled_from("abcm"),
    state=st.sampled_from(["ready", "loading", "draining", "unloaded"]),
    size_bytes=st.integers(0, 8),
    in_flight=st.integers(0, 2),
    is_pinned=st.booleans(),
)
reports = st.builds(
    Report, st.integers(1, 16), st.lists(copies, unique_by=lambda copy: copy.model).map(tuple), is_closing=st.booleans()
)
terms = st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, None, "too large"]))


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.dictionaries(st.integers(1, 5), reports), st.dictionaries(st.integers(1, 5), terms), st.integers(1, 8))
def test_for_any_machines_the_choice_keeps_the_rules_and_changes_nothing(reports, terms, size_bytes):
    def copy_on(number):
        own = (copy for copy in (reports[number].copies if number in reports else ()) if copy.model == "m")
        return next(own, Copy("m", size_bytes=size_bytes))

    (places := Placement()).observe(reports, 0)
    offers, routes = {number: Offer("m", copy_on(number), *each) for number, each in terms.items()}, places.routes()
    chosen = places.choose("m", offers)
    assert places.choose("m", offers) == chosen and places.routes() == routes
    able = [number for number, each in offers.items() if number in reports and not each.too_large]
    assert chosen in able if able else chosen is None
    sound = [number for number in able if not (reports[number].is_closing or offers[number].is_failing)]
    loaded = [number for number in sound if copy_on(number).state in ("ready", "loading")]
    roomy = [
        number
        for number in sound
        if offers[number].has_files
        and sum(copy.size_bytes for copy in reports[number].copies) + 8 <= reports[number].budget_bytes
    ]
    assert chosen in (loaded or sound or able or [None])
    assert loaded or not roomy or offers[chosen].has_files


def test_on_unequal_machines_it_refuses_nothing_that_one_could_serve_where_dealing_by_count_does():
    placed, dealt = (simulate(each, 0, 60, 8, 1000)[0] for each in (by_placement, by_count))
    assert placed["needless refusal"] == 0 < dealt["needless refusal"]
