"""What only the `chat` worker does."""

import json

import mlx.core as mx
import pytest
from openai.types import Completion
from tokenizers import decoders

from tests.support.models import SMOLLM, snapshot
from tests.support.worker import DirectWorker
from tests.workers.chat import scripted
from tests.workers.chat.clients import NAME, connect, error_of, events_of
from tests.workers.chat.scripted import HELLO, IDS, TOOLS

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{{ reasoning_effort }}{{ extra }}" + scripted.TEMPLATE
    return scripted.build(tmp_path_factory.mktemp("model"), template=template, max_position_embeddings=2000)


@pytest.fixture(scope="module")
def api(model):
    with connect("chat", model, options={"prompt_cache_bytes": "1MB"}) as clients:
        yield clients


def complete(api, prompt, **fields):
    return Completion.model_validate(api.post(COMPLETIONS, prompt=prompt, **fields).json())


def test_a_real_completion_keeps_the_space_that_follows_its_prompt():
    with connect("chat", snapshot(SMOLLM)) as api:
        answer = complete(api, "The capital of France is", max_tokens=1)
    assert answer.choices[0].text == " Paris"


@pytest.mark.parametrize("prompt", ["[hello]", ["[hello]"], [IDS["[hello]"]], [[IDS["[hello]"]]]], ids=str)
def test_a_prompt_may_be_text_or_tokens(api, prompt):
    answer = complete(api, prompt)
    assert (answer.model, answer.choices[0].text, answer.choices[0].finish_reason) == (NAME, HELLO, "stop")


def test_a_completion_streams_echoes_and_stops(api):
    events = events_of(api.post(COMPLETIONS, prompt="[hello]", stream=True, echo=True, stop=", f"))
    assert "".join(event["choices"][0]["text"] for event in events) == "[hello]Hello there"


def test_a_completion_keeps_the_models_markers(api):
    assert complete(api, "[think]").choices[0].text == "<think>Hmm, there</think>Done there too"


def test_a_completion_gives_log_probabilities_in_its_own_shape(api):
    scores = complete(api, "[hello]", logprobs=2, max_tokens=2).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["Hello", " there"], [0, 5])
    assert [len(top) for top in scores.top_logprobs] == [2, 2]


@pytest.mark.parametrize("seed", [None, 1], ids=["batched", "alone"])
def test_a_prompt_that_is_cached_whole_is_served(api, seed):
    prompt = [IDS["a" if seed else "b"], IDS["[hello]"]]
    complete(api, prompt, max_tokens=1, seed=seed)
    answer = complete(api, [*prompt, IDS["Hello"]], seed=seed)
    assert answer.choices[0].text == " there, friend!!"
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_the_prompt_cache_drops_old_prompts_to_stay_within_its_bytes(api):
    def cached(letter):  # each prompt takes 0.6 MB
        return complete(api, letter * 400 + "[hello]").usage.prompt_tokens_details.cached_tokens

    assert [cached(letter) for letter in "ppqp"] == [0, 400, 0, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [10**6]},
        {"prompt": [-1]},
        {"prompt": ["a", "b"]},
        {"prompt": "x" * 3_000_000},
        {"suffix": "end"},
        {"best_of": 2},
        {"echo": True, "logprobs": 1},
        {"xtc_probability": 1, "xtc_threshold": 0.9, "temperature": 1},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_completion_gets_400_and_the_worker_serves_on(api, fields):
    error_of(api.post(COMPLETIONS, **{"prompt": "[hello]", **fields}), 400)
    assert api.say("[hello]") == HELLO


def test_an_output_that_is_no_token_does_not_end_the_worker(tmp_path):
    sentencepiece = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    with connect("chat", scripted.build(tmp_path, decoder=sentencepiece)) as api:
        assert api.say("[hello]", max_tokens=3, logit_bias={scripted.WIDTH - 1: 100}) == ""
        assert api.say("[hello]") == HELLO


def test_enforced_json_and_images_are_refused_with_the_kind_that_has_them(api):
    image = [{"type": "image_url", "image_url": {"url": "/nowhere.png"}}]
    for response in (api.chat("[hello]", response_format={"type": "json_object"}), api.chat(image)):
        assert "kind: vlm" in error_of(response, 400)["message"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_tool_call_is_refused(api, choice):
    assert "`tool_choice`" in error_of(api.chat("[call]", tools=TOOLS, tool_choice=choice), 400)["message"]


def test_a_malformed_tool_call_comes_back_as_text(api):
    choice = api.chat("[garble]", tools=TOOLS).json()["choices"][0]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("{not json", "stop")


def test_reasoning_effort_and_template_variables_reach_the_template(api):
    answer = api.chat("[hello]", reasoning_effort="low", chat_template_kwargs={"extra": "12345"}).json()
    assert answer["usage"]["prompt_tokens"] == len("low12345") + 1


def test_options_set_defaults_and_name_folders_relative_to_the_working_directory(model, tmp_path, monkeypatch):
    scripted.build(tmp_path / "draft")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"fine_tune_type": "full"}))
    head = mx.load(str(model / "model.safetensors"))["lm_head.weight"]
    head[IDS[" la"], IDS["Hello"]] = 9.0
    mx.save_safetensors(str(tmp_path / "adapter/adapters.safetensors"), {"lm_head.weight": head})
    monkeypatch.chdir(tmp_path)
    with connect("chat", model, options={"adapter_path": "adapter", "draft_model": "draft", "max_tokens": 3}) as api:
        assert api.say("[hello]") == "Hello la la"


def test_an_option_never_starts_a_download(model):
    with DirectWorker() as worker, pytest.raises(RuntimeError, match="draft_model must name a local folder"):
        worker.load("chat", model, options={"draft_model": "someone/something"})
