"""Many clients, few slots and constant mischief: `python -m tests.bench.soak`. It exits non-zero on any finding."""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from tests.bench.common import quick_command
from tests.support.router import CHAT, Router, is_running, wait_for

HANG_SECONDS = 180
# A killed worker's last requests end within this time.
AFTERMATH_SECONDS = 5


def follows_from(kills, began, problem):
    """Whether its model's kills, at these times, explain the failure of a request that began then."""
    if not kills or not ("SIGKILL" in problem or "ClientPayloadError" in problem):
        return False
    # The backoff doubles with each kill in a row, up to a minute.
    recent = sum(at > kills[-1] - 120 for at in kills)
    backoff_seconds = min(60, 2 ** (recent - 1)) if "backing_off" in problem else 0
    return began <= kills[-1] + backoff_seconds + AFTERMATH_SECONDS


class Soak:
    def __init__(self, router, names, requests, mischief_seconds):
        self.router, self.names, self.left, self.mischief_seconds = router, names, requests, mischief_seconds
        self.process = psutil.Process(router.process.pid)
        self.counts = Counter()
        self.kills = []
        self.failures = []
        self.findings = []
        self.samples = []
        self.pids = set()

    async def run(self, clients):
        timeout = aiohttp.ClientTimeout(total=HANG_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.router.url, timeout=timeout, connector=connector) as self.session:
            await asyncio.gather(self.mischief(), *(self.client(random.Random(seed)) for seed in range(clients)))

    async def client(self, rng):
        weights = [1 / rank for rank in range(1, len(self.names) + 1)]
        while self.left > 0:
            self.left -= 1
            (model,) = rng.choices(self.names, weights)
            orders = rng.choice([{}, {}, {"sleep": 0.01}, {"chunks": 5, "interval": 0.005}])
            patience = rng.choice([0.001, 0.02, 0.5]) if rng.random() < 0.03 else None
            began = time.monotonic()
            try:
                async with asyncio.timeout(patience) as hang_up:
                    problem = await self.ask(model, orders)
            except TimeoutError:
                self.counts["hung up" if hang_up.expired() else "hung"] += 1
                continue
            self.counts["failed" if problem else "answered"] += 1
            if problem:
                self.failures.append((model, began, time.monotonic(), problem))

    async def ask(self, model, orders):
        try:
            async with self.session.post(CHAT, json={"model": model, **orders}) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            return repr(error)
        if response.status != 200:
            return f"{response.status} {body.decode()}"
        if not (body.endswith(b"[DONE]\n\n") if "chunks" in orders else json.loads(body)["name"] == model):
            self.findings.append(f"a wrong or cut answer passed for a whole one: {body[:100]}")
        return None

    async def mischief(self):
        rng = random.Random(-1)
        while self.left > 0:
            await asyncio.sleep(self.mischief_seconds)
            self.samples.append((self.process.memory_info().rss, self.process.num_fds()))
            async with self.session.get("/api/status") as response:
                running = [model for model in (await response.json())["models"] if model["pid"]]
            self.pids.update(model["pid"] for model in running)
            if not running:
                continue
            model = max(running, key=lambda each: (each["in_flight"] > 0, rng.random()))
            if (self.counts["unloads"] + self.counts["kills"]) % 2:
                self.counts["unloads"] += 1
                async with self.session.delete("/v1/models", params={"model_name": model["id"]}) as response:
                    assert response.status in (204, 404)
                continue
            with contextlib.suppress(psutil.NoSuchProcess):
                worker = psutil.Process(model["pid"])
                if worker.ppid() == self.process.pid:
                    worker.kill()
                    self.kills.append((model["id"], time.monotonic()))
                    self.counts["kills"] += 1

    def judge(self, clients):
        if self.counts["hung"]:
            self.findings.append(f"{self.counts['hung']} requests hung")
        for model, began, ended, problem in self.failures:
            kills = [at for name, at in self.kills if name == model and at <= ended]
            if not follows_from(kills, began, problem):
                self.findings.append(f"a request for {model} failed though its worker wasn't killed: {problem}")
        quarter = max(1, len(self.samples) // 4)
        # A sample may catch any number of the clients with a connection to a worker. The count at the end is exact.
        for index, (what, slack) in enumerate((("bytes of memory", 0), ("descriptors", clients))):
            early = max(sample[index] for sample in self.samples[: 2 * quarter])
            late = max(sample[index] for sample in self.samples[-quarter:])
            self.counts[f"{what}, first half"], self.counts[f"{what}, last quarter"] = early, late
            if late > early * 1.1 + slack:
                self.findings.append(f"the router's {what} grew from {early} to {late}")


def soak(folder, requests, clients=200, models=20, slots=3, mischief_seconds=1.0):
    """Returns the counts, and the findings."""
    names = [f"model{index}" for index in range(models)]
    with Router(folder) as router, tempfile.TemporaryDirectory(dir="/tmp") as temp:
        registry = {name: {"command": quick_command(name)} for name in names}
        router.start(env={"TMPDIR": temp}, max_resident_models=slots, models=registry)
        run = Soak(router, names, requests, mischief_seconds)
        router.status()
        descriptors = run.process.num_fds()
        asyncio.run(run.run(clients))
        run.judge(clients)
        wait_for(lambda: router.metric("in_flight_requests") + router.metric("queued_requests") == 0)
        run.counts["loads"] = int(router.metric("loads_total"))
        for name in names:
            router.unload(name)
        if (children := len(router.tree()) - 1) != 1:
            run.findings.append(f"{children} processes are left, where only the guard should be")
        # The event loop opens a few of its own on first use.
        if (now_open := run.process.num_fds()) > descriptors + 3:
            run.findings.append(f"{now_open} descriptors are open, against {descriptors} at the start")
        router.stop()
        run.findings += [f"process {pid} is left" for pid in run.pids if is_running(pid)]
        run.findings += [f"{path} is left" for path in Path(temp).iterdir()]
        run.findings += [line for line in router.log.splitlines() if " ERROR " in line]
    return run.counts, run.findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        counts, findings = soak(folder, parser.parse_args().requests)
    print(f"{time.monotonic() - began:.0f} s", *(f"{name}: {count}" for name, count in counts.items()), sep="\n")
    print(*findings[:50] or ["no findings"], sep="\n")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
