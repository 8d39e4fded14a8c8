"""What the proxy itself costs, beside a plain aiohttp pass-through."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from statistics import median

import psutil

from tests.bench.common import HERE, Comparison, Row, beside, in_turn, quick_command, server
from tests.bench.raw_client import chunk_delays, p99, small_requests
from tests.support.hub import Hub, fake_model
from tests.support.models import SMOLLM, snapshot
from tests.support.router import CHAT, free_port

ROUNDS = 5
REQUESTS = 3200
QUICK = {"quick": {"command": quick_command("quick")}}


@contextlib.contextmanager
def plain_proxy():
    upstream, port = free_port(), free_port()
    command = [sys.executable, HERE / "plain_proxy.py", str(port), str(upstream)]
    with server(quick_command("quick", port=upstream), upstream), server(command, port) as process:
        yield process, port


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def microseconds_per_request(process, port, clients):
    before = cpu_seconds(process)
    small_requests(port, REQUESTS, clients)
    return (cpu_seconds(process) - before) / REQUESTS * 1e6


def request_cpu(router, other, rounds=3 * ROUNDS):
    for each in filter(None, (router, other)):
        each.start(models=QUICK).ask("quick").raise_for_status()
    with plain_proxy() as plain:
        baselines = {"plain pass-through": plain} | (
            {"the other checkout": (other.process, other.port)} if other else {}
        )
        sides = [(router.process, router.port), *baselines.values()]
        for clients, who in ((1, "one client"), (8, "8 clients")):
            measured = [[microseconds_per_request(*side, clients) for side in sides] for _ in range(rounds)]
            ours, *columns = zip(*measured, strict=True)
            for name, theirs in zip(baselines, columns, strict=True):
                ratio = median(mine / its for mine, its in zip(ours, theirs, strict=True))
                figures = f"{median(ours):.0f} µs", f"{name}, {median(theirs):.0f} µs", f"{ratio:.2f} times"
                yield Comparison(f"Router CPU per small request, {who}", *figures)


def stream_cpu(router, other, rounds=3 * ROUNDS):
    """For each chunk of 200 streams, with the reading of their `usage` and their lines in the log."""
    sides = [each.start(models=QUICK) for each in (router, other) if each]

    def microseconds(each):
        each.ask("quick").raise_for_status()
        before = cpu_seconds(each.process)
        count = len(chunk_delays(each.port, 200, 4, per_second=50))
        return (cpu_seconds(each.process) - before) / count * 1e6

    figures = in_turn(sides, rounds, lambda each, _: microseconds(each))
    yield beside("Router CPU per chunk", figures, " µs", "at most 5% more", lambda ratio: ratio <= 1.05)


def stream_delay(router, rounds=ROUNDS):
    router.start(models=QUICK).ask("quick").raise_for_status()
    with plain_proxy() as (_, plain_port):
        delays = [[p99(chunk_delays(port, 500, 5)) * 1000 for port in (router.port, plain_port)] for _ in range(rounds)]
    ours, theirs = map(median, zip(*delays, strict=True))
    baseline = f"plain pass-through, {theirs:.1f} ms"
    yield Row(
        "p99 chunk delay, 500 streams",
        f"{ours:.1f} ms",
        baseline,
        f"{ours / theirs:.2f} times",
        "no worse",
        ours <= theirs,
    )


def interference(router):
    upload = router.folder / "upload.bin"
    upload.write_bytes(b"0123456789" * 30_000_000)
    messages = [{"role": "user", "content": "word " * 200}] * 48_500
    large_json = json.dumps({"messages": messages, "model": "sink"}).encode()
    models = {**QUICK, "sink": {"command": quick_command("sink")}, "chat": {"model": str(snapshot(SMOLLM))}}
    # Linux shares the CPU among sessions. In this one, the router and the streams' client would have to share with
    # the uploader and the hub, and the figure would be their delay.
    spawn = multiprocessing.get_context("spawn")
    with Hub(router.folder / "hf") as hub, ProcessPoolExecutor(1, spawn, os.setsid) as apart, upload.open("rb") as file:
        hub.publish("bench/large", fake_model() | {"model.safetensors": bytes(200_000_000)})
        router.start(env=hub.env, own_session=True, models={**models, "large": {"model": "bench/large"}})
        for name in ("quick", "sink"):
            router.ask(name).raise_for_status()
        router.wait_for_spare()
        alone = p99(apart.submit(chunk_delays, router.port, 100, 5).result()) * 1000
        streams = apart.submit(chunk_delays, router.port, 100, 20)
        router.wait_until("quick", in_flight=100)
        disturbances = [
            lambda: router.client.post("/v1/audio/transcriptions", files={"file": file, "model": (None, "sink")}),
            lambda: router.client.post(CHAT, content=large_json),
            lambda: router.load("chat"),
            lambda: router.load("large"),  # it downloads, and then fails to load
        ]
        began = time.monotonic()
        with ThreadPoolExecutor(4) as threads:
            statuses = [answer.status_code for answer in threads.map(lambda work: work(), disturbances)]
        ended = time.monotonic()
        assert statuses == [200, 200, 200, 502] and "downloaded large" in router.log and not streams.done()
        disturbed = p99(streams.result(), began, ended) * 1000
    what, more = "p99 chunk delay during an upload, a large JSON body, a download and a load", disturbed - alone
    yield Row(
        what,
        f"{disturbed:.1f} ms",
        f"100 streams alone, {alone:.1f} ms",
        f"{more:.1f} ms more",
        "at most 20 ms more",
        more <= 20,
    )


def large_registry(router):
    """Scrapes, listings and misspelt names, while ten clients follow the events."""
    models = QUICK | {f"org/model-{index}": {"command": quick_command("unused")} for index in range(5000)}
    router.start(own_session=True, spare_workers=0, models=models).ask("quick").raise_for_status()
    spawn = multiprocessing.get_context("spawn")

    def follow(_):
        with router.client.stream("GET", "/api/events") as events:
            return next(True for _ in events.iter_raw() if streams.done())

    with ProcessPoolExecutor(1, spawn, os.setsid) as apart, ThreadPoolExecutor(10) as threads:
        alone = max(delay for _, delay in apart.submit(chunk_delays, router.port, 10, 5).result()) * 1000
        streams = apart.submit(chunk_delays, router.port, 10, 15)
        followers = threads.map(follow, range(10))
        while not streams.done():
            for path in ("/metrics", "/v1/models", "/api/status", "/v1/models/org/modle-77"):
                assert router.client.get(path).status_code == (404 if "modle" in path else 200)
                time.sleep(0.25)
        assert all(followers)
    longest = max(delay for _, delay in streams.result()) * 1000
    what = "Longest chunk delay with 5,000 models, scrapes, listings and 10 event streams"
    yield Row(what, f"{longest:.0f} ms", f"the streams alone, {alone:.0f} ms", "", "at most 50 ms", longest <= 50)


def idle(router, seconds=30):
    router.start(memory_pressure_threshold="95%", models={"chat": {"model": str(snapshot(SMOLLM)), "preload": True}})
    router.wait_until("chat", state="ready")
    router.wait_for_spare()
    before, began = cpu_seconds(router.process), time.monotonic()
    time.sleep(seconds)
    share = (cpu_seconds(router.process) - before) / (time.monotonic() - began)
    size = psutil.Process(router.process.pid).memory_info().rss / 1e6
    yield Row("Idle router, memory", f"{size:.0f} MB", "", "", "under 80 MB", size < 80)
    yield Row("Idle router, CPU", f"{share:.2%} of a core", "", "", "under 0.5%", share < 0.005)
