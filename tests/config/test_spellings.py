"""Registries as people type and save them."""

import math
from pathlib import Path

import pytest

from router import memory
from router.config import Key
from router.units import format_duration, format_size

PLAIN = """\
memory_budget: 8GB
models:
  écoute:
    command: serve --port ${PORT}
    aliases: [whisper-1]
"""


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(PLAIN.encode("utf-8-sig"), id="bom"),
        pytest.param(PLAIN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(PLAIN.replace("\n", "\r").encode(), id="cr"),
        pytest.param(PLAIN.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(PLAIN.encode("utf-16-be"), id="utf-16 without a bom"),
        pytest.param(PLAIN.replace(" ", "\xa0").encode(), id="no-break spaces"),
        pytest.param(f"---\n{PLAIN}...\n".encode(), id="document markers"),
        pytest.param(PLAIN.replace("\n", "  # note\n\n").rstrip().encode(), id="comments"),
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(read, saved):
    assert read(saved).settings == read(PLAIN).settings


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("memory_budget", "8 gb", 8 * 10**9),
        ("memory_budget", "1.5GiB", 3 * 2**29),
        ("memory_budget", "'2000000000'", 2 * 10**9),
        ("memory_budget", "50 %", memory.meter().system().total_bytes // 2),
        ("memory_budget", "Auto", None),
        ("memory_budget", "off", math.inf),
        ("memory_budget", "~", None),
        ("memory_pressure_threshold", "OFF", math.inf),
        ("idle_ttl", "'90'", 90),
        ("idle_ttl", "1h30m", 5400),
        ("idle_ttl", "1 hour 15 minutes", 4500),
        ("idle_ttl", "250ms", 0.25),
        ("idle_ttl", "0", math.inf),
        ("idle_ttl", "never", math.inf),
        ("idle_ttl", "", math.inf),
        ("port", '"8080"', 8080),
        ("port", "08080", 8080),
        ("wire_memory", "off", False),
        ("allow_remote_media", "Yes", True),
        ("eviction", "LRU", "lru"),
        ("api_keys", "0123", ("0123",)),
        ("prefetch", "off", "off"),
        ("wyoming_port", "off", None),
        ("wyoming_port", "0", 0),
        ("prompt_store_size", "auto", None),
        ("discover", "Yes", True),
        ("discover", "~/models", ("~/models",)),
    ],
)
def test_a_value_is_read_as_it_was_meant(read, key, written, value):
    assert getattr(read(f"{key}: {written}").settings, key) == value


def test_names_stay_text_whatever_they_look_like(read):
    config = read("""
        models:
          3.5: {model: a/b, aliases: [3.50, on, 010], revision: 1e5}
          no: {model: a/b, env: {DEBUG: 1, FAST: true}}
        """)
    assert list(config.models) == ["3.5", "no"]
    assert list(config.models["3.5"].entry.aliases) == ["3.50", "on", "010"]
    assert config.models["3.5"].entry.revision == "1e5"
    assert config.models["no"].entry.env == {"DEBUG": "1", "FAST": "true"}


def test_a_name_may_have_a_joiner(read):
    name = "\U0001f469\u200d\U0001f4bb"
    config = read(f"api_keys: [{{key: k, name: {name}}}]\nmodels: {{{name}: {{model: a/b}}}}")
    assert (config.keys[0].name, list(config.models)) == (name, [name])


def test_request_defaults_are_typed_as_in_json(read):
    config = read("models: {a: {model: a/b, aliases: {b: {language: no, speed: 0.9, stream: true, voice: '7'}}}}")
    assert config.models["a"].entry.aliases["b"] == {"language": "no", "speed": 0.9, "stream": True, "voice": "7"}


def test_paths_start_from_home_or_from_the_file(read, tmp_path):
    (tmp_path / "local/voice").mkdir(parents=True)
    config = read("""
        allow_paths: [clips]
        models:
          home: {model: ~/voice}
          beside: {model: local/voice}
          hub: {model: owner/name}
          stranger: {model: ~nobody-has-this-name/voice}
        """)
    folders = [model.folder for model in config.models.values()]
    assert folders[:3] == [(Path.home() / "voice").resolve(), tmp_path / "local/voice", None]
    assert config.allow_paths == (str(tmp_path / "clips"),)


def test_a_command_is_split_before_its_variables_are_filled_in(read):
    text = """
        models:
          a:
            command: |
              serve --port ${PORT} \\
              # --verbose
              -m ${FILE} --title 'two words' ~/x $${KEPT}
        """
    command = read(text, {"FILE": "my model.gguf", "PORT": "1"}).models["a"].entry.command
    home = str(Path.home() / "x")
    assert command == ("serve", "--port", "${PORT}", "-m", "my model.gguf", "--title", "two words", home, "${KEPT}")


@pytest.mark.parametrize(
    "written",
    [
        ">\n  serve ${PORT}\n    -m 'a b'\n  # --ctx 4096\n  --temp 0.7",
        ">-\n  serve ${PORT}\n  # it's off: --ctx 4096\n  -m 'a\n  b'\n\n  --temp 0.7\n",
        "> # serve\n  serve ${PORT}  # the port\n  -m a\\ b\n  --temp 0.7 # warm",
        "|\n  serve ${PORT} \\ \n  -m 'a b' \\\t\n  --temp \\  # warm\n  0.7 \\\n",
        '>\n  serve \\\n  ${PORT} \\ \n  -m "a b" \\\n  --temp \\\n  0.7',
        "serve \\\n  ${PORT} -m 'a b'\n  --temp \\\n  0.7",
        "serve ${PORT} \\ -m a' 'b \\ --temp 0.7",
        "'serve ${PORT} \\\n  -m \"a b\" # name\n  --temp 0.7'",
        "&anchor >\n  serve ${PORT}\n  #--ctx 4096\n  -m 'a b' --temp 0.7",
    ],
    ids=range(9),
)
def test_a_commands_comments_and_backslashes_end_with_their_line(read, written):
    config = read("models:\n a:\n  command: " + written.replace("\n", "\n  "))
    assert config.models["a"].entry.command == ("serve", "${PORT}", "-m", "a b", "--temp", "0.7")


def test_a_hash_in_quotes_or_in_a_word_is_text(read):
    config = read("models:\n a:\n  command: |\n   serve ${PORT} #fff a#b '#' '' \"one\n   # two\" ${PROMPT_STORE}")
    assert config.models["a"].entry.command[2:] == ("#fff", "a#b", "#", "", "one\n# two", "${PROMPT_STORE}")


def test_a_key_may_be_plain_or_have_a_name_a_priority_and_models(read):
    config = read("""
        api_keys: [0123, {key: b, name: jobs, priority: Low, models: [fast, Q*]}]
        admin_keys: {key: c}
        models: {a: {model: a/b, aliases: [fast]}, qwen: {model: a/c}}
        """)
    plain, jobs, admin = config.keys
    assert (plain, admin) == (Key("0123"), Key("c", admin=True)) and (jobs.name, jobs.priority) == ("jobs", "low")
    assert jobs.allows("fast", "a") and jobs.allows("qwen") and not jobs.allows("a") and plain.allows("a")


def test_keys_that_start_with_x_hold_anchors_and_are_not_read(read):
    config = read("x-warm: &warm {temperature: 0.9}\nx-note: ${UNSET}\nmodels: {a: {model: a/b, defaults: *warm}}")
    assert config.models["a"].entry.defaults == {"temperature": 0.9}


def test_an_entry_can_borrow_from_another(read):
    config = read("models:\n  a: &shared {model: a/b, idle_ttl: 5, memory: 1GB}\n  b: {<<: *shared, idle_ttl: 9}")
    assert (config.models["b"].entry.memory, config.models["b"].entry.idle_ttl) == (10**9, 9)


def test_figures_are_printed_in_the_nearest_unit():
    assert list(map(format_size, (0, 999_900, 151 * 10**6, 999_900_000))) == ["0 B", "1 MB", "151 MB", "1.0 GB"]
    assert list(map(format_duration, (0.04, 2, 90, 900, 5400))) == ["40 ms", "2 s", "1m30s", "15m", "1h30m"]


def test_a_well_known_default_has_its_type_however_it_is_written(read):
    entry = (
        read(
            """
        models:
          a:
            model: a/b
            defaults:
              max_tokens: "2000"
              seed: ${SEED}
              temperature: .7
              enable_thinking: off
              stop: "2000"
              language: no
            aliases:
              b: {top_p: "0.9", chat_template_kwargs: {enable_thinking: No}}
        """,
            {"SEED": "9007199254740993"},
        )
        .models["a"]
        .entry
    )
    numbers = {"max_tokens": 2000, "seed": 9007199254740993, "temperature": 0.7}
    assert entry.defaults == numbers | {"enable_thinking": False, "stop": "2000", "language": "no"}
    assert entry.aliases["b"] == {"top_p": 0.9, "chat_template_kwargs": {"enable_thinking": False}}


def test_a_well_known_option_has_its_type_however_it_is_written(read):
    text = """
        models:
          a:
            model: a/b
            options:
              context_length: ${CONTEXT}
              prompt_cache_bytes: "0"
              chat_template_args: {enable_thinking: off}
              voice: "7"
        """
    assert read(text, {"CONTEXT": "4096"}).models["a"].entry.options == {
        "context_length": 4096,
        "prompt_cache_bytes": 0,
        "chat_template_args": {"enable_thinking": False},
        "voice": "7",
    }
