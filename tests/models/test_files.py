"""Finding and weighing a model's files."""

import fcntl
import sys
from pathlib import Path

import pytest

from router.config import Config
from router.config.schema import Entry, Settings
from router.memory.learned import Learned
from router.models import hub_client
from router.models.locate import Located, Unusable, locate
from router.models.sizing import Sizing
from router.models.sources import hub
from router.models.weights import Weights
from tests.support.hub import fake_model, safetensors, write_files

SNAPSHOT = "hub/models--acme--one/snapshots/abc"


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Writes files of the given sizes beside a registry, and locates an entry of it."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def find(sizes, **entry):
        for name, size in sizes.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(b"{}".ljust(size))
        hub.point_to("acme/one", None, "abc")
        return locate(Config(Settings(), tmp_path / "registry.yaml").model("name", Entry(**entry)))

    return find


@pytest.mark.parametrize(
    ("sizes", "arguments", "total"),
    [
        ({"a.gguf": 100, "eyes.gguf": 20}, ["-m", "a.gguf", "--mmproj=eyes.gguf", "--alias", "a.gguf"], 120),
        ({"a-00001-of-00002.gguf": 100, "a-00002-of-00002.gguf": 50}, ["-m", "a-00001-of-00002.gguf"], 150),
        ({"m/config.json": 2, "m/model.safetensors": 100, "m/pytorch_model.bin": 900}, ["--model", "m"], 100),
        ({f"{SNAPSHOT}/config.json": 2, f"{SNAPSHOT}/model.safetensors": 100}, ["--model", "acme/one"], 100),
        ({"all/a.gguf": 100, "notes.txt": 100}, ["--models-dir", "all", "notes.txt", "", "x" * 5000], 0),
    ],
    ids=["files", "shards", "a folder", "a hub id", "not weights"],
)
def test_the_weights_that_a_command_names_are_weighed(find, sizes, arguments, total):
    assert find(sizes, command=[sys.executable, *arguments]).weights.size_bytes == total


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({}, "is not a folder"),
        ({"m/config.json": 2}, "has no weight files"),
        ({"m/model.onnx": 9}, "serve it with a `command`"),
        ({"m/a.gguf": 9, "m/b.gguf": 9}, "Name the one to run, out of: a.gguf, b.gguf"),
        ({"m/model-00001-of-00002.safetensors": 9}, "lacks model-00002-of-00002.safetensors"),
    ],
)
def test_a_folder_that_cannot_be_loaded_says_why(find, sizes, cause):
    with pytest.raises(Unusable, match=cause):
        find(sizes, model="./m")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", safetensors(bytes(8))[:-3], "cut short by 3 B"),
        ("model.safetensors", safetensors(bytes(8))[:20], "not a safetensors file"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("model.safetensors", b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("adapters.safetensors", b"", None),
        ("voices/model.safetensors", b"", None),
    ],
)
def test_damage_to_the_models_own_weights_is_found_without_a_load(find, tmp_path, name, content, cause):
    write_files(tmp_path / "m", fake_model() | {name: content})
    damage = find({}, model="./m").damage
    assert cause in damage if cause else damage is None


@pytest.mark.parametrize(
    "left",
    [
        "config.json",
        "model-00001-of-00002.safetensors config.json tokenizer.json",
        "pytorch_model.bin config.json tokenizer.json",
        "voices/af_heart.safetensors",
        "voices/af_heart.safetensors config.json",
        "model.safetensors",
        "model.safetensors config.json",
    ],
)
def test_what_another_program_left_in_the_cache_is_not_taken_for_the_model(find, tmp_path, left):
    write_files(tmp_path / SNAPSHOT, {name: fake_model().get(name, b"weights") for name in left.split()})
    assert find({}, model="acme/one") is None


def test_what_a_finished_download_lacks_is_named_and_not_downloaded_again(find, tmp_path):
    write_files(tmp_path / SNAPSHOT, {name: data for name, data in fake_model().items() if name != "tokenizer.json"})
    write_files(hub.locks_folder("acme/one"), {hub.whole_mark("acme/one", "abc").name: b""})
    assert "lacks a tokenizer" in find({}, model="acme/one").damage


def test_abandoned_parts_are_removed_but_not_one_that_is_being_written(find, tmp_path):
    blobs, locks = "hub/models--acme--one/blobs", "hub/.locks/models--acme--one"
    find({f"{blobs}/dead.1.incomplete": 9, f"{blobs}/live.2.incomplete": 9, f"{locks}/live.lock": 0}, url="http://h")
    with (tmp_path / locks / "live.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        hub_client.remove_parts("acme/one")
    assert [path.name for path in (tmp_path / blobs).iterdir()] == ["live.2.incomplete"]


@pytest.mark.parametrize(
    ("entry", "kind", "released"),
    [
        ({"model": "a/b", "options": {"float32": False}}, "chat", "1409acf1c2ccd87933a0"),
        ({"command": ["serve", "${PORT}"], "apis": ["chat"]}, None, "f1cd1d17d4aa4f2acedc"),
    ],
)
def test_a_fingerprint_is_as_first_released_so_that_learned_sizes_still_count(tmp_path, entry, kind, released):
    config = Config(Settings(priority="low", prompt_store=False, discover=True), Path("/r/registry.yaml"))
    files = Located(Weights(1, 0, (("/r/m", 1, 2),)), kind=kind)
    assert Sizing(config, Learned(tmp_path), {}).fingerprint(config.model("a", Entry(**entry)), files) == released
