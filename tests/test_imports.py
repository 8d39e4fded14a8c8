"""The boundaries between the packages."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MLX_STACK = {"mlx", "mlx_audio", "mlx_lm", "mlx_vlm", "transformers", "numpy"}
PURE_STDLIB = {"bisect", "collections", "dataclasses", "enum", "heapq", "itertools", "math", "re", "typing"}
PURE_STDLIB |= {"operator"}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def top_level_imports(package):
    return {name.split(".")[0] for path in (ROOT / package).rglob("*.py") for name in imports_in(path)}


def test_the_router_imports_no_mlx_directly_or_through_anything_else():
    assert not top_level_imports("router") & MLX_STACK
    files = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "router").rglob("*.py"))
    modules = [".".join(file.parts) for file in files if not file.name.startswith("__")]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert "router.server" in loaded.split()
    assert not {name.split(".")[0] for name in loaded.split()} & MLX_STACK


def test_workers_import_nothing_of_the_router():
    assert "router" not in top_level_imports("workers")


def test_the_router_takes_from_the_workers_only_their_contract():
    names = {name for path in (ROOT / "router").rglob("*.py") for name in imports_in(path)}
    assert not {name for name in names if name.startswith("workers") and not name.startswith("workers.contract")}


def test_every_package_that_is_imported_is_declared():
    def canonical(requirement):
        return re.sub(r"[-_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = set(map(canonical, [*project["dependencies"], *extras["vlm"], *extras["kokoro"]]))
    # The last two are Python 3.14's zstd and its backport, of which only one is there.
    own = {*sys.stdlib_module_names, "router", "workers", "compression", "backports"}
    providers = importlib.metadata.packages_distributions()
    imported = (top_level_imports("router") | top_level_imports("workers")) - own
    assert not {name for name in imported if not declared & set(map(canonical, providers.get(name, [name])))}


def test_the_dialects_do_no_io():
    assert not top_level_imports("router/dialects") & {"aiohttp", "asyncio", "os", "pathlib", "socket", "tempfile"}


def test_the_engines_planner_has_no_clock_and_neither_it_nor_the_cache_uses_mlx():
    engine = ROOT / "workers/text/engine"
    assert {name.split(".")[0] for name in imports_in(engine / "planner.py")} <= PURE_STDLIB | {"workers"}
    for file in ("jobs.py", "interface.py", "cache/tree.py", "cache/store.py"):
        assert not [name for name in imports_in(engine / file) if name.startswith("mlx")]


SCHEDULER = [
    *sorted(ROOT.glob("router/scheduler/**/*.py")),
    ROOT / "router/units.py",
    ROOT / "router/memory/readings.py",
]


@pytest.mark.parametrize("path", SCHEDULER, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_scheduler_has_no_io_no_clock_and_no_await(path):
    own = ("router.scheduler", "router.units", "router.memory.readings")
    assert {name.split(".")[0] for name in imports_in(path) if not name.startswith(own)} <= PURE_STDLIB
    for node in ast.walk(ast.parse(path.read_text())):
        assert not isinstance(node, ast.AsyncFunctionDef)
        assert not (isinstance(node, ast.Name) and node.id in ("open", "print", "input", "__import__"))
