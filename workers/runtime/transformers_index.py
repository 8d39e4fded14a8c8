"""A cache for the index of models that transformers builds, twice, by reading thousands of its own files on import.

That is nearly half of a worker's imports, and the result changes only with the installed release.
"""

import contextlib
import hashlib
import importlib.abc
import importlib.machinery
import marshal
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

_MODULE = "transformers.utils.import_utils"
_SCAN = "create_import_structure_from_path"


def install() -> None:
    """Call it before transformers is imported. The scan runs during that import, so only a hook is early enough."""
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        # A checkout that is being edited can change without its folder's time doing so.
        if spec is None or spec.origin is None or "site-packages" not in Path(spec.origin).parts:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        setattr(module, _SCAN, _cached(getattr(module, _SCAN), Path(self.path).parents[1] / "models"))


def _cached(scan: Callable[[Any], Any], models: Path) -> Callable[[Any], Any]:
    whole = (str(models), str(models / "__init__.py"))

    def scan_once(path: Any) -> Any:
        if str(path) not in whole:
            return scan(path)
        name = hashlib.sha256(str(models).encode()).hexdigest()[:16]
        file = platformdirs.user_cache_path("mlx-swap") / f"transformers-index-{name}"
        stamp = [(stat.st_ino, stat.st_mtime_ns) for stat in map(os.stat, whole)]
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            stored_stamp, index = marshal.loads(file.read_bytes())
            if stored_stamp == stamp:
                return index
        index = scan(path)
        with contextlib.suppress(OSError, ValueError):
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(marshal.dumps((stamp, index)))
            unfinished.replace(file)
        return index

    return scan_once
