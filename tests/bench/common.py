"""What the benchmarks share."""

import contextlib
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.router import wait_for

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    baseline: str
    result: str
    target: str
    met: bool

    def __str__(self):
        verdict = "met" if self.met else "**missed**"
        return f"| {self.measure} | {self.ours} | {self.baseline} | {self.result} | {self.target} | {verdict} |"


@dataclass(frozen=True)
class Comparison(Row):
    """A row with no target, and so with no verdict."""

    target: str = "none"
    met: bool = True

    def __str__(self):
        return f"| {self.measure} | {self.ours} | {self.baseline} | {self.result} | {self.target} | |"


def quick_command(name, *start_seconds, port="${PORT}"):
    return [sys.executable, "-I", "-S", str(HERE / "quick_standin.py"), str(port), name, *map(str, start_seconds)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def server(command, port, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        wait_for(lambda: is_listening(port), interval=0.004)
        yield process
    finally:
        process.kill()
        process.wait()


def timed(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began
