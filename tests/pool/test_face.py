"""The pool's boundaries."""

import ast
from pathlib import Path

import router

ROOT = Path(router.__file__).parent
INNARDS = {"fleet", "launcher", "leases", "learned", "stalls", "turned_away", "store", "dispatch", "_scheduler"}


def nodes_of(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_code_outside_the_pool_uses_only_its_face():
    paths = [path for path in ROOT.rglob("*.py") if path.parent != ROOT / "pool"]
    outside = nodes_of(path for path in paths if "pool." in path.read_text())
    attributes = [(path.name, node) for path, node in outside if isinstance(node, ast.Attribute)]
    uses = {(name, node.attr) for name, node in attributes if ast.unparse(node.value).endswith("pool")}
    assert ("server.py", "shut_down") in uses
    assert not {use for use in uses if use[1] in INNARDS}


def test_processes_know_nothing_of_models():
    imported = {node.module for _, node in nodes_of(ROOT.glob("processes/*.py")) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[1] for name in imported if name.startswith(("router", "workers"))} == {"processes"}
