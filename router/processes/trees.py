"""Which processes belong to which worker.

A process belongs to a worker if it is in that worker's session, descends from one of its processes, or carries its
mark in the environment. The mark is set before the process exists, and finds a daemon that has left the other two.
"""

import contextlib
import os
import threading
from collections.abc import Iterable

import psutil

MARK = "MLX_SWAP_WORKER"


class Trees:
    """Safe to call from any thread. A scan looks closely only at processes that are new since the last."""

    def __init__(self, token: str) -> None:
        self.token = token
        self._lock = threading.Lock()
        self._roots: dict[int, str] = {}
        self._members: dict[int, tuple[str, psutil.Process]] = {}
        self._strangers: set[int] = set()

    def mark(self, owner: str) -> dict[str, str]:
        return {MARK: f"{self.token}:{owner}"}

    def add(self, owner: str, root_pid: int) -> None:
        self._roots[root_pid] = owner

    def remove(self, root_pid: int) -> None:
        self._roots.pop(root_pid, None)

    def scan(self) -> dict[str, list[psutil.Process]]:
        """Each owner's living processes."""
        with self._lock:
            pids = set(psutil.pids())
            # A root may have been seen between its fork and its exec, when it had neither session nor mark.
            self._strangers = (self._strangers & pids) - self._roots.copy().keys()
            self._members = {pid: member for pid, member in self._members.items() if pid in pids}
            new = sorted(pids - self._strangers - self._members.keys())
            # Pids wrap around, so a child can come up before its parent.
            while len(left := [pid for pid in new if not self._adopt(pid)]) < len(new):
                new = left
            self._strangers.update(new)
            trees: dict[str, list[psutil.Process]] = {}
            for owner, process in self._members.values():
                trees.setdefault(owner, []).append(process)
            return trees

    def living(self, owner: str) -> list[psutil.Process]:
        return list(filter(is_alive, self.scan().get(owner, [])))

    def _adopt(self, pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            owner = self._roots.get(pid) or self._roots.get(os.getsid(pid))
            if owner is None and (parent := self._members.get(process.ppid())):
                owner = parent[0]
            if owner is None:
                token, _, owner = process.environ().get(MARK, "").partition(":")
                if token != self.token:
                    return False
        except (psutil.Error, OSError):
            return False
        self._members[pid] = (owner, process)
        return True


def is_alive(process: psutil.Process) -> bool:
    try:
        # On Linux a process shows as a zombie once its first thread has ended, while the rest still hold its memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.AccessDenied:
        return True
    except psutil.Error:
        return False


def send_signal(processes: Iterable[psutil.Process], *signals: int) -> None:
    for process in processes:
        for number in signals:
            with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
                process.send_signal(number)
