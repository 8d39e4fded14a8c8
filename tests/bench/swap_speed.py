"""What a swap costs, beside starting the stock servers and beside the bare load call."""

import contextlib
import itertools
import os
import string
import subprocess
import sys
import time
from statistics import median

import httpx

from tests.bench.common import Row, quick_command, server, timed
from tests.support.audio import CLIP
from tests.support.models import SMOLLM, WHISPER, snapshot
from tests.support.router import free_port
from tests.support.worker import OPENBLAS

ROUNDS = 7
_prompts = itertools.cycle(string.ascii_letters)

# Each is run twice in one process, and the second is timed.
BARE_LOAD = """
import sys, time, pathlib, mlx.core as mx
kind, path, float32 = sys.argv[1:]
if kind == "chat":
    from mlx_lm import load
    call = lambda: load(path)[0]
else:
    from mlx_audio.stt.utils import load_model
    call = lambda: load_model(pathlib.Path(path))
for _ in range(2):
    model = None
    mx.clear_cache()
    began = time.perf_counter()
    model = call()
    if float32 == "True":
        model.set_dtype(mx.float32)
    mx.eval(model.parameters())
print(time.perf_counter() - began)
"""


def one_token(client, model):
    """One token in and one out. The prompts differ, or the prompt cache would flatter the warm request."""
    body = {"model": model, "prompt": next(_prompts), "max_tokens": 1, "temperature": 0}
    client.post("/v1/completions", json=body).raise_for_status()


def transcribe(client, model):
    files = {"file": CLIP.read_bytes()}
    return client.post("/v1/audio/transcriptions", data={"model": model}, files=files).raise_for_status().json()["text"]


@contextlib.contextmanager
def stock(module, *flags):
    port = free_port()
    command = [sys.executable, "-m", module, "--host", "127.0.0.1", "--port", str(port), *flags]
    with (
        server(command, port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        yield client


def stock_chat(folder):
    """The time to its first answer, and that of a second."""
    began = time.perf_counter()
    with stock("mlx_lm.server", "--model", str(snapshot(SMOLLM))) as client:
        one_token(client, "default_model")
        return time.perf_counter() - began, timed(one_token, client, "default_model")


def stock_stt(folder):
    """Only its start and its load call, since it can't infer without a GPU. That favours it."""
    began = time.perf_counter()
    with stock("mlx_audio.server", "--log-dir", str(folder / "logs")) as client:
        client.post("/v1/models", params={"model_name": str(snapshot(WHISPER))}).raise_for_status()
        return time.perf_counter() - began, 0


def bare_load_seconds(kind, repo, float32):
    command = [sys.executable, "-c", BARE_LOAD, kind, str(snapshot(repo)), str(float32)]
    env = os.environ | ({"LD_PRELOAD": OPENBLAS} if OPENBLAS else {})
    return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout.split()[-1])


def cold_start(router, rounds=ROUNDS):
    cases = [
        ("chat", SMOLLM, False, one_token, stock_chat),
        *([("chat", SMOLLM, True, one_token, stock_chat)] if OPENBLAS else []),
        ("stt", WHISPER, bool(OPENBLAS), transcribe, stock_stt),
    ]
    models = {f"{kind}-{wide}": {"model": repo, "options": {"float32": wide}} for kind, repo, wide, *_ in cases}
    router.start(max_resident_models=1, models={**models, "other": {"command": quick_command("other")}})
    for (kind, repo, float32, ask, start_stock), name in zip(cases, models, strict=True):
        ours, theirs, bare = [], [], []
        for _ in range(rounds):
            router.ask("other").raise_for_status()  # so that the cold request has a worker to evict
            router.wait_for_spare()
            cold = timed(ask, router.client, name)
            router.wait_for_spare()
            ours.append(cold - timed(ask, router.client, name))
            first, second = start_stock(router.folder)
            theirs.append(first - second)
            bare.append(bare_load_seconds(kind, repo, float32))
        penalty, baseline, load = median(ours), median(theirs), median(bare)
        what = f"Cold-start penalty, {kind}{' in float32' if float32 else ''}"
        faster, ratio = baseline / penalty, penalty / load
        mine = f"{penalty:.2f} s"
        yield Row(
            what, mine, f"stock server, {baseline:.2f} s", f"{faster:.1f} times faster", "at least 5", faster >= 5
        )
        call = "load call and cast" if float32 else "load call"
        yield Row(what, mine, f"{call}, {load:.2f} s", f"{ratio:.2f} times", "at most 1.3", ratio <= 1.3)


def back_to_back(router, pairs=5):
    # In the stock server's precision, so that only the swap differs.
    entry = {"model": SMOLLM, "options": {"float32": False}}
    router.start(max_resident_models=1, models={"a": entry, "b": dict(entry)})
    router.wait_for_spare()
    one_token(router.client, "b")
    ours = [timed(one_token, router.client, name) for name in "ab" * pairs]
    router.stop()
    theirs = [stock_chat(router.folder)[0] for _ in ours]
    faster, slowest = sum(theirs) / sum(ours), max(ours) / median(theirs)
    baseline = f"stock server, {sum(theirs):.1f} s"
    yield Row(
        f"{len(ours)} swaps back to back",
        f"{sum(ours):.1f} s",
        baseline,
        f"{faster:.1f} times faster",
        "at least 1.5",
        faster >= 1.5,
    )
    baseline = f"its median, {median(theirs):.2f} s"
    yield Row("The slowest of those", f"{max(ours):.2f} s", baseline, f"{slowest:.2f} times", "at most 1", slowest <= 1)


def own_start_seconds(seconds):
    port = free_port()
    began = time.perf_counter()
    with server(quick_command("alone", seconds, port=port), port):
        return time.perf_counter() - began


def command_swaps(router):
    starts = (0.3, 0.6, 1.2)
    models = {f"{side}{each}": {"command": quick_command(side, each - 0.05)} for each in starts for side in "ab"}
    router.start(max_resident_models=1, models=models)
    for each in starts:
        router.ask(f"b{each}").raise_for_status()
        swap = median(timed(lambda name: router.ask(name).raise_for_status(), f"{side}{each}") for side in "ab" * 4)
        own = median(own_start_seconds(each - 0.05) for _ in range(5))
        baseline = f"its own start, {own:.2f} s"
        yield Row(
            "Swap between `command` models",
            f"{swap:.2f} s",
            baseline,
            f"{swap / own:.2f} times",
            "at most 1.25",
            swap <= own * 1.25,
        )
