"""What the engine is asked for where a request says nothing."""

import codecs
import json

import pytest

from tests.workers.text.planning import REAL, Rig, real, talk
from workers.text.chat.request import read_text
from workers.text.engine.interface import Sampler

USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}


def order(folder, declared, options=(), **fields):
    if declared is not None:
        (folder / "generation_config.json").write_text(json.dumps(declared))
    return Rig(REAL["qwen3"], folder, **dict(options)).plan(talk("user:A"), **fields).order(0)


@pytest.mark.parametrize(
    ("declared", "options", "fields", "expected"),
    [
        (None, {}, {}, USUAL),
        ({"eos_token_id": 2}, {}, {}, USUAL),
        ({"temperature": 1}, {}, {}, USUAL | {"temperature": 1}),
        ({"temperature": "warm", "top_k": None, "top_p": 7}, {}, {}, USUAL),
        (QWEN, {}, {}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}),
        (QWEN | {"do_sample": False}, {}, {}, {"temperature": 0, "top_k": 20, "top_p": 0.95}),
        ({"do_sample": False}, {}, {"temperature": 1}, USUAL | {"temperature": 1}),
        (QWEN, {"temp": 0, "top_k": 0}, {}, {"temperature": 0, "top_k": 0, "top_p": 0.95}),
        (None, {"temp": 0, "top_p": 0.5}, {"temperature": 2}, {"temperature": 2, "top_k": 40, "top_p": 0.5}),
    ],
)
def test_sampling_follows_the_request_the_entry_and_then_the_checkpoint(tmp_path, declared, options, fields, expected):
    assert order(tmp_path, declared, options, **fields).sampler == Sampler(**expected)


def test_a_generation_config_that_was_saved_on_windows_is_read(tmp_path):
    (tmp_path / "generation_config.json").write_bytes(codecs.BOM_UTF8 + b'{"temperature": 0.3}\r\n')
    assert order(tmp_path, None).sampler.temperature == 0.3


@pytest.mark.parametrize("text", ["", '{"temperature": 0.3,}', "[]"])
def test_a_broken_generation_config_is_named(tmp_path, text):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"generation_config\.json is not a JSON object"):
        order(tmp_path, None)


def test_an_answer_has_no_limit_but_the_one_that_it_is_given(tmp_path):
    assert order(tmp_path, {"max_new_tokens": 20, "max_length": 20}).max_tokens is None
    assert order(tmp_path, None, {"max_tokens": 7}).max_tokens == 7
    assert order(tmp_path, None, {"max_tokens": 7}, max_tokens=9).max_tokens == 9
    assert real("qwen3").planner.text(read_text({"prompt": "A"}), bool).order(0).max_tokens is None


def test_a_schema_is_shown_with_its_descriptions_behind_all_that_is_cached():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "description": "How many größere."}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "count", "description": "A count.", "schema": schema}}
    messages, rig = talk("system:A", "user:B", "assistant:C", "user:D"), real("qwen3")
    before, _, after = rig.text(messages).rpartition("<|im_end|>")
    note = (
        f"Give your final answer as JSON that follows this schema:\nA count.\n{json.dumps(schema, ensure_ascii=False)}"
    )
    assert rig.text(messages, response_format=wanted) == f"{before}\n\n{note}<|im_end|>{after}"
    # The next turn's history has no note, so it resumes from just before it.
    start = rig.starts(messages, response_format=wanted)[-1]
    assert before.startswith(start)
    assert len(before) - len(start) < 10
    assert rig.text(messages, response_format={"type": "json_object"}) == rig.text(messages)
