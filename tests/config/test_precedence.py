import math

import pytest

from router.config import Sources, load

MLX_AUDIO = {"MLX_AUDIO_MAX_RESIDENT_MODELS": "2", "MLX_AUDIO_MODEL_IDLE_TTL_SECONDS": "2"}
MLX_SWAP = {"MLX_SWAP_MAX_RESIDENT_MODELS": "3", "MLX_SWAP_IDLE_TTL": "3"}
FILE = """
    max_resident_models: 1
    idle_ttl: 1
    models:
      plain: {model: a/b}
      own: {model: a/c, idle_ttl: 9}
      never: {model: a/d, idle_ttl: 0}
    """


def test_by_default_there_is_no_cap_and_no_ttl():
    settings = load(Sources(environ={})).settings
    assert (settings.max_resident_models, settings.idle_ttl) == (0, math.inf)


@pytest.mark.parametrize(
    ("environ", "flag", "winner"),
    [
        pytest.param({}, None, 1, id="file"),
        pytest.param(dict.fromkeys(MLX_SWAP, ""), None, 1, id="an empty variable is unset"),
        pytest.param(MLX_AUDIO, None, 2, id="MLX_AUDIO"),
        pytest.param(MLX_AUDIO | MLX_SWAP, None, 3, id="MLX_SWAP"),
        pytest.param(MLX_AUDIO | MLX_SWAP, "4", 4, id="flag"),
        pytest.param(MLX_AUDIO | MLX_SWAP, "0", 0, id="a flag of 0"),
    ],
)
def test_the_nearest_source_wins_and_a_models_own_key_beats_all(read, environ, flag, winner):
    config = read(FILE, environ, flags={"max_resident_models": flag, "idle_ttl": flag})
    assert config.settings.max_resident_models == winner
    assert [model.entry.idle_ttl for model in config.models.values()] == [winner or math.inf, 9, math.inf]


def test_lists_and_mappings_in_variables_are_separated_by_commas(read):
    environ = {"MLX_SWAP_API_KEYS": "one, two", "MLX_SWAP_DEFAULT_MODELS": "chat=plain,tts=own"}
    settings = read(FILE + "api_keys: ['${OVERRIDDEN}']", environ).settings
    assert (settings.api_keys, settings.default_models) == (("one", "two"), {"chat": "plain", "tts": "own"})


def test_serves_flags_reach_the_running_router(router):
    flags = ("--max-resident-models", 4, "--model-idle-ttl-seconds", 4000, "--memory-budget", "3GB")
    router.start(*flags, env=MLX_AUDIO | MLX_SWAP, models={"a": router.standin("a")})
    router.load("a")
    status = router.status()
    assert (status["max_resident_models"], status["memory"]["budget_bytes"]) == (4, 3 * 10**9)
    assert 3000 < status["models"][0]["expires_in_seconds"] <= 4000


def test_models_are_discovered_with_no_registry_on_loopback_or_where_asked(read, tmp_path):
    assert load(Sources(environ={})).discover == () and read("port: 1").discover is None
    assert load(Sources(flags={"host": "0.0.0.0"}, environ={}, no_auth=True)).discover is None
    assert load(Sources(environ={"MLX_SWAP_DISCOVER": "false"})).discover is None
    assert read("port: 1", {"MLX_SWAP_DISCOVER": "a, /b"}).discover == (tmp_path / "a", tmp_path.parents[-1] / "b")
    flags = {"discover": "true", "wyoming_port": "off", "api_keys": "k", "admin_keys": ""}
    config = read("wyoming_port: 1\nadmin_keys: [a]", flags=flags)
    assert (config.discover, config.settings.wyoming_port, [each.key for each in config.keys]) == ((), None, ["k"])
