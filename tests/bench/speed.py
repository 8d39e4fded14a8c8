"""Every speed figure beside its baseline, in one run: `python -m tests.bench.speed [NAME...] [--against CHECKOUT]`.

It needs the `test` extra and an otherwise quiet machine, and exits non-zero if a target is missed.
"""

import argparse
import contextlib
import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench import (
    adapter_speed,
    checkout_speed,
    conversation_speed,
    dialect_speed,
    front_speed,
    inference_speed,
    priority_speed,
    proxy_speed,
    reload_speed,
    swap_speed,
)
from tests.support.router import Router

BENCHMARKS = {
    each.__name__: each
    for each in (
        checkout_speed.resume,
        checkout_speed.throughput,
        checkout_speed.first_answer,
        checkout_speed.peak,
        adapter_speed.adapters,
        swap_speed.cold_start,
        swap_speed.back_to_back,
        swap_speed.command_swaps,
        conversation_speed.after_swap,
        proxy_speed.request_cpu,
        proxy_speed.stream_cpu,
        inference_speed.tokens,
        dialect_speed.dialects,
        proxy_speed.stream_delay,
        proxy_speed.interference,
        inference_speed.transcription,
        priority_speed.urgent_turn,
        priority_speed.pipeline,
        reload_speed.tight_reloads,
        proxy_speed.large_registry,
        proxy_speed.idle,
        front_speed.front_delay,
        front_speed.front_replicas,
    )
}
# The sizes for `--smallest`, by the name of the parameter that takes each.
SMALLEST = {"rounds": 1, "pairs": 1, "turns": 1, "seconds": 1, "long_prompts": 1, "burst_size": 2, "batch": 4}
SMALLEST |= {"tokens": 300, "sizes": (300, 400)}


class OtherRouter(Router):
    """Runs another checkout's code, as do its workers, with that checkout's own libraries."""

    def __init__(self, folder, checkout):
        super().__init__(folder)
        self._program = str(checkout / ".venv/bin/mlx-swap")

    def start(self, *flags, **settings):
        return super().start(*flags, program=self._program, **settings)


def checkout(text):
    folder = Path(text).resolve()
    with contextlib.suppress(OSError):
        probe = [folder / ".venv/bin/python", "-P", "-c", "import router; print(router.__file__)"]
        if Path(subprocess.run(probe, capture_output=True, text=True).stdout.strip()).is_relative_to(folder):
            return folder
    raise argparse.ArgumentTypeError(f"{folder} has no .venv that runs its own code. Run `./run --help` there first.")


def rows(benchmark, against, sizes):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        router = stack.enter_context(Router(folder))
        other = stack.enter_context(OtherRouter(Path(folder, "other"), against)) if against else None
        offered = {"other": other} | sizes
        taken = offered.keys() & inspect.signature(benchmark).parameters.keys()
        yield from benchmark(router, **{name: offered[name] for name in taken})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default all")
    parser.add_argument("--against", type=checkout, metavar="CHECKOUT", help="another checkout to compare with")
    parser.add_argument("--smallest", action="store_true", help="only see that they run; the figures mean nothing")
    parser.add_argument("--rounds", type=int, metavar="N", help="in place of each benchmark's own number of rounds")
    given = parser.parse_args()
    sizes = (SMALLEST if given.smallest else {}) | ({"rounds": given.rounds} if given.rounds else {})
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {min(unknown)}")
    print("| Measure | mlx-swap | Baseline | Result | Target | |\n|---|---|---|---|---|---|")
    missed = False
    for name in given.names or BENCHMARKS:
        for row in rows(BENCHMARKS[name], given.against, sizes):
            print(row, flush=True)
            missed |= not row.met
    sys.exit(missed and not given.smallest)


if __name__ == "__main__":
    main()
