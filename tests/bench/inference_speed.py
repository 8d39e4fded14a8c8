"""Real inference through the router, beside the same work without it."""

import json
import subprocess
import sys
import time
from statistics import median

import httpx
import psutil

from tests.bench.common import Row, timed
from tests.bench.swap_speed import transcribe
from tests.support.audio import CLIP
from tests.support.models import SMOLLM, WHISPER, snapshot
from tests.support.router import CHAT

PAIRS = 40

DEFAULT_TRANSCRIPTION = """
import json, pathlib, sys, time
from mlx_audio.stt.utils import load_model
model = load_model(pathlib.Path(sys.argv[1]))
for _ in range(2):
    began = time.perf_counter()
    text = model.generate(sys.argv[2]).text
print(json.dumps([time.perf_counter() - began, text.strip()]))
"""


def stream_once(client, number):
    """The time to the first token, and tokens a second after it."""
    messages = [{"role": "user", "content": f"{number}. Write a long story about a lighthouse."}]
    body = {"model": "chat", "messages": messages, "max_tokens": 16, "temperature": 0, "stream": True}
    began, times = time.perf_counter(), []
    with client.stream("POST", CHAT, json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                times.append(time.perf_counter())
    return times[0] - began, (len(times) - 1) / (times[-1] - times[0])


def tokens(router, pairs=PAIRS):
    router.start(spare_workers=0, models={"chat": {"model": SMOLLM}})
    router.load("chat").raise_for_status()
    path = next(
        each.laddr for each in psutil.Process(router.model("chat")["pid"]).net_connections("unix") if each.laddr
    )
    with httpx.Client(transport=httpx.HTTPTransport(uds=path), base_url="http://localhost", timeout=120) as direct:
        runs = {direct: [], router.client: []}
        for index in range(pairs):
            for side, client in enumerate(list(runs)[:: 1 if index % 2 else -1]):
                runs[client].append(stream_once(client, f"{'ab'[side]} {100 + index}"))
    (their_first, their_rate), (first, rate) = (
        [median(column) for column in zip(*each, strict=True)] for each in runs.values()
    )
    baseline = f"worker directly, {their_first * 1000:.0f} ms"
    yield Row(
        "Time to first token",
        f"{first * 1000:.0f} ms",
        baseline,
        f"{first / their_first - 1:+.1%}",
        "within 2%",
        first <= their_first * 1.02,
    )
    baseline = f"worker directly, {their_rate:.1f}"
    yield Row(
        "Tokens a second",
        f"{rate:.1f}",
        baseline,
        f"{rate / their_rate - 1:+.1%}",
        "within 2%",
        rate >= their_rate * 0.98,
    )


def transcription(router):
    command = [sys.executable, "-c", DEFAULT_TRANSCRIPTION, snapshot(WHISPER), CLIP]
    theirs, their_text = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    router.start(spare_workers=0, models={"whisper": {"model": WHISPER}})
    same = transcribe(router.client, "whisper").strip() == their_text
    ours = median(timed(transcribe, router.client, "whisper") for _ in range(3))
    result = f"{theirs / ours:.1f} times faster, {'same' if same else 'other'} text"
    yield Row(
        "Transcribing a clip",
        f"{ours:.1f} s",
        f"mlx-audio's defaults, {theirs:.1f} s",
        result,
        "at least 4",
        same and theirs >= 4 * ours,
    )
