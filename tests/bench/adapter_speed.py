"""What adapters cost in memory, in waiting and in tokens a second, on SmolLM2 with rank 8 on its last 16 layers."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.bench import peers
from tests.bench.common import Comparison, Row, quick_command, timed
from tests.support.adapters import for_mlx_lm
from tests.support.models import SMOLLM, snapshot
from tests.support.peak import held_bytes


def _ask(client, max_tokens=1, text="Hello", **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0, **fields}
    return client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]["completion_tokens"]


def _rate(client, number, requests, max_tokens):
    def ask(at):
        return _ask(client, max_tokens, f"{number} {at}. Write a long story about a lighthouse.", **requests[at])

    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as threads:
        return sum(threads.map(ask, range(len(requests)))) / (time.perf_counter() - began)


def adapters(router, rounds=3, burst_size=32, batch=8, max_tokens=48):
    model = snapshot(SMOLLM)
    folders = [
        for_mlx_lm(router.folder / f"a{at}", model, at, layers=16, spread=0.002) for at in range(burst_size + batch)
    ]
    many, few = folders[:burst_size], folders[burst_size:]
    entry = {"model": SMOLLM, "aliases": {each.name: {"adapter": str(each)} for each in folders}}
    models = {"base": entry, "small": {"command": quick_command("small")}}
    client = router.start(max_resident_models=1, memory_budget="8GB", models=models).client

    def cold():
        router.ask("small").raise_for_status()
        router.wait_for_spare()
        return timed(lambda: _ask(client, model="base"))

    cold_seconds = median(cold() for _ in range(rounds))
    router.wait_for_spare()

    def at_rest():
        client.delete("/api/prompts").raise_for_status()
        _ask(client, model="base")
        time.sleep(1)
        return held_bytes(router.model("base")["pid"])

    def first_wait(name):
        """Beside a second request that reads as many new tokens."""
        first = timed(lambda: _ask(client, model=name))
        client.delete("/api/prompts").raise_for_status()
        return first - timed(lambda: _ask(client, model=name))

    base_bytes, wait_seconds = at_rest(), median(first_wait(each.name) for each in many)
    share = wait_seconds / cold_seconds
    baseline = f"a cold start, {cold_seconds:.2f} s"
    yield Row("An adapter's first wait", f"{wait_seconds * 1000:.0f} ms", baseline, f"{share:.2f}", "0.1", share < 0.1)
    sum_bytes, size_bytes = base_bytes + sum((each / "adapters.safetensors").stat().st_size for each in many), at_rest()
    what, baseline = f"At rest with {len(many)} adapters", f"the base and their files, {sum_bytes / 1e6:.0f} MB"
    ratio = size_bytes / sum_bytes
    yield Row(what, f"{size_bytes / 1e6:.0f} MB", baseline, f"{ratio:.2f}", "at most 1.1", ratio <= 1.1)

    sides = [[{"model": "base"}] * batch, [{"model": each.name} for each in few]]
    rates = [[_rate(client, number, side, max_tokens) for side in sides] for number in range(rounds)]
    plain, mixed = map(median, zip(*rates, strict=True))
    what = f"Tokens a second, a batch over {batch} adapters"
    yield Row(
        what, f"{mixed:.1f}", f"the base, {plain:.1f}", f"{mixed / plain:.2f}", "at least 0.8", mixed >= 0.8 * plain
    )
    router.stop()
    with peers.mlx_lm_server(model, router.folder / "peer") as peer:
        _ask(peer, model="a")
        theirs = _rate(peer, 0, [{"model": "a", "adapters": str(each)} for each in few], max_tokens)
    yield Comparison(what, f"{mixed:.1f}", f"mlx_lm.server, {theirs:.1f}", f"{mixed / theirs:.1f}")
