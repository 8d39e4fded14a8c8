"""A llama-swap config becomes a registry that loads and means the same."""

import math
from pathlib import Path

import pytest

from router.cli.init import converted
from router.config import ConfigError
from router.config.llama_swap import convert

SAMPLE = Path(__file__).with_name("llama-swap.yaml")
ENVIRON = {"HOME": "/my home", "SWAP_KEY": "one", "STUDIO_KEY": "two"}


@pytest.fixture
def carry(read, tmp_path):
    """Gives the registry as it loads, and the notes."""

    def carry(content):
        (tmp_path / "theirs.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        conversion = convert(tmp_path / "theirs.yaml")
        return read(converted(conversion).encode(), ENVIRON), conversion.notes

    return carry


def test_commands_macros_and_settings_are_carried_over(carry):
    config, _ = carry(SAMPLE.read_bytes())
    entries = {name: model.entry for name, model in config.models.items()}
    assert list(entries) == ["coder", "écoute", "boxed", "large"]
    coder, ears = entries["coder"], entries["écoute"]
    assert coder.command == (
        *("llama-server", "--port", "${PORT}", "--model", "/my home/models/coder.gguf", "--ctx-size", "16384"),
        *("--alias", "coder", "--chat-template-kwargs", '{"style": "brief"}'),
    )
    assert (coder.env, coder.idle_ttl, coder.load_timeout, coder.preload) == ({"GGML_FLAGS": "a=1"}, 60, 240, True)
    assert coder.defaults == {"temperature": 0.7, "top_p": 0.9}
    assert coder.aliases == {"gpt-4o": {}, "coder:deep": {"reasoning_effort": "high"}}
    assert ears.command == ("whisper-server", "--port", "${PORT}", "--threads", "9010")
    assert (ears.health_path, ears.upstream_model, ears.max_concurrency, ears.idle_ttl) == ("/", "whisper-1", 2, 900)
    assert "${PORT}:8080" in entries["boxed"].command
    assert (entries["large"].url, entries["large"].api_key) == ("http://studio.local:8080", "two")
    assert (config.settings.api_keys, config.settings.max_resident_models) == (("one",), 1)


def test_whatever_is_not_carried_over_is_named_with_its_line(carry):
    places = [note.partition("): ")[0] for note in carry(SAMPLE.read_bytes())[1]]
    assert places == [
        "models.coder.filters (line 31",
        "models.coder.filters.stripParams (line 32",
        "models.coder.description (line 30",
        "models.boxed.cmdStop (line 46",
        "models.broken (line 47",
        "logLevel (line 3",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_way_it_was_saved_changes_nothing(carry, encoding):
    saved = SAMPLE.read_text("utf-8").replace("\n", " \r\n").encode(encoding)
    assert carry(saved)[0].settings == carry(SAMPLE.read_bytes())[0].settings


def test_with_groups_the_budget_decides_and_relative_paths_still_lead_to_their_files(carry, tmp_path):
    (tmp_path / "a.gguf").touch()
    config, notes = carry(
        "globalTTL: 9\ngroups: {g: {members: [a]}}\nmodels: {a: {cmd: llama-server -m a.gguf, ttl: 0}}"
    )
    entry = config.models["a"].entry
    assert (config.settings.max_resident_models, entry.idle_ttl) == (0, math.inf) and "memory_budget" in notes[0]
    assert entry.command == ("llama-server", "-m", str(tmp_path / "a.gguf"), "--port", "${PORT}")


@pytest.mark.parametrize(
    ("top", "cap"),
    [
        ("routing: {router: {use: group, settings: {groups: {g: {members: [a]}}}}}", 0),
        ("profiles: {pair: [a, b]}", 0),
        ("profiles: {work: {pins: {chat: a}}}", 1),
    ],
)
def test_models_run_side_by_side_only_where_they_did(carry, top, cap):
    config, [note] = carry(top + "\nmodels: {a: {cmd: 'serve ${PORT}'}}")
    assert config.settings.max_resident_models == cap and note.startswith(top.partition(":")[0])


def test_a_models_own_timeout_and_paths_are_carried_over_and_another_address_is_named(carry, tmp_path):
    (tmp_path / "a.gguf").touch()
    config, [note] = carry(
        "models:\n  a:\n    cmd: serve --model=a.gguf ${PORT}\n    proxy: http://127.0.0.2:${PORT}\n"
        "    healthCheckTimeout: 700\n    unlisted: false"
    )
    entry = config.models["a"].entry
    assert (entry.command[1], entry.load_timeout) == (f"--model={tmp_path}/a.gguf", 700)
    assert note.startswith("models.a.proxy (line 4)")


@pytest.mark.parametrize("flag", ["--api-key ${env.SWAP_KEY}", "--api-key=one,two"])
def test_a_server_that_wants_a_key_is_sent_it(carry, flag):
    config, [note] = carry(f"models:\n  a:\n    cmd: llama-server {flag}")
    assert config.models["a"].entry.api_key == "one" and "`api_keys`" in note


MULTIPLYING = "{m0: x, " + ", ".join(f"m{n + 1}: '${{m{n}}}${{m{n}}}'" for n in range(30)) + "}"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{cmd: 'serve --key secret'}", "where to listen"),
        ("{cmd: 'cd secret && serve ${PORT}'}", "no shell"),
        ("{cmd: 'serve \"secret ${PORT}'}", "no closing quotation"),
        ("{cmd: '${a}', macros: {a: 'secret ${a}'}}", "refers to itself"),
        ("{cmd: '${m30}', macros: " + MULTIPLYING + "}", "over 1,000,000 characters"),
        ("{cmd: [serve]}", "has no cmd"),
        ("{cmd: 'serve ${PORT}', ttl: secret}", "ttl must be a number"),
        ("{cmd: 'serve ${PORT}', env: [secret]}", "NAME=value"),
        ("secret", "`key: value`"),
    ],
    ids=range(9),
)
def test_a_model_that_cannot_be_converted_is_left_out_with_the_cause(carry, entry, cause):
    config, [note] = carry("models:\n  good: {cmd: 'serve ${PORT}'}\n  bad: " + entry)
    assert list(config.models) == ["good"] and cause in note and "secret" not in note


def test_each_kind_of_file_given_as_the_other_is_told_apart(read, carry):
    with pytest.raises(ConfigError, match=r"mlx-swap init --from registry\.yaml"):
        read(SAMPLE.read_bytes())
    with pytest.raises(ConfigError, match="no llama-swap config"):
        carry("models: {a: {model: a/b}}")
