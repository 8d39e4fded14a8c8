"""The router learns what the installed libraries support without importing them."""

import subprocess
import sys

import pytest

from workers.contract import backends

TABLE = "library.tables.NAMES"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a library that counts its imports. Asking is then as in a new router."""
    (tmp_path / "library").mkdir()
    (tmp_path / "library/__init__.py").write_text(f"open({str(tmp_path / 'imports')!r}, 'a').write('x'); print('hi')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def install(code):
        (tmp_path / "library/tables.py").write_text(code)
        backends._answer.cache_clear()

    return install


def test_a_library_is_asked_once_and_again_only_when_it_has_changed(install, tmp_path):
    for names, imports in (("ab", "x"), ("ab", "x"), ("cd", "xx")):
        install(f"NAMES = {{name: name.upper() for name in {names!r}}} | {{('type', 'Class'): 'other'}}")
        assert backends.ask(TABLE) == {name: name.upper() for name in names} | {("type", "Class"): "other"}
        assert (tmp_path / "imports").read_text() == imports
    assert "library" not in sys.modules


def test_a_damaged_answer_is_asked_for_again(install, tmp_path):
    install("NAMES = {'a': 'b'}")
    backends.ask(TABLE)
    next(tmp_path.rglob("backend-*.jsonl")).write_text('{"key": ')
    install("NAMES = {'a': 'b'}")
    assert backends.ask(TABLE) == {"a": "b"}


def test_a_broken_library_gives_its_cause_and_is_not_asked_for_each_model(install, tmp_path):
    install("import not_an_installed_package")
    for _ in range(2):
        with pytest.raises(LookupError, match="No module named 'not_an_installed_package'"):
            backends.ask(TABLE)
    assert (tmp_path / "imports").read_text() == "x"


def test_with_the_pinned_versions_a_first_start_asks_nothing(install, monkeypatch):
    install("")
    monkeypatch.delattr(subprocess, "run")
    assert all(map(backends.ask, backends.TABLES))
    assert backends.may_run("chat", {"model_type": "mistral"}) and backends.may_run("vlm", {"model_type": "Idefics3"})
    assert backends.may_run("chat", {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"]})
    assert not backends.may_run("chat", {"model_type": "quantization", "architectures": ["weights"]})


@pytest.mark.slow
def test_the_packaged_answers_are_what_the_libraries_say():
    printed = subprocess.run([sys.executable, "-m", backends.__name__], capture_output=True, check=True).stdout
    assert printed == backends.PACKAGED_ANSWERS.read_bytes(), "The docstring of backends.py says how to renew them"
