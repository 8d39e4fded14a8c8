"""A llama-swap config becomes a registry that loads and means the same."""

import math
import shlex
from pathlib import Path

import pytest

from router.cli.init import converted
from router.config import ConfigError
from router.config.llama_swap import convert
from router.models.names import Names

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


def test_a_key_is_found_in_the_text_of_a_script(carry):
    config, _ = carry("models:\n  a:\n    cmd: sh -c 'llama-server --api-key \"one\" --port ${PORT}'")
    assert config.models["a"].entry.api_key == "one"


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


def fields_by_name(config):
    return {
        name: {k: v for k, v in each.defaults.items() if v is not None} for name, each in Names(config).targets.items()
    }


def test_the_fields_set_for_one_id_reach_only_that_id(carry):
    config, _ = carry("""
models:
  a:
    cmd: serve ${PORT}
    aliases: [plain]
    filters:
      setParams: {top_p: 0.9, model: other, chat_template_kwargs: {style: brief}}
      setParamsByID:
        ${MODEL_ID}: {top_p: 0.5, seed: 1, chat_template_kwargs.enable_thinking: false}
        a:hot: {"temperature?": 2, "top_p?": 0.1}
""")
    shared = {"top_p": 0.9, "chat_template_kwargs": {"style": "brief"}}
    assert fields_by_name(config) == {
        "a": {"top_p": 0.5, "seed": 1, "chat_template_kwargs": {"style": "brief", "enable_thinking": False}},
        "plain": shared,
        "a:hot": shared | {"temperature": 2},
    }


def test_the_fields_set_for_one_model_of_a_peer_reach_only_that_model(carry):
    config, notes = carry("""
peers:
  studio:
    proxy: http://studio.local:8080
    models: [one, two]
    filters: {setParams: {top_p: 0.9}, setParamsByID: {two: {seed: 1}, studio: {seed: 2}}}
""")
    assert fields_by_name(config) == {"one": {"top_p": 0.9}, "two": {"top_p": 0.9, "seed": 1}}
    assert "'studio' is none of this peer's models" in notes[1]


@pytest.mark.parametrize(
    "command",
    [
        'bash -c "server --port @"',
        "sh -c 'cd /srv/9000 && exec server -c 9000 --port=@ 2>log-9000.txt'",
        "sh -c 'server --port @ & wait-for http://localhost:@/health; wait'",
        "env SERVER_PORT=@ server --seed 19000",
        "server --listen 0.0.0.0:@ --batch 9000",
        "server -p@ --support 9000",
        'server --config \'{"port": @, "tokens": 9000}\'',
        "docker run -p 127.0.0.1:@:9000 --name llama-9000 image --port 9000",
        "ssh -L @:localhost:9000 studio server --port 9000",
    ],
)
def test_a_fixed_port_is_replaced_wherever_it_stands_and_no_other_number_is(carry, command):
    config, notes = carry(
        f"models:\n  a:\n    proxy: http://127.0.0.1:9000\n    cmd: |\n      {command}".replace("@", "9000")
    )
    assert (config.models["a"].entry.command, notes) == (tuple(shlex.split(command.replace("@", "${PORT}"))), [])


@pytest.mark.parametrize(("port", "proxy"), [("9000", "9000"), ("${PORT}", "${PORT}")])
def test_the_port_and_the_key_may_stand_in_env(carry, port, proxy):
    env = f"['LLAMA_ARG_PORT={port}', LLAMA_API_KEY=one]"
    config, _ = carry(f"models:\n  a:\n    cmd: ./start.sh\n    proxy: http://localhost:{proxy}\n    env: {env}")
    entry = config.models["a"].entry
    assert (entry.command, entry.env["LLAMA_ARG_PORT"], entry.api_key) == (("./start.sh",), "${PORT}", "one")


def test_a_port_that_no_flag_names_is_replaced_with_a_note_unless_it_is_one_of_several_numbers(carry):
    config, [guessed, left_out] = carry("""
models:
  a: {cmd: ./start.sh 9000, proxy: "http://localhost:9000"}
  b: {cmd: ./start.sh 9000 9000, proxy: "http://localhost:9000"}
  c: {cmd: llama-server -c 8080, proxy: "http://localhost:8080"}
""")
    commands = {name: " ".join(model.entry.command) for name, model in config.models.items()}
    assert commands == {"a": "./start.sh ${PORT}", "c": "llama-server -c 8080 --port ${PORT}"}
    assert guessed.startswith("models.a.cmd") and "where to listen" in left_out
