"""What the pool does with a built-in worker's messages, and what it sends back."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from router.journal import GuessSettled, StoreUsed, Usage, Used
from router.pool import fleet
from router.pool.builtin import BuiltinWorker
from tests.pool.support import Strings, quick, told, until, use
from tests.support.models import SMOLLM, WHISPER, snapshot
from tests.support.router import is_running

MB = 10**6


def chat(**entry):
    return {"model": str(snapshot(SMOLLM)), "options": {"float32": False}, **entry}


@pytest.fixture
async def strings_of(start_pool):
    held = []

    async def take(pool, name="chat"):
        held.append(await Strings.of(pool, name))
        return held[-1]

    yield take
    for strings in held:
        strings.close()


async def test_a_want_evicts_an_idle_model_before_it_is_granted_and_a_rest_gives_the_room_back(start_pool, strings_of):
    pool = await start_pool(memory_budget="2GB", models={"chat": chat(), "idle": quick("idle", memory="1GB")})
    idle, worker = await use(pool, "idle"), await strings_of(pool)
    assert (await worker.hear("allow", serial=0))["most_bytes"] == 2000 * MB
    assert worker.spec.charge_bytes == pool.view.model("chat")["charged_bytes"]
    worker.say("want", serial=1, bytes=1500 * MB, waiting=2)
    assert (await worker.hear("allow", serial=1))["coming"]
    await worker.hear("allow", serial=1, bytes=1500 * MB)
    assert not is_running(idle)
    worker.say("rest", serial=2, bytes=100 * MB)
    await worker.hear("allow", serial=2)
    assert pool.view.model("chat")["charged_bytes"] == 100 * MB


async def test_a_cache_is_shed_for_a_load_and_its_worker_stays(start_pool, strings_of):
    pool = await start_pool(memory_budget="2GB", models={"chat": chat(), "next": quick("next", memory="1GB")})
    worker = await strings_of(pool)
    worker.say("want", serial=1, bytes=5000 * MB, least_bytes=100 * MB, cached_bytes=0, waiting=0)
    await worker.hear("allow", serial=1, bytes=2000 * MB, coming=False)
    worker.say("rest", serial=2, bytes=1500 * MB, cached_bytes=1400 * MB)
    await worker.hear("allow", serial=2)
    swap = asyncio.create_task(use(pool, "next"))
    assert (await worker.hear("shed"))["bytes"] == 500 * MB
    assert pool.view.state_of("next") == "unloaded"
    worker.say("rest", serial=3, bytes=1000 * MB, cached_bytes=900 * MB)
    await swap
    assert (is_running(worker.pid), pool.view.model("chat")["cached_bytes"]) == (True, 900 * MB)


async def test_a_burst_does_not_become_a_built_in_workers_learned_size(start_pool, strings_of):
    pool = await start_pool(models={"chat": chat()})
    worker = await strings_of(pool)
    learned = pool.view.model("chat")["expected_bytes"]
    worker.say("allocate", bytes=200 * MB)
    await until(lambda: pool.view.model("chat")["memory_bytes"] > 200 * MB)
    await pool.unload("chat", force=True)
    assert pool.view.model("chat")["expected_bytes"] == learned < 50 * MB


async def test_counts_reach_the_subscribers_and_a_garbled_message_costs_only_itself(start_pool, strings_of):
    pool, reports = await start_pool(models={"chat": chat()}), []
    pool.subscribers.append(reports.append)
    worker = await strings_of(pool)
    worker.say("want")
    worker.say("usage", call=7, key="k", prompt_tokens=9, cached_tokens=5, generated_tokens=3, generation_seconds=0.5)
    worker.say("store", event="hit")
    await until(lambda: len(reports) == 2)
    assert reports == [Used("chat", "k", 7, Usage(9, 5, 3, 0.5)), StoreUsed("chat", "hit")]


async def test_an_evicted_worker_saves_before_it_is_signalled_and_the_log_says_what(start_pool, strings_of):
    pool = await start_pool(max_resident_models=1, models={"chat": chat(), "next": quick("next")})
    worker = await strings_of(pool)
    swap = asyncio.create_task(use(pool, "next"))
    assert (await worker.hear("save"))["seconds"] == 3
    worker.say("saved", entries=2, tokens=4100, bytes=180 * MB)
    await swap
    assert "saved 2 prompts (4,100 tokens, 180 MB) in " in told(pool, "evicted")[0]


@pytest.mark.parametrize("fate", ["ran out of time", "died"])
async def test_a_save_that_never_ends_holds_up_the_next_load_no_longer_than_its_limit(
    start_pool, strings_of, monkeypatch, caplog, fate
):
    monkeypatch.setattr(fleet, "SAVE_SECONDS", 600 if fate == "died" else 0.01)
    pool = await start_pool(max_resident_models=1, models={"chat": chat(), "next": quick("next")})
    worker = await strings_of(pool)
    swap = asyncio.create_task(use(pool, "next"))
    await worker.hear("save")
    if fate == "died":
        os.kill(worker.pid, signal.SIGKILL)
    await swap
    assert not is_running(worker.pid)
    assert f"chat {fate} while saving" in caplog.text


async def test_a_forced_unload_saves_nothing(start_pool, strings_of):
    pool = await start_pool(models={"chat": chat()})
    worker = await strings_of(pool)
    await pool.unload("chat", force=True)
    assert await worker.hear("save") is None


@pytest.mark.parametrize("kept", [False, True], ids=["own folder", "prompt_store_dir"])
async def test_a_shutdown_saves_only_into_a_folder_that_outlasts_it(start_pool, strings_of, kept):
    pool = await start_pool(models={"chat": chat()}, prompt_store_dir="kept" if kept else None)
    worker = await strings_of(pool)
    pool.shut_down(60)
    assert bool(await worker.hear("save")) == kept


@pytest.mark.parametrize(
    "entry", [{"prompt_store": False}, {"options": {"prompt_cache_bytes": 0}}], ids=["prompt_store", "no cache"]
)
async def test_a_model_with_saving_off_is_given_no_folder(start_pool, strings_of, tmp_path, entry):
    pool = await start_pool(models={"chat": chat(**entry)})
    worker = await strings_of(pool)
    await pool.unload("chat", force=False)
    assert (worker.spec.prompt_store, await worker.hear("save")) == (None, None)
    assert not (tmp_path / "state" / "prompts").exists()


async def test_forget_reaches_the_worker_and_takes_what_it_was_just_saving(start_pool, strings_of):
    pool = await start_pool(models={"chat": chat()})
    worker = await strings_of(pool)
    assert await pool.forget_prompts(None) == (0, 0)
    assert await worker.hear("forget")
    unloading = asyncio.create_task(pool.unload("chat", force=False))
    await worker.hear("save")
    forgetting = asyncio.create_task(pool.forget_prompts("chat"))
    await asyncio.wait([forgetting], timeout=0.1)
    Path(worker.spec.prompt_store, "late.prompt").write_bytes(b"secret")
    worker.say("saved", entries=1, tokens=1, bytes=6)
    assert (await forgetting, await unloading) == ((1, 6), True)


async def test_a_wish_loads_a_model_with_no_request_waiting(start_pool):
    pool = await start_pool(models={"a": quick("a")})
    pool.wish(pool.registry.models["a"])
    await until(lambda: told(pool, "loaded"))
    assert pool.view.state_of("a") == "ready"


async def test_a_prefetch_is_journalled_and_its_use_is_reported(start_pool):
    pool, reports = await start_pool(prefetch="free", models={"a": quick("a"), "b": quick("b", idle_ttl=0.3)}), []
    pool.subscribers.append(reports.append)
    for _ in range(10):
        for name in "ab":
            await use(pool, name)
        if reports:
            break
        await until(lambda: pool.view.state_of("b") == "unloaded")
    assert reports == [GuessSettled("b", used=True)]
    assert told(pool, "prefetching") == ["prefetching b, expecting 30 MB"]


async def test_where_a_full_spare_has_no_room_one_imports_for_the_likeliest_model_alone(start_pool, monkeypatch):
    warm, imports = BuiltinWorker.warm, []
    monkeypatch.setattr(BuiltinWorker, "warm", lambda spare, targets: (imports.extend(targets), warm(spare, targets)))
    models = {"whisper": {"model": str(snapshot(WHISPER)), "memory": "100MB"}, "chat": chat(), "next": quick("next")}
    pool = await start_pool(memory_budget="140MB", spare_workers=1, max_resident_models=1, models=models)
    await use(pool, "whisper")
    await use(pool, "next")
    await pool.unload("next", force=False)
    (spare,) = await until(lambda: [each for each in pool.view.spares() if each["warmed"]])
    await pool.apply(pool.config)
    assert set(imports) == {("stt", "whisper")}
    assert await use(pool, "whisper") == spare["pid"]
    assert [line.split(", ")[-1] for line in told(pool, "loading")] == [
        "with no spare",
        "expecting 30 MB",
        "in a warm spare",
    ]
