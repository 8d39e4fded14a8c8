"""The boundaries between the packages."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MLX_STACK = {"mlx", "mlx_audio", "mlx_lm", "mlx_vlm", "transformers", "numpy"}
PURE_STDLIB = {"bisect", "collections", "dataclasses", "enum", "heapq", "itertools", "math", "re", "typing"}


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
