"""One process tree: its start, its output, and its end."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from router.processes.guard import DEFAULT_GRACE_SECONDS
from router.processes.launcher import Launcher
from router.processes.output import LONGEST_LINE_BYTES, readable
from router.processes.trees import Member, ProcessGroup, is_alive, send_signal

_READ_BYTES = 64 * 1024
_LAST_LINES = 5
_LONGEST_POLL_SECONDS = 0.1


class Process:
    def __init__(
        self,
        launcher: Launcher,
        owner: str,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        on_lines: Callable[[list[bytes]], None],
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._launcher, self._owner, self._on_lines = launcher, owner, on_lines
        self._loop = asyncio.get_running_loop()
        self._unfinished = b""
        self._last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        self.exited = asyncio.Event()
        self.hurry = False
        # Not the loop's own subprocesses: uvloop forks the whole router for them, where this one uses vfork.
        self._popen = subprocess.Popen(
            command,
            env=launcher.environment(owner, env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=pass_fds,
            start_new_session=True,  # or a Ctrl-C at the terminal would reach it before it has drained
        )
        self.pid = self._popen.pid
        self.set_grace(DEFAULT_GRACE_SECONDS)
        assert self._popen.stdout
        self._pipe = self._popen.stdout
        os.set_blocking(self._pipe.fileno(), False)
        try:
            self._loop.add_reader(self._pipe.fileno(), self._read)
            threading.Thread(target=self._wait, name=f"wait-{self.pid}", daemon=True).start()
        except BaseException:
            # Nobody else will ever hold this process, and it is too young to have anything to clean up.
            send_signal([ProcessGroup(-self.pid)], signal.SIGKILL)
            self._popen.wait()
            self._release()
            raise

    @property
    def status(self) -> int | None:
        return self._popen.returncode

    def set_grace(self, seconds: float) -> None:
        """How long the guard gives it between SIGTERM and SIGKILL."""
        self._launcher.watch(self.pid, self._owner, seconds)

    def describe_exit(self) -> str:
        status = self.status or 0
        if status >= 0 and status != 128 + signal.SIGKILL:  # a shell reports its child's signal that way
            return f"it exited with status {status}"
        if status > 0 or -status == signal.SIGKILL:
            return "it was killed by SIGKILL from outside, most likely because the machine ran out of memory"
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"

    def last_output(self) -> str:
        self._read()
        lines = (readable(line[:400]).strip() for line in (*self._last_lines, self._unfinished))
        return " | ".join(filter(None, lines))

    async def has_members(self) -> bool:
        return bool(await self._living())

    def resume(self) -> None:
        """Wake it, in case it has been suspended."""
        self._popen.send_signal(signal.SIGCONT)

    async def stop(self, grace_seconds: float, now: Callable[[], float]) -> bool:
        """Return once the whole tree has exited, with whether that took SIGKILL."""
        deadline = now() + grace_seconds
        asked: set[int] = set()
        killed = False
        pause = 0.002
        while (living := await self._living()) or self.status is None:
            if living and asked and (now() >= deadline or self.hurry):
                send_signal(living, signal.SIGKILL)
                killed = True
            elif not asked or self.exited.is_set():
                # While the root lives, a new child of its is likely part of its clean-up.
                send_signal((each for each in living if each.pid not in asked), signal.SIGTERM, signal.SIGCONT)
                asked.update(each.pid for each in living)
            if self.exited.is_set():
                await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_POLL_SECONDS))
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.exited.wait(), _LONGEST_POLL_SECONDS)
        self._release()
        return killed

    async def kill(self) -> None:
        """The last resort, for when `stop` has failed. It needs no reading, thread or descriptor."""
        group = ProcessGroup(-self.pid)
        send_signal([group], signal.SIGKILL)
        await self.exited.wait()
        # Zombies that nobody reaps keep a group in being, though they hold no memory.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DEFAULT_GRACE_SECONDS):
                while is_alive(group):
                    await asyncio.sleep(_LONGEST_POLL_SECONDS)
        self._release()

    async def _living(self) -> list[Member]:
        try:
            return (await self._launcher.in_own_thread(self._launcher.trees.living)).get(self._owner, [])
        except RuntimeError:  # no thread can be started
            return list(filter(is_alive, [ProcessGroup(-self.pid)]))

    def _release(self) -> None:
        self._launcher.unwatch(self.pid)
        self._read()
        self._close_pipe()

    def _wait(self) -> None:
        self._popen.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.exited.set)

    def _read(self) -> None:
        data = None if self._pipe.closed else self._pipe.read(_READ_BYTES)
        if data == b"":
            self._close_pipe()
        elif data:
            lines = (self._unfinished + data).splitlines()
            unfinished = not data.endswith((b"\n", b"\r")) and len(lines[-1]) < LONGEST_LINE_BYTES
            self._unfinished = lines.pop() if unfinished else b""
            self._emit(lines)

    def _emit(self, lines: list[bytes]) -> None:
        if lines := list(filter(None, lines)):
            self._last_lines += lines[-_LAST_LINES:]
            self._on_lines(lines)

    def _close_pipe(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe.fileno())
            self._pipe.close()
            self._emit([self._unfinished])
            self._unfinished = b""
