"""A request default that a built-in worker would ignore is named, with what it takes instead."""

import pytest

from router.config import Config
from router.config.schema import Entry, Settings
from router.memory.learned import Learned
from router.models.defaults import ignored
from router.models.registry import Registry
from tests.support.hub import fake_model, write_files


def warnings(kind, **entry):
    entry = entry if "url" in entry else {"model": "acme/one"} | entry
    return list(ignored(Config(Settings()).model("one", Entry(**entry)), kind))


@pytest.mark.parametrize(
    ("kind", "field", "advice"),
    [
        ("chat", "temprature", "the chat worker doesn't read it. Did you mean 'temperature'?"),
        ("vlm", "num_predict", "Did you mean 'max_tokens'?"),
        ("chat", "repeat_penalty", "Did you mean 'repetition_penalty'?"),
        ("chat", "system_prompt", "Did you mean 'system'?"),
        ("chat", "num_ctx", "Set 'context_length' in the entry's `options`"),
        ("chat", "kv_bits", "Set 'kv_bits' in the entry's `options`"),
        ("chat", "keep_alive", "'idle_ttl' is a key of the entry itself"),
        ("chat", "priority", "'priority' is a key of the entry itself"),
        ("chat", "instructions", "counts only in the Responses API. For every API, use 'system'"),
        ("tts", "vioce", "Did you mean 'voice'?"),
        ("stt", "lang", "Did you mean 'language'?"),
        ("embedding", "dimension", "Did you mean 'dimensions'?"),
        (None, "temprature", "no built-in worker reads it. Did you mean 'temperature'?"),
    ],
)
def test_an_ignored_default_is_named_with_the_nearest_that_works(kind, field, advice):
    [warning] = warnings(kind, defaults={field: 1})
    assert warning.startswith(f"the default {field!r} ") and warning.endswith(advice)


def test_an_aliass_default_is_named_with_it_and_a_speech_model_has_no_system_prompt():
    own, aliased = warnings("tts", system="Be brief.", aliases={"deep": {"voice": "a", "speeed": 2}})
    assert own.startswith("the default 'system' is ignored") and "'speeed' of the alias 'deep'" in aliased


def test_what_takes_effect_is_not_named():
    aliases = {"a": {"priority": "high", "system": "Hi", "service_tier": "flex", "gone": None, "top_k": 4}}
    assert not warnings("chat", system="Be brief.", defaults={"reasoning_effort": "low"}, aliases=aliases)
    assert not warnings("stt", defaults={"timestamp_granularities[]": "word"})
    assert not warnings(None, defaults={"voice": "a"})
    assert not warnings(None, url="http://127.0.0.1:9", defaults={"mirostat": 2})


async def test_the_log_names_each_once_when_a_reload_adds_it_or_the_files_arrive(home, caplog):
    def config(**defaults):
        return Config(Settings(models={"one": Entry(model=str(home / "one"), defaults=defaults)}))

    def named():
        return [line.split("'")[1] for line in caplog.messages if line.startswith("one: the default")]

    registry = Registry(config(), Learned(home / "state"), lambda _: None)
    await registry.apply(config(voice="a"))
    assert named() == []
    write_files(home / "one", fake_model())
    await registry.relocate(registry.models["one"])
    assert named() == ["voice"]
    await registry.apply(config(voice="a", temp=1))
    assert named() == ["voice", "temp"]


def test_a_number_that_cannot_be_read_is_named():
    [warning] = warnings("chat", defaults={"temperature": "0,7"})
    assert "'temperature' must be a number" in warning
