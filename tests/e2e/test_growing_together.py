"""Two real workers with begun answers, of which neither can finish beside the other's weights."""

import dataclasses
import signal

import pytest

from tests.support import families
from tests.support.peak import held_bytes
from tests.support.router import wait_for

pytestmark = pytest.mark.slow

MB = 10**6
TOKENS = 260
# A token's keys and values take 131 kB, and the weights 45 MB.
WIDE = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 256, "intermediate_size": 16384}


def test_one_frees_its_weights_for_the_other_and_both_answers_get_all_their_tokens(router, threads, monkeypatch):
    family = families.FAMILIES["qwen3"]
    monkeypatch.setitem(families.FAMILIES, "wide", dataclasses.replace(family, config=family.config | WIDE))
    models = {name: {"model": str(families.build(router.folder / name, "wide"))} for name in "ab"}
    router.start(spare_workers=0, memory_budget="4GB", models=models)
    for load in [threads.submit(router.load, name) for name in models]:
        load.result().raise_for_status()
    resting = {pid: held_bytes(pid) for pid in (router.model(name)["pid"] for name in models)}

    body = {"prompt": " ".join(families.WORDS[:20]), "max_tokens": TOKENS, "temperature": 0}
    calls = [threads.submit(router.client.post, "/v1/completions", json=body | {"model": name}) for name in models]
    wait_for(lambda: all(held_bytes(pid) > size + 25 * MB for pid, size in resting.items()), 60)
    router.write(spare_workers=0, memory_budget=sum(resting.values()) + 105 * MB, models=models)
    router.process.send_signal(signal.SIGHUP)
    wait_for(lambda: any(0 < held_bytes(pid) < size - 25 * MB for pid, size in resting.items()), 60)
    first, second = (call.result().json() for call in calls)
    assert [answer["usage"]["completion_tokens"] for answer in (first, second)] == [TOKENS, TOKENS]
    assert first["choices"] == second["choices"]
    assert router.metric("loads_total", result="success") == 2
