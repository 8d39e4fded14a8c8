"""Every speed figure beside its baseline, in one run: `python -m tests.bench.speed [NAME...]`.

It needs the `test` extra and an otherwise quiet machine, and exits non-zero if a target is missed.
"""

import argparse
import sys
import tempfile

from tests.bench import (
    conversation_speed,
    dialect_speed,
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
        swap_speed.cold_start,
        swap_speed.back_to_back,
        swap_speed.command_swaps,
        conversation_speed.after_swap,
        proxy_speed.request_cpu,
        inference_speed.tokens,
        inference_speed.throughput,
        dialect_speed.dialects,
        proxy_speed.stream_delay,
        proxy_speed.interference,
        inference_speed.transcription,
        priority_speed.urgent_turn,
        priority_speed.pipeline,
        reload_speed.tight_reloads,
        proxy_speed.large_registry,
        proxy_speed.idle,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default all")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {min(unknown)}")
    print("| Measure | mlx-swap | Baseline | Result | Target | |\n|---|---|---|---|---|---|")
    missed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder, Router(folder) as router:
            for row in BENCHMARKS[name](router):
                print(row, flush=True)
                missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
