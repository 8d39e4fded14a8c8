import contextlib
import os
import sys
from pathlib import Path

import pytest
import yaml

from router.config import Sources, load
from router.journal import Journal
from router.memory.learned import Learned
from router.pool import builtin, monitor
from router.pool.pool import Pool


@pytest.fixture
def configure(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLX_SWAP_", "MLX_AUDIO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLX_SWAP_STATE_DIR", str(tmp_path / "state"))

    def configure(**registry):
        settings = {"memory_pressure_threshold": "off", "spare_workers": 0, "prefetch": "off", **registry}
        (tmp_path / "registry.yaml").write_text(yaml.safe_dump(settings))
        return load(Sources(tmp_path / "registry.yaml", {}))

    return configure


@pytest.fixture
async def start_pool(configure, tmp_path, monkeypatch):
    """Starts a pool in this process. Its workers are real processes, with a puppet for each built-in one."""
    monkeypatch.setattr(builtin, "PYTHON_MODULE", (sys.executable, "-S", str(Path(__file__).with_name("puppet.py"))))
    monkeypatch.setattr(monitor, "INTERVAL_SECONDS", 0.05)
    async with contextlib.AsyncExitStack() as stack:

        async def start(**registry):
            pool = Pool(configure(**registry), Learned(tmp_path / "state"), Journal())
            return await stack.enter_async_context(monitor.running(pool))

        yield start
