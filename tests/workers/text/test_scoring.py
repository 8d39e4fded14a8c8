"""Prompts are scored as lm-evaluation-harness and vLLM's clients ask, on both engines."""

import json

import pytest

from tests.support.models import SMOLLM, snapshot
from tests.workers.chat.clients import NAME, connect, events_of
from tests.workers.text.recorded import FILE, PROMPTS

pytestmark = pytest.mark.slow

RECORDED = json.loads(FILE.read_text())


@pytest.fixture(scope="module", params=["chat", "vlm"])
def api(request):
    with connect(request.param, snapshot(SMOLLM), float32=True) as clients:
        yield clients


def close_to(values):
    return pytest.approx(values, abs=2e-3)


def test_the_scores_of_several_prompts_are_those_of_transformers(api):
    answer = api.openai.completions.create(model=NAME, prompt=PROMPTS, echo=True, logprobs=1, max_tokens=0)
    assert [(each.index, each.text, each.finish_reason) for each in answer.choices] == [
        (at, prompt, "length") for at, prompt in enumerate(PROMPTS)
    ]
    for choice, recorded in zip(answer.choices, RECORDED, strict=True):
        scores = choice.logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == close_to(recorded["own"])
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == close_to(recorded["best"][:-1])
    assert len(RECORDED[-1]["tokens"]) > 128
    assert answer.usage.total_tokens == answer.usage.prompt_tokens == sum(len(each["tokens"]) for each in RECORDED)
    first = answer.choices[0].logprobs
    assert [
        PROMPTS[0][at : at + len(text)] for at, text in zip(first.text_offset, first.tokens, strict=True)
    ] == first.tokens


def test_token_ids_with_one_more_token_are_scored_though_they_are_cached(api):
    fields = {"prompt": [each["tokens"] for each in RECORDED[:2]], "max_tokens": 1, "temperature": 0}
    api.post("/v1/completions", **fields).raise_for_status()
    choices = api.post("/v1/completions", echo=True, logprobs=1, seed=1234, **fields).json()["choices"]
    for choice, recorded in zip(choices, RECORDED[:2], strict=True):
        assert choice["logprobs"]["token_logprobs"][1:] == close_to([*recorded["own"], recorded["best"][-1]])


def test_the_token_that_ends_an_answer_has_an_entry_for_the_harness_to_cut_off(api):
    fields = {"prompt": PROMPTS[0], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    (choice,) = api.post("/v1/completions", **fields).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (PROMPTS[0], "stop")
    assert choice["logprobs"]["token_logprobs"][1:-1] == close_to(RECORDED[0]["own"])


def test_prompt_logprobs_come_in_the_shape_of_vllm(api):
    (choice,) = api.post("/v1/completions", prompt=PROMPTS[0], prompt_logprobs=2, max_tokens=1).json()["choices"]
    first, *rows = choice["prompt_logprobs"]
    own = [row[str(token)] for row, token in zip(rows, RECORDED[0]["tokens"][1:], strict=True)]
    assert (first, choice["logprobs"]) == (None, None)
    assert [each["logprob"] for each in own] == close_to(RECORDED[0]["own"])
    assert (own[-2]["decoded_token"], own[-2]["rank"]) == (" Paris", 1)
    assert all({1, 2} <= {each["rank"] for each in row.values()} for row in rows)


def test_a_stream_has_the_same_scores_for_each_prompt(api):
    events = events_of(
        api.post("/v1/completions", prompt=PROMPTS[:2], echo=True, logprobs=0, max_tokens=0, stream=True)
    )
    for at, recorded in enumerate(RECORDED[:2]):
        choices = [choice for event in events for choice in event["choices"] if choice["index"] == at]
        assert "".join(choice["text"] for choice in choices) == PROMPTS[at]
        assert [each for choice in choices for each in choice["logprobs"]["token_logprobs"]][1:] == close_to(
            recorded["own"]
        )
