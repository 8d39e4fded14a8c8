"""A registry of thousands. How long it pauses a stream is the `large_registry` benchmark's to say."""

import contextlib
import json
import subprocess

import pytest

from router.api.metrics import MOST_UNUSED_MODELS
from tests.calls.support import shared_router

pytestmark = pytest.mark.slow

NAMES = [f"org/model-{index}" for index in range(2000)]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        yield router.start(spare_workers=0, models=dict.fromkeys(NAMES, router.standin("any")))


def test_listings_have_every_model_in_order_and_a_misspelt_one_is_found(router):
    assert [model["id"] for model in router.status()["models"]] == NAMES
    assert [card["id"] for card in router.client.get("/v1/models").json()["data"]] == NAMES
    assert "Did you mean 'org/model-1777'" in router.ask("org/modle-1777").text


def test_an_unused_model_has_only_its_state_until_it_is_used(router):
    def series_of(name):
        return [line for line in router.client.get("/metrics").text.splitlines() if f'model="{name}"' in line]

    assert len(series_of(NAMES[MOST_UNUSED_MODELS - 1])) > 30
    assert series_of(NAMES[-1]) == [f'mlx_swap_worker_state{{model="{NAMES[-1]}",state="unloaded"}} 1.0']
    assert router.ask(NAMES[-1]).is_success
    assert f'mlx_swap_evictions_total{{model="{NAMES[-1]}",reason="idle"}} 0.0' in series_of(NAMES[-1])


def test_a_scrape_that_is_written_in_slices_is_still_one_valid_page(router, program):
    text = router.client.get("/metrics").text
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert router.metric("worker_state") == len(NAMES)


def test_those_who_follow_the_events_share_each_status(router):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(router.client.stream("GET", "/api/events")).iter_lines() for _ in range(10)]
        firsts = [next(next(lines) for line in lines if line == "event: status") for lines in streams]
    assert len({json.loads(line.removeprefix("data: "))["time"] for line in firsts}) < 5
