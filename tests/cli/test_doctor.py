import re

import pytest

from router.cli.verdict import Outcome, Reading, figures, judge
from tests.support.hub import fake_model
from tests.support.models import SMOLLM, snapshot
from tests.support.router import is_running

pytestmark = pytest.mark.slow

GB = 10**9


def test_a_real_model_is_loaded_and_evicted_beside_a_running_router(router, cli, tmp_path):
    snapshot(SMOLLM)
    router.start(models={"a": router.standin("a")}, max_resident_models=1)
    pid = router.ask("a").json()["pid"]
    report = cli("doctor", "--config", router.registry_path, env={"MLX_SWAP_PORT": str(router.port)}).stdout

    assert all(f"\n{topic}  " in report for topic in ("packages", "device", "budget", "vlm extra", "kokoro extra"))
    assert "answered a request" in report and "\nOK: " in report
    assert int(re.search(r"worker memory +0 MB +([\d,]+) MB +0 MB", report)[1].replace(",", "")) > 250
    assert not is_running(int(re.search(r"pid (\d+)", report)[1]))
    assert router.ask("a").json()["pid"] == pid and len(router.events("started")) == 1
    assert not (tmp_path / "cli-state").exists()


def test_a_model_that_does_not_load_fails_the_check(cli, hub):
    hub.publish("acme/damaged", fake_model() | {"model.safetensors": (2).to_bytes(8, "little") + b"{}"})
    result = cli("doctor", "--model", "acme/damaged", env=hub.env, status=1)
    assert "downloaded acme/damaged" in result.stdout
    assert "FAILED: acme/damaged could not be tried" in result.stderr and "failed to start" in result.stderr


@pytest.mark.parametrize(
    ("during", "after", "passes", "words"),
    [
        (Reading(1, GB, 9 * GB, 3 * GB), Reading(0, 0, 8 * GB, 2 * GB), True, "Wired memory came back"),
        (Reading(1, GB, 9 * GB, 3 * GB), Reading(0, 0, 8 * GB, 3 * GB), False, "1.0 GB of wired memory has not"),
        (Reading(1, GB, 9 * GB, 2 * GB), Reading(0, 0, 8 * GB, 5 * GB), True, "hardly rose"),
        (Reading(1, GB, 9 * GB, 3 * GB), Reading(0, 0, 9 * GB, 2 * GB), True, "other programs"),
        (Reading(1, GB, 9 * GB, 3 * GB), Reading(1, GB, 9 * GB, 3 * GB), False, "outlived its eviction"),
        (Reading(1, 0, 9 * GB, 3 * GB), Reading(0, 0, 8 * GB, 2 * GB), False, "can't be read"),
    ],
)
def test_the_verdict_on_a_macs_readings(during, after, passes, words):
    outcome = Outcome(Reading(0, 0, 8 * GB, 2 * GB), during, after)
    assert judge(outcome)[0] is passes and words in judge(outcome)[1]
    assert list(figures(outcome))[-1][:2] == ["system wired memory", "2,000 MB"]
