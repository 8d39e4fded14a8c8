import shlex
import sys

import pytest

from workers.contract import installing


@pytest.mark.parametrize(
    ("files", "has_pip", "start"),
    [
        ({}, True, "'/my env/python' -m pip install "),
        ({"pyvenv.cfg": "home = /usr\nuv = 0.9\n"}, False, "uv pip install --python '/my env/python' "),
        ({"pipx_metadata.json": "{}"}, True, "pipx inject mlx-swap "),
        ({}, False, "'/my env/python' -m ensurepip && "),
    ],
    ids=["pip", "uv", "pipx", "bare"],
)
def test_the_step_suits_the_install_and_names_packages_that_an_index_has(tmp_path, monkeypatch, files, has_pip, start):
    (prefix := tmp_path / "mlx-swap").mkdir()
    for name, text in files.items():
        (prefix / name).write_text(text)
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(installing.importlib.util, "find_spec", lambda _: has_pip)
    step = installing.install_step("vlm")
    assert step.startswith(start) and "mlx-swap[" not in step and ";" not in step
    names = [word for word in shlex.split(step) if word.startswith(("mlx-", "aiohttp", "spacy")) and word != "mlx-swap"]
    assert len(names) == 1 and names[0].startswith("mlx-vlm")
