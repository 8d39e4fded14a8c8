"""A loaded model stays within the budget whatever it is asked, as the operating system sees it every 20 ms."""

import random

import pytest

from tests.support.models import SMOLLM
from tests.support.peak import Peak, held_bytes
from tests.support.router import wait_for
from tests.workers.engine import tiny

pytestmark = pytest.mark.slow

MB = 10**6
WORDS = ["river", "stone", "lamp", "window", "garden", "letter", "bridge", "winter", "market", "horse", "bread", "song"]


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def chat(router, model, text, max_tokens=16):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    body["temperature"] = 0
    return router.client.post("/v1/chat/completions", json=body, timeout=600)


def burst(router, threads, model, count=32, longest=156):
    texts = [words(1 + index * (longest - 1) // (count - 1), index) for index in range(count)]
    return [threads.submit(chat, router, model, text) for text in texts]


def loaded(router, model):
    """Its process, and its size at rest."""
    router.load(model).raise_for_status()
    pid = router.model(model)["pid"]
    return pid, held_bytes(pid)


def start(router, budget_bytes, **models):
    router.start(spare_workers=0, memory_budget=budget_bytes, models=models)


def test_a_burst_and_a_long_prompt_stay_within_a_tight_budget(router, threads):
    start(router, 1000 * MB, chat={"model": SMOLLM, "options": {"float32": True}})
    pid, resting_bytes = loaded(router, "chat")

    with Peak(pid) as peak:
        answers = burst(router, threads, "chat")
        wait_for(lambda: router.model("chat")["waiting_for_memory"], 120, 0.1)
        assert [answer.result().status_code for answer in answers] == [200] * 32
    print(f"at rest {resting_bytes / MB:.0f} MB; the burst peaked at {peak.bytes / MB:.0f} MB")
    assert resting_bytes + 50 * MB < peak.bytes <= 1100 * MB

    with Peak(pid) as peak:
        refused = chat(router, "chat", words(8000, 0))
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (400, "context_length_exceeded")
        assert 1500 < error["context_length"] < 8000 < error["prompt_tokens"]
        assert chat(router, "chat", words(1500, 0), 4).json()["usage"]["prompt_tokens"] > 1500
    print(f"the long prompt peaked at {peak.bytes / MB:.0f} MB; {error['message']}")
    assert peak.bytes <= 1100 * MB
    assert router.model("chat")["pid"] == pid


@pytest.mark.parametrize(("kind", "cache_bytes"), [("chat", 0), ("vlm", 50 * MB)])
def test_after_a_burst_on_a_roomy_budget_a_worker_returns_to_its_weights_and_its_cache(
    router, threads, kind, cache_bytes
):
    start(router, 8000 * MB, chat={"model": SMOLLM, "kind": kind, "options": {"prompt_cache_bytes": cache_bytes}})
    pid, resting_bytes = loaded(router, "chat")
    with Peak(pid) as peak:
        answers = (
            burst(router, threads, "chat", longest=30) if kind == "chat" else burst(router, threads, "chat", 12, 30)
        )
        assert {answer.result().status_code for answer in answers} == {200}
    most_bytes = 1.1 * resting_bytes + cache_bytes
    assert kind == "vlm" or peak.bytes > most_bytes
    wait_for(lambda: max(held_bytes(pid), router.model("chat")["charged_bytes"]) <= most_bytes, 20)
    print(f"at rest {resting_bytes / MB:.0f} MB, peak {peak.bytes / MB:.0f} MB, idle {held_bytes(pid) / MB:.0f} MB")


def test_two_workers_that_grow_at_once_share_the_budget(router, threads):
    entries = {name: {"model": SMOLLM, "options": {"max_tokens": count}} for name, count in (("a", 16), ("b", 17))}
    start(router, 1800 * MB, **entries)
    pids = [loaded(router, name)[0] for name in entries]
    resting_bytes = held_bytes(*pids)
    with Peak(*pids) as peak:
        answers = [answer for name in entries for answer in burst(router, threads, name, 16, 40)]
        assert [answer.result().status_code for answer in answers] == [200] * 32
    print(f"at rest {resting_bytes / MB:.0f} MB, peak {peak.bytes / MB:.0f} MB")
    assert resting_bytes + 50 * MB < peak.bytes <= 1.1 * 1800 * MB
    assert [router.model(name)["pid"] for name in entries] == pids


def test_two_answers_that_outgrow_the_budget_together_both_get_all_their_tokens(router, threads, tmp_path):
    """Each answer's state takes 64 MB at its end, and there is room for one and a half."""
    entries = {name: {"model": str(tiny.build(tmp_path / name, **tiny.WIDE))} for name in "ab"}
    start(router, 8000 * MB, **entries)
    assert {chat(router, name, "Hello").status_code for name in entries} == {200}
    router.client.delete("/api/prompts").raise_for_status()
    pids = [router.model(name)["pid"] for name in entries]
    budget_bytes = held_bytes(*pids) + 130 * MB
    router.write(spare_workers=0, memory_budget=budget_bytes, models=entries)
    wait_for(lambda: router.metric("memory_budget_bytes") == budget_bytes)

    def ask(name):
        body = {"model": name, "prompt": "Go", "max_tokens": 700, "ignore_eos": True, "temperature": 0}
        return router.client.post("/v1/completions", json=body, timeout=300).raise_for_status().json()

    with Peak(*pids) as peak:
        together = list(threads.map(ask, entries))
    assert [answer["usage"]["completion_tokens"] for answer in together] == [700, 700]
    assert together[0]["choices"][0]["text"] == together[1]["choices"][0]["text"]
    assert peak.bytes <= 1.05 * budget_bytes
