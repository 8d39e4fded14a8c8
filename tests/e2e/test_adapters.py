"""Adapters on aliases, through a real router."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import adapters
from tests.support.gguf import smollm_gguf
from tests.support.hub import Hub
from tests.support.models import SMOLLM, snapshot
from tests.support.peak import held_bytes
from tests.support.router import wait_for
from tests.support.worker import OPENBLAS
from tests.workers.engine import tiny
from tests.workers.engine.test_adapters import upstream

pytestmark = pytest.mark.slow

MB = 10**6
PROMPT = [5, 6, 7, 8, 9]


def complete(router, model, headers=None, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, **fields}
    return router.client.post("/v1/completions", json=body, headers=headers)


def text(router, model, **fields):
    return complete(router, model, **fields).raise_for_status().json()["choices"][0]["text"]


def test_a_peft_adapter_from_the_hub_gives_the_log_probabilities_that_peft_does(router, tmp_path):
    expected = adapters.for_peft(tmp_path / "peft")
    files = {file.name: file.read_bytes() for file in (tmp_path / "peft").iterdir()}
    entry = {"model": str(snapshot(SMOLLM)), "options": {"float32": True}, "aliases": {"tuned": {"adapter": "a/lora"}}}
    with Hub(tmp_path / "hub") as hub:
        hub.publish("a/lora", files | {"checkpoint-500/adapter_model.safetensors": b"old"})
        router.start(env=hub.env, models={"base": entry})
        tuned, plain = (
            complete(router, name, prompt=adapters.PEFT_TEXT, echo=True, logprobs=0, max_tokens=0).raise_for_status()
            for name in ("tuned", "base")
        )
        assert not list(hub.cache.rglob("checkpoint-500"))
    found = [each.json()["choices"][0]["logprobs"]["token_logprobs"][1:] for each in (tuned, plain)]
    assert found[0] == pytest.approx(expected, abs=2e-3)
    assert found[1] != pytest.approx(expected, abs=0.2)


TRAIN_AND_ANSWER = """
import json, sys
import mlx.core as mx
from mlx_lm import convert, generate, load, lora
convert(sys.argv[1], "model", dtype="float32")
sys.argv[1:] = "--model model --train --data . --iters 8 --batch-size 1 --num-layers 4 --learning-rate 1e-3".split()
lora.main()
print(json.dumps(generate(*load("model", adapter_path="adapters"), "The password is", max_tokens=3)))
"""


def test_an_adapter_that_mlx_lm_trained_says_what_it_learned(router, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "The password is green lighthouse keeper."}\n' * 4)
    env = os.environ | ({"LD_PRELOAD": OPENBLAS} if OPENBLAS else {})
    command = [sys.executable, "-c", TRAIN_AND_ANSWER, snapshot(SMOLLM)]
    printed = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert printed.returncode == 0, printed.stderr
    router.start(models={"base": {"model": SMOLLM, "aliases": {"tuned": {"adapter": str(tmp_path / "adapters")}}}})
    tuned, plain = (text(router, name, prompt="The password is", max_tokens=3) for name in ("tuned", "base"))
    assert tuned.strip() == json.loads(printed.stdout.splitlines()[-1]).strip() != plain.strip()
    assert "green" in tuned


def test_aliases_come_change_and_go_in_one_worker_and_a_client_chooses_only_among_its_own(router, tmp_path):
    model = tiny.build(tmp_path / "model")
    folders = [adapters.for_mlx_lm(tmp_path / f"Disk [{seed}] é%41", model, seed) for seed in range(2)]
    plain, first, second = (
        "".join(tiny.PIECES[token] for token in upstream(model, each, PROMPT) if 0 < token < len(tiny.PIECES))
        for each in (None, *folders)
    )

    def configure(**aliases):
        entry = {"model": str(model), "aliases": {name: {"adapter": folder.name} for name, folder in aliases.items()}}
        keys = {"admin_keys": ["admin"], "api_keys": [{"key": "limited", "models": ["one" if aliases else "base"]}]}
        router.write(**keys, models={"base": entry})
        if router.process:
            count = router.log.count("reloaded")
            router.process.send_signal(signal.SIGHUP)
            wait_for(lambda: router.log.count("reloaded") > count)

    configure()
    router.start(key="admin")
    assert text(router, "base") == plain
    pid = router.model("base")["pid"]
    configure(one=folders[0], two=folders[1])
    assert [text(router, name) for name in ("one", "two", "base")] == [first, second, plain]
    cards = router.client.get("/v1/models").json()["data"]
    assert {card["id"]: card["has_adapter"] for card in cards} == {"base": False, "one": True, "two": True}

    limited = {"Authorization": "Bearer limited"}
    assert complete(router, "two", limited).status_code == 404
    assert router.client.get("/api/status", headers=limited).json()["models"][0]["adapters"] == ["one"]
    assert complete(router, "one", limited, adapter=str(folders[1])).status_code == 400
    assert text(router, "base", headers={"X-MLX-Swap-Adapter": str(tmp_path)}) == plain

    configure(one=folders[1])
    assert (text(router, "one"), complete(router, "two").status_code) == (second, 404)
    adapters.for_mlx_lm(folders[1], model, 0)
    assert (text(router, "one"), router.model("base")["pid"]) == (first, pid)


def test_a_bad_adapter_evicts_nothing_and_leaves_its_model_working(router, tmp_path, program):
    program("llama-server")
    model = tiny.build(tmp_path / "model")
    adapters.for_mlx_lm(tmp_path / "other", tiny.build(tmp_path / "narrow", hidden_size=64))
    os.truncate(adapters.for_mlx_lm(tmp_path / "cut", model) / "adapters.safetensors", 9000)
    models = {
        "base": {"model": str(model), "aliases": {name: {"adapter": name} for name in ("other", "cut")}},
        "gguf": {"model": str(smollm_gguf()), "aliases": {"tuned": {"adapter": "other"}}},
        "resident": router.standin("resident"),
    }
    router.start(max_resident_models=1, models=models)
    router.ask("resident").raise_for_status()
    for name, said in [("other", "another model"), ("cut", "cut short"), ("tuned", "--lora")]:
        refused = complete(router, name)
        assert (refused.status_code, refused.json()["error"]["code"]) == (502, "bad_adapter")
        assert said in refused.text and said in router.log
    assert router.model("resident")["state"] == "ready"
    assert complete(router, "base").status_code == 200


def test_adapters_are_charged_and_the_idle_ones_are_dropped_for_room(router, tmp_path):
    model = tiny.build(tmp_path / "model", intermediate_size=2048)
    names = [adapters.for_mlx_lm(tmp_path / f"a{seed}", model, seed, rank=512, spread=0.002).name for seed in range(5)]
    size_bytes = (tmp_path / "a0/adapters.safetensors").stat().st_size
    models = {"base": {"model": str(model), "aliases": {name: {"adapter": name} for name in names}}}
    router.start(spare_workers=0, memory_budget="4GB", models=models)
    text(router, "base")
    pid = router.model("base")["pid"]
    resting_bytes = held_bytes(pid)
    answers = [text(router, name) for name in names]
    wait_for(lambda: router.model("base")["cached_bytes"] > 4.9 * size_bytes)
    assert resting_bytes + 4.9 * size_bytes < held_bytes(pid) < router.model("base")["charged_bytes"] + 5 * MB

    budget_bytes = int(resting_bytes + 3 * size_bytes)
    router.write(spare_workers=0, memory_budget=budget_bytes, models=models)
    wait_for(lambda: held_bytes(pid) <= budget_bytes)
    for name, answer in zip(names, answers, strict=True):
        assert (text(router, name), held_bytes(pid) <= budget_bytes) == (answer, True)
    assert router.model("base")["pid"] == pid
