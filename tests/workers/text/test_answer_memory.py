"""Holding an answer stays within the charge, on a real worker. The test plays the router."""

import http.client
import json

import psutil
import pytest

from tests.support.peak import Peak, held_bytes
from tests.support.router import wait_for
from tests.workers.audio.clients import serving
from tests.workers.chat import scripted
from tests.workers.chat.clients import goes_idle, user
from tests.workers.test_request_memory import MB, Budgeted, unread

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
SCORED = {"messages": user("[forever]"), "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = scripted.build(tmp_path_factory.mktemp("model"))
    with serving("chat", folder, charge_bytes=10**10, options={"prompt_cache_bytes": 0}) as served:
        worker = Budgeted("chat", served)
        served.http.post(CHAT, json=SCORED | {"max_tokens": 2, "n": 2}).raise_for_status()
        yield worker


@pytest.fixture
def worker(started):
    return started.reset()


def test_an_answer_that_is_not_read_pauses_and_holds_up_nobody(worker):
    body = json.dumps(SCORED | {"stream": True}).encode()  # it would go on for a million tokens
    with unread(worker, f"POST {CHAT}", body) as client:
        response = http.client.HTTPResponse(client)
        response.begin()
        assert goes_idle(worker.worker, 60)
        assert held_bytes(worker.pid) < worker.resting_bytes + 20 * MB
        assert worker.post(prompt="[hello]").json()["choices"][0]["text"] == "Hello"
        # Far more than the buffers held, so it has gone on.
        events = [json.loads(response.readline()[6:] + response.readline()) for _ in range(1000)]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events).split() == ["la"] * 1000


def test_a_whole_answer_with_eight_choices_and_their_alternatives_stays_within_the_charge(worker):
    with Peak(worker.pid) as peak:
        answer = worker.served.http.post(CHAT, json=SCORED | {"n": 8, "max_tokens": 600}).json()
    scores = [choice["logprobs"]["content"] for choice in answer["choices"]]
    assert [[len(score["top_logprobs"]) for score in each] for each in scores] == [[20] * 600] * 8
    assert peak.bytes < worker.largest_charge
    worker.wait_until_it_has_shrunk()


def test_the_scores_of_many_prompts_stay_within_the_charge(worker):
    prompts = [f"{at:03}" + "abcdefg" * 28 for at in range(80)]
    with Peak(worker.pid) as peak:
        answer = worker.post(prompt=prompts, echo=True, logprobs=20, prompt_logprobs=20, max_tokens=0).json()
    assert [(each["text"], len(each["prompt_logprobs"])) for each in answer["choices"]] == [(p, 199) for p in prompts]
    assert peak.bytes < worker.largest_charge


def test_compiling_wide_schemas_is_charged_and_stops_when_the_client_leaves(worker):
    parameters = {"properties": {f"p{at}": {"type": "string"} for at in range(3000)}}
    tools = [{"function": {"name": name, "parameters": parameters, "strict": True}} for name in "fg"]
    body = {"messages": user("[hello]"), "tools": tools, "max_tokens": 1}

    def cpu_seconds():
        return sum(psutil.Process(worker.pid).cpu_times()[:2])

    began = cpu_seconds()
    with Peak(worker.pid) as peak:
        worker.served.http.post(CHAT, json=body).raise_for_status()
    whole_seconds, began = cpu_seconds() - began, cpu_seconds()
    assert peak.bytes < worker.largest_charge
    with unread(worker, f"POST {CHAT}", json.dumps(body).encode()):
        wait_for(lambda: cpu_seconds() - began > whole_seconds / 20)
    assert goes_idle(worker.worker)
    assert cpu_seconds() - began < whole_seconds / 2
