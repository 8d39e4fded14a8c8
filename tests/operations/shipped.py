"""The files in config/, and the programs that run them."""

import contextlib
import subprocess
from pathlib import Path

import httpx

from tests.support.router import wait_for

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "config"


def edited(name, replacements):
    """A shipped file with these changes and no others."""
    text = (CONFIG / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


@contextlib.contextmanager
def serving(command, port, ready_path, **options):
    """Run a server, and give a client for it once it is ready."""
    limits = httpx.Limits(max_connections=None)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, limits=limits)

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get(ready_path).is_success

    with subprocess.Popen(command, **options) as process, client:
        try:
            wait_for(is_ready, interval=0.1)
            client.process = process
            yield client
        finally:
            process.kill()
