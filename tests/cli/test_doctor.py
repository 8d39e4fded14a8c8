import json
import re

import pytest

from router.cli import doctor
from router.cli.checkup import Answer, Conversation, Eviction, LongPrompt, Reading
from tests.support import families
from tests.support.hub import fake_model
from tests.support.models import SMOLLM, snapshot
from tests.support.router import files_under, is_running

MB, GB = 10**6, 10**9


@pytest.mark.slow
def test_a_real_model_is_loaded_and_evicted_beside_a_running_router(router, cli, tmp_path):
    snapshot(SMOLLM)
    router.start(models={"a": router.standin("a")}, max_resident_models=1)
    pid = router.ask("a").json()["pid"]
    flags = ["--config", router.registry_path, "--tokens", 500]
    report = cli("doctor", *flags, env={"MLX_SWAP_PORT": str(router.port)}).stdout

    assert all(f"\n{topic}  " in report for topic in ("packages", "device", "budget", "vlm extra", "kokoro extra"))
    assert report.count("\nOK: ") == 4 and "Its text was the same." in report
    assert int(re.search(r"worker memory +0 MB +([\d,]+) MB +0 MB", report)[1].replace(",", "")) > 250
    assert not is_running(int(re.search(r"pid (\d+)", report)[1]))
    assert router.ask("a").json()["pid"] == pid and len(router.events("started")) == 1
    assert not files_under(tmp_path / "cli-state", "*")


@pytest.mark.slow
def test_the_json_has_the_device_the_estimate_and_the_resumed_conversation(cli, tmp_path):
    model = families.build(tmp_path / "windowed", "gemma4")
    report = json.loads(cli("doctor", "--json", "--model", model, "--tokens", 1500).stdout)

    assert report["ok"] and [each["name"] for each in report["checks"]] == [
        "device",
        "eviction",
        "estimate",
        "conversation",
    ]
    assert report["device"] == ("gpu" if report["machine"]["mlx"]["working_set_bytes"] else "cpu")
    prompt, (resumed, afresh) = report["long_prompt"], report["conversation"].values()
    assert prompt["tokens"] == pytest.approx(1500, abs=100) and prompt["estimated_bytes"] > prompt["idle_bytes"] > 0
    assert resumed["cached_tokens"] > 1200 and afresh["cached_tokens"] == 0 and resumed["text"] == afresh["text"] != ""


@pytest.mark.slow
def test_a_model_that_does_not_load_fails_the_check(cli, hub):
    hub.publish("acme/damaged", fake_model() | {"model.safetensors": (2).to_bytes(8, "little") + b"{}"})
    result = cli("doctor", "--model", "acme/damaged", env=hub.env, status=1)
    assert "downloaded acme/damaged" in result.stdout
    assert "FAILED: acme/damaged could not be tried" in result.stderr and "failed to start" in result.stderr
    report = json.loads(cli("doctor", "--json", "--model", "acme/damaged", env=hub.env, status=1).stdout)
    assert (report["ok"], report["device"], report["checks"][0]["name"]) == (False, None, "model")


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
    eviction = Eviction(Reading(0, 0, 8 * GB, 2 * GB), during, after)
    check = doctor.check_eviction(eviction)
    assert check.ok is passes and words in check.message
    assert list(doctor.eviction_rows(eviction))[-1][:2] == ["system wired memory", "2,000 MB"]


def test_only_a_mac_must_run_on_the_gpu():
    cases = (("gpu", "darwin"), ("cpu", "darwin"), ("cpu", "linux"), (None, "darwin"))
    assert [doctor.check_device(*case).ok for case in cases] == [True, False, True, False]


def test_growth_well_past_the_estimate_fails_however_large_the_model():
    prompts = (LongPrompt(8000, 30 * GB, 31 * GB, 31 * GB + over) for over in (-500 * MB, 100 * MB, 200 * MB))
    assert [doctor.check_estimate(prompt).ok for prompt in prompts] == [True, True, False]


@pytest.mark.parametrize(
    ("cached", "text", "passes", "words"),
    [(7990, "a", True, "the same"), (7990, "b", True, "'b', and afresh 'a'"), (4000, "a", False, "reused 4,000 of")],
)
def test_a_conversation_counts_as_resumed_only_if_nearly_all_of_it_was(cached, text, passes, words):
    conversation = Conversation(Answer(8020, cached, 0.3, text), Answer(8020, 0, 9.0, "a"))
    check = doctor.check_conversation(LongPrompt(8000, GB, GB, GB), conversation)
    assert check.ok is passes and words in check.message
