import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.hub import fake_model, whisper_conversion, write_files
from tests.support.models import WHISPER, snapshot

EXAMPLES = Path(__file__).parents[2] / "config"
PYTHON = json.dumps(sys.executable)


@pytest.fixture
def check(cli, tmp_path):
    def run(text, *flags, **expected):
        (tmp_path / "registry.yaml").write_text(text)
        return cli("check", "registry.yaml", *flags, **expected)

    return run


def test_it_prints_what_would_run_and_no_key(check, tmp_path):
    snapshot(WHISPER)
    (tmp_path / "coder.gguf").write_bytes(bytes(2 * 10**6))
    result = check(
        f"""
        memory_budget: 8 gb
        idle_ttl: 15m
        api_keys: [secret-1]
        admin_keys: ['${{ADMIN}}']
        models:
          ears: {{model: {WHISPER}, aliases: [whisper-1], pinned: true}}
          '[red]new': {{model: nobody/absent, revision: v2, kind: tts, env: {{HF_TOKEN: secret-2}}}}
          coder: {{command: [{PYTHON}, -m, coder.gguf, --api-key, secret-3, '${{PORT}}'], memory: 3GB}}
          far: {{url: 'http://127.0.0.1:9', api_key: secret-4}}
        """,
        env={"ADMIN": "secret-5"},
    )
    rows = {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in result.stdout.splitlines())}
    assert rows["budget"] == ["8.0 GB"]
    assert re.fullmatch(r"\d+ MB", rows["ears"].pop(1))
    assert rows["ears"] == ["stt", "cached, 151 MB", "pinned", WHISPER, "whisper-1"]
    assert rows["[red]new"] == ["tts", "unknown", "to download", "until idle 15m", "nobody/absent@v2", "-"]
    assert rows["coder"][:3] == ["command", "3.0 GB", "local, 2 MB"] and rows["coder"][4].endswith("coder.gguf")
    assert rows["far"][0] == "url"
    assert "secret" not in result.stdout and not result.stderr


def test_every_mistake_is_reported_with_its_place(check):
    result = check("idle_tl: 5m\nmodels:\n  a:\n    model: a/b\n    memory: lots\n", status=1)
    assert sorted(result.stderr.splitlines()) == [
        "registry.yaml:1: idle_tl: unknown key. Did you mean 'idle_ttl'?",
        "registry.yaml:5: models.a.memory: this is not a size. Write it like 512MB, 1.5GB, 8GiB or 50%",
    ]


def test_pins_that_cannot_fit_are_an_error(check):
    entry = "{model: nobody/absent, pinned: true, memory: 3GB}"
    result = check(f"memory_budget: 5GB\nmodels:\n  a: {entry}\n  b: {entry}\n", status=1)
    assert "6.0 GB (a 3.0 GB, b 3.0 GB), but the budget is 5.0 GB" in result.stderr


def test_models_that_could_never_load_are_warnings_unless_strict(check):
    text = """
        memory_budget: 5GB
        models:
          pin: {model: nobody/absent, pinned: true, memory: 3GB}
          large: {model: nobody/absent, memory: 4GB}
          lost: {command: 'no-such-program ${PORT}'}
        """
    warnings = check(text).stderr
    assert "large can never be loaded: it needs 4.0 GB, and the pins leave 2.0 GB" in warnings
    assert "lost can't be loaded: 'no-such-program' is not a program" in warnings
    assert check(text, "--strict", status=1).stderr == warnings


def test_an_open_address_needs_the_same_flag_as_serve(check):
    assert "Set api_keys, or pass --no-auth" in check("host: 0.0.0.0\n", status=1).stderr
    assert "http://0.0.0.0" in check("host: 0.0.0.0\n", "--no-auth").stdout


def test_the_first_example_has_no_warning_and_asks_the_hub_nothing(cli, hub):
    assert cli("check", EXAMPLES / "example.yaml", "--strict", env=hub.env).stdout.count("to download") == 2
    assert not hub.requests


def test_serve_reports_a_bad_registry_in_the_logs_format(cli, tmp_path):
    (tmp_path / "registry.yaml").write_text("prot: 1\n")
    message = "registry.yaml:1: prot: unknown key. Did you mean 'port'?"
    assert cli("serve", "-c", "registry.yaml", status=1).stderr == message + "\n"
    as_json = json.loads(cli("serve", "-c", "registry.yaml", "--log-format", "json", status=1).stderr)
    assert (as_json["level"], as_json["message"]) == ("error", message)


def test_it_warns_of_all_that_the_entries_and_the_files_show(check, tmp_path):
    for name in ("typo", "bare", "fine"):
        write_files(tmp_path / name, fake_model())
    write_files(tmp_path / "ears", whisper_conversion())
    (tmp_path / "bare/config.json").unlink()
    text = f"""
        wyoming_port: 10300
        default_models: {{embedding: fine}}
        models:
          typo: {{model: ./typo, options: {{tmp: 1}}}}
          bare: {{model: ./bare}}
          lora: {{model: ./fine, options: {{adapter_path: gone}}}}
          lost: {{command: [{PYTHON}, -m, gone.gguf, '${{PORT}}']}}
          fine: {{model: ./fine}}
          ears: {{model: ./ears, options: {{beem: 5}}}}
        """
    causes = ["nothing to serve", "of kind chat", "option 'tmp'", "lacks config.json", "adapter_path", "gone.gguf"]
    causes += ["ears: the option 'beem' has no effect"]
    warnings = check(text).stderr.splitlines()
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_it_names_a_default_that_the_worker_would_ignore(check):
    text = "models: {a: {model: nobody/absent, kind: chat, system: Hi, aliases: {b: {max_token: 5}}}}"
    [warning] = check(text, "--strict", status=1).stderr.splitlines()
    assert "a: the default 'max_token' of the alias 'b' is ignored" in warning and "'max_tokens'?" in warning
