"""What the benchmarks share."""

import contextlib
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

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


def in_turn(sides, rounds, measure):
    """Each side's median."""
    found = {each: [] for each in sides}
    for number in range(rounds):
        for each in sides[:: 1 if number % 2 else -1]:
            found[each].append(measure(each, number))
    return list(map(median, found.values()))


def beside(what, figures, unit, target, is_met):
    ours, *theirs = figures
    if not theirs:
        return Comparison(what, f"{ours:.2f}{unit}", "", "")
    ratio = ours / theirs[0]
    baseline = f"the other checkout, {theirs[0]:.2f}{unit}"
    return Row(what, f"{ours:.2f}{unit}", baseline, f"{ratio - 1:+.1%}", target, is_met(ratio))
