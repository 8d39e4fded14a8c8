import os

import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder and hub cache, and a PATH on which llama-server is a program that is never run."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
    return tmp_path
