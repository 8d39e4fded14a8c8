"""The registry finds the models that are already on disk."""

import asyncio
import json
import shutil
import threading

import pytest

from router.config import Config
from router.config.schema import Settings
from router.errors import ApiError
from router.memory.learned import Learned
from router.models import discovery
from router.models.locate import NoSuchModel
from router.models.registry import Registry
from tests.support.hub import fake_model, put_in_cache, whisper_conversion, write_files
from tests.support.tiny_gguf import write_gguf


@pytest.fixture
def start(home, monkeypatch):
    """A registry in force. Its `profiles` are what a scheduler would know."""
    monkeypatch.setattr(discovery, "SLOW_SEARCH_SECONDS", 120)  # so that a busy machine isn't taken for a slow disk

    async def start(registry=None, **settings):
        config = Config(Settings.model_validate({"discover": True} | settings), home / "registry.yaml")
        if registry is None:
            profiles = {}

            def dispatch(event):
                profiles.update({profile.name: profile for profile in event.profiles})
                for name in event.removed:
                    del profiles[name]

            registry = Registry(config, Learned(home / "state"), dispatch)
            registry.profiles = profiles
        await registry.apply(config)
        return registry

    return start


async def settle(registry, count):
    async with asyncio.timeout(120):
        while len(registry.models) < count:
            await registry.refresh()


async def refusal(registry, name):
    with pytest.raises(ApiError) as caught:
        await registry.resolve(name)
    return caught.value.message


async def test_every_whole_model_that_can_run_is_found_and_no_other(start, home):
    put_in_cache(home / "hub", "acme/whole", fake_model())
    put_in_cache(home / "hub", "acme/whisper-mlx", whisper_conversion())
    put_in_cache(home / "hub", "acme/voice-only", {"voices/a.safetensors": b"x"})
    put_in_cache(home / "hub", "acme/cut", fake_model() | {"model.safetensors": fake_model()["model.safetensors"][:-1]})
    write_gguf(put_in_cache(home / "hub", "acme/tiny-GGUF", {}) / "tiny-Q8.gguf")
    write_files(home / ".lmstudio/models/studio/own", fake_model())
    write_files(home / ".lmstudio", {"settings.json": json.dumps({"downloadsFolder": str(home / "moved")}).encode()})
    for name in ("two-Q4.gguf", "two-Q8.gguf", "mmproj-two.gguf"):
        write_gguf(home / "moved/studio/two" / name)
    write_files(home / "Disk [1]/deep/er/mine", fake_model())
    (home / "Disk [1]/broken").symlink_to(home / "gone")
    (home / "Disk [1]/loop").symlink_to(home / "Disk [1]/loop")
    (home / "Disk [1]/deep/up").symlink_to(home / "Disk [1]")

    registry = await start(discover=["Disk [1]", "away"])
    await settle(registry, 7)
    gguf = {"acme/tiny-GGUF/tiny-Q8", "studio/two/two-Q4", "studio/two/two-Q8"}
    assert registry.profiles.keys() == {"acme/whole", "acme/whisper-mlx", "studio/own", "deep/er/mine"} | gguf
    assert {name for name, profile in registry.profiles.items() if not profile.fetched} == {"acme/whisper-mlx"}
    short = {"MINE:latest": "deep/er/mine", "acme/tiny-GGUF": "acme/tiny-GGUF/tiny-Q8", "two-q4": "studio/two/two-Q4"}
    assert {name: (await registry.resolve(name)).name for name in short} == short
    assert "could be 'studio/two/two-Q4' or 'studio/two/two-Q8'" in await refusal(registry, "two")
    assert (await refusal(registry, "cut")).endswith("is cut short by 1 B. Delete the model and download it again")


async def test_an_entry_comes_first_and_the_same_weights_keep_one_worker(start, home):
    for repo_id in ("acme/one", "acme/chat", "acme/twin"):
        put_in_cache(home / "hub", repo_id, fake_model())
    write_files(home / ".lmstudio/models/acme/twin", fake_model())
    registry = await start(models={"chat": {"model": "acme/one"}})
    await settle(registry, 4)
    assert registry.models.keys() == {"chat", "acme/chat", "acme/twin", str(home / ".lmstudio/models/acme/twin")}
    assert [(await registry.resolve(name)).name for name in ("chat", "acme/one", "one")] == ["chat"] * 3
    assert registry.models["acme/twin"].folder is None


