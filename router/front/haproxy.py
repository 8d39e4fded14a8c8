"""HAProxy as the front's child: its life, and its runtime API. `haproxy_config` has what it does with a request."""

import asyncio
import contextlib
import csv
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

from router import tasks
from router.config import ConfigError
from router.front import haproxy_config
from router.front.machines import Machine
from router.processes import descriptors
from router.processes.launcher import Launcher

log = logging.getLogger(__name__)

OWNER = "haproxy"
ANSWER_SECONDS = 3.0
START_SECONDS = 20.0
POLL_SECONDS = 0.02
GRACE_SECONDS = 2.0
COMMANDS_AT_ONCE = 100
MOST_CONNECTIONS = 2000
_USUAL_FOLDERS = ("/opt/homebrew/bin", "/usr/local/sbin", "/usr/sbin")  # which a user's PATH often lacks


def find_program() -> str:
    """Raises ConfigError."""
    if path := shutil.which("haproxy", path=os.pathsep.join([os.environ.get("PATH", ""), *_USUAL_FOLDERS])):
        return path
    how = "brew install haproxy" if sys.platform == "darwin" else "sudo apt install haproxy"
    raise ConfigError(f"the front needs HAProxy 2.6 or later, and found none. Install it with `{how}`")


class HAProxy:
    """The front holds the listening sockets, so clients wait rather than fail while HAProxy is being replaced."""

    def __init__(
        self,
        program: str,
        launcher: Launcher,
        listeners: Sequence[socket.socket],
        machines: Sequence[Machine],
        on_loopback: bool,
    ) -> None:
        self._program, self._launcher, self._machines = program, launcher, machines
        self._descriptors = [listener.fileno() for listener in listeners]
        self.folder = launcher.make_folder(OWNER)
        connections = min(MOST_CONNECTIONS, descriptors.limit() // 3)
        self._config = haproxy_config.text(
            self._descriptors, [each.name for each in machines], on_loopback, connections
        )
        self._process: asyncio.subprocess.Process | None = None
        self._addresses: dict[int, str] = {}  # as this process has been told
        self._is_stopping = False
        self.restarts = 0

    async def start(self, entries: Mapping[str, str]) -> None:
        """Raises ConfigError."""
        (self.folder / "haproxy.cfg").write_text(self._config)
        (self.folder / haproxy_config.MAP).write_text("")
        self._addresses = {}
        self._process = process = await asyncio.create_subprocess_exec(
            *(self._program, "-db", "-f", "haproxy.cfg"),
            cwd=self.folder,
            env=self._launcher.environment(OWNER, {}),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=self._descriptors,
            start_new_session=True,  # Ctrl-C is for the front, which lets requests finish
        )
        self._launcher.watch(process.pid, OWNER, GRACE_SECONDS)
        output = tasks.spawn(self._log_output(process))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while process.returncode is None:
                    with contextlib.suppress(OSError):
                        return await self._mend(entries)
                    await asyncio.sleep(POLL_SECONDS)
        await self.kill()
        await output
        raise ConfigError(f"{self._program} did not start. It must be 2.6 or later, and the log has what it said")

    async def keep(self, entries: Mapping[str, str]) -> None:
        """Make its map equal to `entries`, and end silent machines' requests. Replace it if it has died or hangs."""
        try:
            await self._mend(entries)
        except OSError:
            if not self._is_stopping and not await self._is_alive():
                log.warning("HAProxy has stopped answering; starting another")
                await self.kill()
                self.restarts += 1
                await self.start(entries)

    async def requests_sent(self) -> dict[int, int]:
        """By machine, since this process started."""
        rows = csv.DictReader((await self._run("show stat routers 4 -1")).removeprefix("# ").splitlines())
        return {int(row["sid"]): int(row["stot"]) for row in rows if row["svname"] != haproxy_config.PLACER}

    async def finish(self) -> None:
        """Take no more connections, and return once the open ones have ended."""
        assert self._process
        self._is_stopping = True
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGUSR1)
        await self._process.wait()

    async def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
            self._launcher.unwatch(self._process.pid)

    async def _is_alive(self) -> bool:
        """A second try, since one timeout may mean only that the front itself was asleep."""
        with contextlib.suppress(OSError):
            return bool(await self._run("show version"))
        return False

    async def _mend(self, entries: Mapping[str, str]) -> None:
        """It compares rather than remembers, so a command that was lost is simply sent again."""
        places, commands, addresses = haproxy_config.MAP, [], {}
        for machine in self._machines:
            server = f"routers/{machine.number}"
            if machine.address and machine.address != self._addresses.get(machine.number):
                addresses[machine.number] = machine.address
                commands += [
                    f"set server {server} addr {machine.address} port {machine.port}",
                    f"set server {server} state ready",
                ]
            if machine.is_cut:
                commands.append(f"shutdown sessions server {server}")
        lines = map(str.split, (await self._run(f"show map {places}")).splitlines())
        present = {words[1]: words[2] for words in lines if len(words) == 3}
        commands += [f"del map {places} {key}" for key in present.keys() - entries.keys()]
        for key, value in entries.items():
            if present.get(key) != value:
                commands.append(f"{'set' if key in present else 'add'} map {places} {key} {value}")
        for start in range(0, len(commands), COMMANDS_AT_ONCE):
            await self._run(";".join(commands[start : start + COMMANDS_AT_ONCE]))
        self._addresses |= addresses

    async def _run(self, line: str) -> str:
        """Raises OSError."""
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(str(self.folder / haproxy_config.RUNTIME_SOCKET))
            with contextlib.closing(writer):
                writer.write(f"{line}\n".encode())
                return (await reader.read()).decode()

    async def _log_output(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            level = logging.WARNING if line.startswith(b"[ALERT]") else logging.DEBUG
            log.log(level, "HAProxy: %s", line.decode(errors="replace").rstrip())
