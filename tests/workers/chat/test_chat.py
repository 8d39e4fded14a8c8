"""Checkpoints and options that need a worker of their own."""

import json

import mlx.core as mx
import pytest

from tests.support.models import snapshot
from tests.support.worker import DirectWorker
from tests.workers.chat import scripted
from tests.workers.chat.clients import connect, user
from tests.workers.chat.scripted import IDS, TOOLS
from workers.text.chat.formats import harmony

pytestmark = pytest.mark.slow


def test_gpt_oss_channels_come_out_as_reasoning_and_a_call(tmp_path):
    with connect("chat", scripted.build(tmp_path, added=harmony.TOKENS)) as api:
        choice = api.chat("[channels]", tools=TOOLS).json()["choices"][0]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == ("Rain?", None, "tool_calls")
    assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}


def test_a_real_model_calls_a_strict_tool_of_its_own_accord_and_fills_a_gap():
    schema = {"type": "object", "properties": {"city": {"enum": ["PARIS", "ROME"]}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city", "parameters": schema, "strict": True}
    with connect("chat", snapshot("ibm-granite/granite-4.0-350m"), float32=True, options={"temp": 0}) as api:
        answer = api.chat("What is the weather in Rome?", tools=[{"type": "function", "function": function}]).json()
        gap = {"prompt": "def add(a, b):\n    total = ", "suffix": "\n    return total\n", "max_tokens": 12}
        filled = api.post("/v1/completions", **gap).json()["choices"][0]
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "ROME"}
    assert (filled["text"].splitlines()[0], filled["finish_reason"]) == ("a + b", "stop")


def test_a_model_without_a_template_is_given_a_transcript(tmp_path):
    with connect("chat", scripted.build(tmp_path, template=None)) as api:
        tokens = api.post("/tokenize", messages=user("Hi")).json()["tokens"]
    assert tokens == [IDS[piece] for piece in "USER: Hi\nASSISTANT:"]


def test_options_set_defaults_and_name_folders_relative_to_the_working_directory(tmp_path, monkeypatch):
    here = tmp_path / "Disk [1]"
    model = scripted.build(tmp_path / "model")
    scripted.build(here / "draft")
    (here / "adapter").mkdir()
    (here / "adapter/adapter_config.json").write_text(json.dumps({"fine_tune_type": "full"}))
    head = mx.load(str(model / "model.safetensors"))["lm_head.weight"]
    head[IDS[" la"], IDS["Hello"]] = 9.0
    mx.save_safetensors(str(here / "adapter/adapters.safetensors"), {"lm_head.weight": head})
    monkeypatch.chdir(here)
    options = {"adapter_path": "adapter", "draft_model": "draft", "max_tokens": 3}
    options |= {"chat_template": "{{ cue }}", "chat_template_args": {"cue": "[hello]"}}
    with connect("chat", model, options=options) as api:
        assert api.say("anything") == "Hello la la"


def test_an_option_never_starts_a_download(tmp_path):
    with DirectWorker() as worker, pytest.raises(RuntimeError, match="draft_model must name a local folder"):
        worker.load("chat", scripted.build(tmp_path), options={"draft_model": "someone/something"})