async def test_models_come_and_go_with_their_files_and_a_reload_drops_none(start, home):
    registry = await start()
    await registry.refresh()
    snapshot = put_in_cache(home / "hub", "acme/new", fake_model())
    model = (await registry.resolve("new")).model
    revision = registry.profiles["acme/new"].revision

    await start(registry, idle_ttl=5)
    assert (registry.profiles["acme/new"].idle_ttl_seconds, registry.profiles["acme/new"].revision) == (5, revision)

    shutil.rmtree(snapshot)
    with pytest.raises(NoSuchModel):  # and is not downloaded, since nothing allows that
        await registry.relocate(model)
    await registry.refresh()
    assert not registry.profiles and not registry.models


async def test_a_model_that_has_just_come_to_lm_studio_is_not_taken_for_one_to_download(start, home):
    registry = await start(allow_unlisted=["*"])
    await registry.refresh()
    folder = write_files(home / ".lmstudio/models/studio/own", fake_model())
    assert (await registry.resolve("studio/own")).model.folder == folder
    assert (await registry.resolve("studio/absent")).model.folder is None


async def test_a_reload_tells_the_scheduler_of_changes_and_keeps_what_was_read_meanwhile(start, home):
    models = {name: {"model": str(write_files(home / name, fake_model()))} for name in ("a", "b", "c")}
    registry = await start(models=models)
    before = dict(registry.profiles)
    (home / "a/config.json").unlink()
    changed = {"a": models["a"], "b": models["b"] | {"priority": "high"}, "c": {"url": "http://127.0.0.1:9"}}
    await asyncio.gather(start(registry, models=changed), registry.relocate(registry.models["a"]))
    assert before["a"].fetched and not registry.profiles["a"].fetched and registry.located["a"].damage
    assert registry.profiles["b"].priority == "high" and "c" not in registry.profiles


async def test_without_discover_a_404_says_how_to_allow_what_is_on_disk(start, home):
    put_in_cache(home / "hub", "acme/one", fake_model())
    write_files(home / ".lmstudio/models/studio/own", fake_model())
    registry = await start(discover=False)
    for name in ("acme/one", "one", "studio/own", str(home / "hub")):
        message = await refusal(registry, name)
        assert "`discover" in message and "`allow_unlisted`" in message
    assert "discover" not in await refusal(registry, "acme/absent") and not registry.models


async def test_a_disk_that_never_answers_holds_up_neither_the_start_nor_other_places(start, home, monkeypatch):
    put_in_cache(home / "hub", "acme/one", fake_model())
    is_back, scan, tries = threading.Event(), discovery.scan, []

    def slow_scan(config, place, earlier):
        if place.folder == home / "away":
            tries.append(place)
            is_back.wait()
        return scan(config, place, earlier)

    monkeypatch.setattr(discovery, "scan", slow_scan)
    monkeypatch.setattr(discovery, "SLOW_SEARCH_SECONDS", 0.05)
    write_files(home / "away/late", fake_model())
    try:
        registry = await start(discover=["away"])
        await settle(registry, 1)
        await asyncio.gather(*(registry.refresh() for _ in range(20)))
        assert registry.models.keys() == {"acme/one"} and len(tries) == 1
    finally:
        is_back.set()
    await settle(registry, 2)


async def test_a_name_is_not_refused_while_a_long_first_search_still_finds_models(start, home, monkeypatch):
    for name in "ab":
        write_files(home / "shelf" / name, fake_model())
    has_found_one, may_go_on, find = threading.Event(), threading.Event(), discovery.find

    def slow_find(model):
        if model.name == "b":
            has_found_one.set()
            may_go_on.wait()
        return find(model)

    async def give_up(_):
        await asyncio.to_thread(has_found_one.wait)
        asyncio.get_running_loop().call_soon(may_go_on.set)

    monkeypatch.setattr(discovery, "find", slow_find)
    monkeypatch.setattr(discovery.Discovery, "refresh", give_up)
    assert (await (await start(discover=["shelf"])).resolve("b")).name == "b"


@pytest.mark.slow
async def test_a_thousand_folders_are_read_after_the_start_and_only_once(start, home, monkeypatch):
    for number in range(1000):
        write_files(home / f"shelf/m{number}", fake_model())
    find, reads = discovery.find, []
    monkeypatch.setattr(discovery, "find", lambda model: reads.append(model) or find(model))
    registry = await start(discover=["shelf"])
    assert not registry.models
    await settle(registry, 1000)
    await registry.refresh()
    assert len(reads) == len(registry.profiles) == 1000
