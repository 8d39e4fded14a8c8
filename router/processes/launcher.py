"""What every process that the router starts needs: an environment, a private folder, and the guard's watch."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from router.processes.guard import stop_all
from router.processes.trees import Trees

log = logging.getLogger(__name__)

T = TypeVar("T")

# -P keeps the working directory off the path, where a folder named `workers` or `router` would shadow ours.
PYTHON_MODULE = (sys.executable, "-P", "-m")
_SECRETS = ("MLX_SWAP_API_KEYS", "MLX_SWAP_ADMIN_KEYS", "MLX_SWAP_API_KEY")
_LONGEST_TEMP_FOLDER = 60  # macOS allows 104 bytes for a socket's whole path


class Launcher:
    def __init__(self) -> None:
        self.trees = Trees(secrets.token_hex(8))
        temp = tempfile.gettempdir()
        parent = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP_FOLDER else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="mlx-swap-", dir=parent))
        self._watched: dict[int, tuple[str, float]] = {}
        self._folders: list[Path] = []
        self._ports: set[int] = set()
        self._thread = ThreadPoolExecutor(1, "processes")
        self._guard = self._start_guard()
        self.remove_at_exit(self._folder)

    async def in_own_thread(self, work: Callable[[], T]) -> T:
        """For looking at processes. The loop's shared threads may all be stuck on a disk that has gone away."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def environment(self, owner: str, extra: Mapping[str, str]) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        return inherited | {"PYTHONUNBUFFERED": "1", **extra} | self.trees.mark(owner)

    def make_folder(self, owner: str) -> Path:
        """For an owner's socket and scratch files."""
        if not self._folder.exists():  # the system clears old temporary folders
            self._folder.mkdir(mode=0o700)
        (folder := self._folder / owner).mkdir()
        return folder

    def take_port(self) -> int:
        """A free port that no other process has been promised, since one may not have bound its own yet."""
        while True:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port: int = probe.getsockname()[1]
            if port not in self._ports:
                self._ports.add(port)
                return port

    def release_port(self, port: int) -> None:
        self._ports.discard(port)

    def watch(self, pid: int, owner: str, grace_seconds: float) -> None:
        self.trees.add(owner, pid)
        self._watched[pid] = (owner, grace_seconds)
        self._tell("watch", pid, owner, grace_seconds)

    def unwatch(self, pid: int) -> None:
        self.trees.remove(pid)
        self._watched.pop(pid, None)
        self._tell("unwatch", pid)

    def remove_at_exit(self, folder: Path) -> None:
        """Have this folder deleted when the router ends, even if it is killed."""
        self._folders.append(folder)
        self._tell("remove", str(folder))

    def keep_guarded(self) -> None:
        """Wake the guard if it has been suspended, and replace it if it has died. Raises OSError."""
        self._guard.send_signal(signal.SIGCONT)
        if self._guard.poll() is not None:
            log.warning("the guard exited with status %s; starting another", self._guard.returncode)
            self._close_pipe()
            self._guard = self._start_guard()
            for folder in self._folders:
                self._tell("remove", str(folder))
            for pid, details in self._watched.items():
                self._tell("watch", pid, *details)

    async def close(self) -> None:
        """Stop whatever is left and delete the folders. The guard may be unable to, so this doesn't rely on it."""
        await self.in_own_thread(self._clean_up)
        self._thread.shutdown()

    def _clean_up(self) -> None:
        stop_all(self.trees.token, self._watched.copy())
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        self._guard.kill()
        self._guard.wait()
        self._close_pipe()

    def _start_guard(self) -> subprocess.Popen[bytes]:
        guard = subprocess.Popen(
            [*PYTHON_MODULE, "router.processes.guard", self.trees.token],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert guard.stdin
        os.set_blocking(guard.stdin.fileno(), False)
        return guard

    def _tell(self, *message: object) -> None:
        assert self._guard.stdin
        with contextlib.suppress(OSError, ValueError):  # it has died, and its replacement is told everything
            self._guard.stdin.write(json.dumps(message).encode() + b"\n")

    def _close_pipe(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
