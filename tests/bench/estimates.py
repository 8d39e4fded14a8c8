"""A text worker's first estimates of memory, beside what MLX then measures: `python -m tests.bench.estimates`.

These are the formulas alone, before a worker has corrected them. A ratio above 1 means that the work took more.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
from PIL import Image

from tests.support.models import SMOLLM, snapshot
from tests.support.worker import OPENBLAS
from tests.workers.engine.rig import Rig, prompt
from tests.workers.vlm.samples import smolvlm
from workers.text.engine.costs import Costs


def watch(found):
    """Note each step's estimate and measurement in `found`, and correct nothing."""

    @contextmanager
    def measuring(self, kind, estimated_bytes, limit_bytes):
        before_bytes = mx.get_active_memory()
        mx.reset_peak_memory()
        yield
        base_bytes = before_bytes if kind == "media" else max(before_bytes, mx.get_active_memory())
        found.setdefault(kind, []).append((estimated_bytes, mx.get_peak_memory() - base_bytes))

    Costs.measuring = measuring


def row(work, pairs):
    estimated_bytes, used_bytes = max(pairs, key=lambda pair: pair[1])
    print(
        f"| {work} | {estimated_bytes / 1e6:.0f} MB | {used_bytes / 1e6:.0f} MB | {used_bytes / estimated_bytes:.2f} |"
    )


def main():
    if OPENBLAS and "LD_PRELOAD" not in os.environ:
        os.execve(sys.executable, [sys.executable, "-m", __spec__.name], {**os.environ, "LD_PRELOAD": OPENBLAS})
    watch(found := {})
    print("| Work | Estimated | Measured | Ratio |\n|---|---|---|---|", flush=True)
    with Rig(snapshot(SMOLLM), float32=bool(OPENBLAS), prefill_step_size=128) as rig:
        assert rig.ask(prompt(1025), 2).tokens
        rig.save()  # its answer comes once the cache has been kept
        floor = rig.engine._floor
        row("SmolLM2, the cache of 1,025 tokens", [(floor.costs.cache_bytes(1025), floor.prompts.size_bytes)])
        row("SmolLM2, reading the first 128 of them", found["read"][:1])
        row("SmolLM2, reading the last 128", found["read"][-1:])
        found.clear()
        with rig.paused():
            answers = [rig.ask(prompt(8, seed), 3) for seed in range(1, 9)]
        assert all(answer.tokens for answer in answers)
        row("SmolLM2, a token for each of 8 answers", found["answer"])
    with tempfile.TemporaryDirectory() as folder, Rig(smolvlm(Path(folder)), "vlm", float32=bool(OPENBLAS)) as rig:
        assert rig.ask(rig.engine.prepare("User:<image>What is it?", [Image.new("RGB", (512, 512), "red")]), 1).tokens
        row("SmolVLM, encoding one tile of an image", found["media"])


if __name__ == "__main__":
    main()
