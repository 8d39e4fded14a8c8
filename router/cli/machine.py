"""What `doctor` reports about the machine and the installation."""

import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from router import memory
from router.cli.terminal import size
from router.config import Config
from router.memory.learned import Learned, state_folder
from router.models import blas, hub
from router.models.sizing import Sizing
from workers.contract import backends
from workers.contract.installing import install_step

PROBE_SECONDS = 120
_PACKAGES = ("mlx-swap", "mlx", "mlx-audio", "mlx-lm", "mlx-vlm")
_PROBE = """
import json, mlx.core as mx
mx.eval(mx.ones(4) + 1)
info = mx.device_info() if mx.metal.is_available() else {}
device = info.get("device_name") or mx.default_device().type.name
print(json.dumps({"device": device, "working_set_bytes": info.get("max_recommended_working_set_size")}))
"""


@dataclass(frozen=True)
class Mlx:
    device: str | None = None
    working_set_bytes: int | None = None
    error: str | None = None


def ask_mlx() -> Mlx:
    """In another process, which a broken installation may crash."""
    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Mlx(error=f"no answer in {PROBE_SECONDS} s")
    if probe.returncode:
        return Mlx(error=probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}")
    return Mlx(**json.loads(probe.stdout.splitlines()[-1]))


def describe(config: Config, mlx: Mlx) -> Iterator[tuple[str, str]]:
    system, learned = memory.meter().system(), Learned(state_folder())
    learned.working_set_bytes = mlx.working_set_bytes
    budget = size(Sizing(config, learned, {}).budget_bytes, "off")
    name = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else f"{platform.system()} {platform.release()}"
    yield "platform", f"{name}, {platform.machine()}, Python {platform.python_version()}"
    yield "packages", ", ".join(_versions())
    yield "device", _device(mlx)
    if sys.platform == "linux" and mlx.device == "cpu":
        yield "OpenBLAS", blas.openblas() or "not found. Models run many times faster with libopenblas0-pthread"
    yield "memory", f"{size(system.total_bytes)}, of which {size(system.available_bytes, 'none')} is available"
    yield "budget", budget + (" (auto)" if config.settings.memory_budget is None else "")
    yield "vlm extra", _extra("vlm", backends.has_extra("vlm"), "vision, embedding and rerank models")
    yield "kokoro extra", _extra("kokoro", backends.has_extra("kokoro"), "Kokoro")
    yield "model cache", str(hub.cache_folder())
    yield "state", str(state_folder())


def _versions() -> Iterator[str]:
    for package in _PACKAGES:
        for found in list(importlib.metadata.distributions(name=package))[:1]:
            yield f"{package} {found.version}"


def _device(mlx: Mlx) -> str:
    if mlx.working_set_bytes:
        return f"{mlx.device}, with a Metal working set of {size(mlx.working_set_bytes)}"
    return f"MLX fails: {mlx.error}" if mlx.error else f"{mlx.device}, without Metal"


def _extra(name: str, is_installed: bool, use: str) -> str:
    return "installed" if is_installed else f"not installed. For {use}, run: {install_step(name)}"
