"""Which processes belong to which owner.

A process belongs to an owner if it is in that owner's session, descends from one of its processes, or carries its mark
in the environment. The mark is set before the process exists, and finds a daemon that has left the other two.

Nothing here raises. Readings fail when descriptors run out, and psutil has raised even SystemError on macOS, while a
signal needs no reading. So where the processes can't be told apart, their process group stands in for them.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

MARK = "MLX_SWAP_WORKER"
_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True)
class ProcessGroup:
    pid: int  # negative, as kill(2) takes it


Member = psutil.Process | ProcessGroup


class Trees:
    """Safe to call from any thread. A scan looks closely only at processes that are new since the last."""

    def __init__(self, token: str) -> None:
        self.token = token
        self._lock = threading.RLock()
        self._roots: dict[int, str] = {}
        self._members: dict[int, tuple[str, psutil.Process]] = {}
        self._strangers: set[int] = set()
        self._saw_all = True

    def mark(self, owner: str) -> dict[str, str]:
        return {MARK: f"{self.token}:{owner}"}

    def add(self, owner: str, root_pid: int) -> None:
        self._roots[root_pid] = owner

    def remove(self, root_pid: int) -> None:
        self._roots.pop(root_pid, None)

    def scan(self) -> dict[str, list[psutil.Process]]:
        """Each owner's processes, as far as they are known."""
        with self._lock:
            try:
                self._update(set(psutil.pids()))
            except Exception:
                self._saw_all = False
            trees: dict[str, list[psutil.Process]] = {}
            for owner, process in self._members.values():
                trees.setdefault(owner, []).append(process)
            return trees

    def living(self) -> dict[str, list[Member]]:
        """What is still to be signalled and waited for, by owner."""
        with self._lock:
            scanned, groups = self.scan(), {} if self._saw_all else self._roots.copy()
        found: dict[str, list[Member]] = {
            owner: [each for each in tree if _group_of(each) not in groups] for owner, tree in scanned.items()
        }
        for pid, owner in groups.items():
            found.setdefault(owner, []).append(ProcessGroup(-pid))
        return {owner: list(filter(is_alive, tree)) for owner, tree in found.items()}

    def _update(self, pids: set[int]) -> None:
        # A root may have been seen between its fork and its exec, when it had neither session nor mark.
        self._strangers = (self._strangers & pids) - self._roots.copy().keys()
        self._members = {pid: member for pid, member in self._members.items() if pid in pids}
        new = sorted(pids - self._strangers - self._members.keys())
        unread: set[int] = set()
        # Pids wrap around, so a child can come up before its parent.
        while len(left := [pid for pid in new if not self._adopt(pid, unread)]) < len(new):
            new = left
        self._strangers.update(set(new) - unread)
        self._saw_all = not unread

    def _adopt(self, pid: int, unread: set[int]) -> bool:
        try:
            process = psutil.Process(pid)
            owner = self._roots.get(pid) or self._roots.get(os.getsid(pid))
            if owner is None and (parent := self._members.get(process.ppid())):
                owner = parent[0]
            owner = owner or self._marked_owner(process)
        except (psutil.Error, ProcessLookupError, PermissionError):
            return False
        except Exception:
            unread.add(pid)
            return False
        if owner:
            self._members[pid] = (owner, process)
        return bool(owner)

    def _marked_owner(self, process: psutil.Process) -> str | None:
        try:
            token, _, owner = process.environ().get(MARK, "").partition(":")
        except Exception as error:
            if getattr(error, "errno", None) in _PASSING_ERRORS:
                raise
            return None
        return owner if token == self.token else None


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def is_alive(member: Member) -> bool:
    if not isinstance(member, ProcessGroup):
        try:
            # On Linux a process shows as a zombie once its first thread has ended, while the rest still hold memory.
            return member.is_running() and (member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1)
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True
        except Exception:
            pass  # the kernel is asked below
    return _kill(member.pid, 0)


def send_signal(members: Iterable[Member], *signals: int) -> None:
    for member in members:
        for number in signals:
            if isinstance(member, ProcessGroup):
                _kill(member.pid, number)
                continue
            try:
                with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
                    member.send_signal(number)
            except Exception:
                _kill(member.pid, number)


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True
