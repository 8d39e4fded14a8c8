"""Keeps a Mac from idle sleep while requests run."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys

log = logging.getLogger(__name__)

LINGER_SECONDS = 10.0  # so that a run of short requests doesn't start a process for each


class Awake:
    def __init__(self, program: str | None = None) -> None:
        self._program = program or (shutil.which("caffeinate", path="/usr/bin") if sys.platform == "darwin" else None)
        self._process: subprocess.Popen[bytes] | None = None
        self._busy_at = 0.0

    async def update(self, busy: bool, now: float) -> None:
        if busy:
            self._busy_at = now
        if busy and self._program and (self._process is None or self._process.poll() is not None):
            try:
                # -i holds off idle sleep, and -w ends that when the router exits, however it does.
                command = [self._program, "-i", "-w", str(os.getpid())]
                self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
            except OSError as error:
                log.warning("can't keep the machine awake: %s", error)
                self._program = None
        elif now - self._busy_at >= LINGER_SECONDS:
            await self.close()

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            process.terminate()
            await asyncio.to_thread(process.wait)
