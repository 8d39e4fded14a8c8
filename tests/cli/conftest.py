import socket
import subprocess

import pytest

from tests.support.hub import Hub
from tests.support.router import MLX_SWAP, clean_environment


@pytest.fixture
def closed_port():
    """Bound but not listening, so that nothing else can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        yield hub


class Cli:
    def __init__(self, folder, closed_port):
        self._folder = folder
        # A command that finds no other address must not fall back on port 8000, where someone's router may be.
        own = {"MLX_SWAP_STATE_DIR": str(folder / "cli-state"), "MLX_SWAP_PORT": str(closed_port)}
        own["XDG_CONFIG_HOME"] = str(folder / ".config")  # nor on their registry
        self._env = clean_environment() | own
        self.started = []

    def start(self, *arguments, env=None, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command, env = [MLX_SWAP, *map(str, arguments)], self._env | (env or {})
        self.started.append(subprocess.Popen(command, env=env, cwd=self._folder, text=True, **streams))
        return self.started[-1]

    def __call__(self, *arguments, env=None, status=0):
        process = self.start(*arguments, env=env)
        stdout, stderr = process.communicate(timeout=300)
        assert process.returncode == status and "Traceback" not in stderr, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)


@pytest.fixture
def cli(tmp_path, closed_port):
    """Runs `mlx-swap`, and checks its exit status."""
    cli = Cli(tmp_path, closed_port)
    yield cli
    for process in cli.started:
        with process:
            process.kill()
