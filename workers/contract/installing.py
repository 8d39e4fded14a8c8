"""The command that adds a missing package to this very install, since no worker would look anywhere else.

It names the packages and never `mlx-swap[extra]`: the project is on no index, and the checkout or wheel that it was
installed from may be gone.
"""

import importlib.metadata
import importlib.util
import shlex
import shutil
import sys
from pathlib import Path

_PROJECT = "mlx-swap"


def install_step(extra: str) -> str:
    from packaging.requirements import Requirement

    try:
        declared = [Requirement(line) for line in importlib.metadata.requires(_PROJECT) or []]
    except importlib.metadata.PackageNotFoundError:  # it runs from a checkout that was never installed
        return install_packages(f"{Path(__file__).parents[2]}[{extra}]")
    wanted = []
    for requirement in declared:
        marker, requirement.marker = requirement.marker, None
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            wanted.append(str(requirement))
    return install_packages(*wanted)


def install_packages(*requirements: str) -> str:
    prefix, python, packages = Path(sys.prefix), shlex.quote(sys.executable), shlex.join(requirements)
    if (prefix / "pipx_metadata.json").exists():
        return f"pipx inject {shlex.quote(prefix.name)} {packages}"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {packages}"
    if _was_made_by_uv(prefix) or shutil.which("uv"):
        return f"uv pip install --python {python} {packages}"
    return f"{python} -m ensurepip && {python} -m pip install {packages}"


def _was_made_by_uv(prefix: Path) -> bool:
    settings = prefix / "pyvenv.cfg"
    return settings.exists() and any(line.startswith(b"uv =") for line in settings.read_bytes().splitlines())
