"""The prompt store's folders, and the limit that all writers share."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from router.pool import store as store_module
from router.pool.store import StoreFolders
from workers.contract import prompt_store


def write(folder, name, size_bytes, limit_bytes=1000, used_at_ns=None):
    """Whether there was room."""
    with prompt_store.room_for(folder, [size_bytes], limit_bytes, used_at_ns or time.time_ns()) as count:
        if count:
            with prompt_store.appearing(folder / f"{name}.prompt", used_at_ns) as file:
                file.write(b"x" * size_bytes)
    return bool(count)


def names(store):
    return sorted(path.stem for path in store.glob("*/*"))


@pytest.fixture
def open_store(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_parents", lambda: [tmp_path / "first", tmp_path / "second"])
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    opened = []

    def open_store(**registry):
        opened.append(StoreFolders(SimpleNamespace(remove_at_exit=lambda folder: None)))
        opened[-1].configure(configure(**registry))
        return opened[-1]

    yield open_store
    for store in opened:
        store.close()


def test_the_least_recently_used_entry_of_any_model_goes_first(tmp_path):
    for model, name in (("a", "used"), ("b", "old"), ("a", "newer")):
        write(tmp_path / model, name, 300)
    prompt_store.mark_used(tmp_path / "a" / "used.prompt")
    write(tmp_path / "a", "newest", 300)
    assert names(tmp_path) == ["newer", "newest", "used"]


def test_an_entry_that_can_never_fit_or_is_older_than_the_rest_deletes_nothing(tmp_path):
    write(tmp_path / "a", "kept", 300)
    assert not write(tmp_path / "a", "huge", 1001)
    assert not write(tmp_path / "a", "older", 800, used_at_ns=1)
    assert names(tmp_path) == ["kept"]


def test_a_write_under_way_has_its_room_and_cannot_be_seen(tmp_path):
    with prompt_store.room_for(tmp_path / "a", [700], 1000, 1), prompt_store.appearing(tmp_path / "a" / "slow.prompt"):
        assert not prompt_store.entries(tmp_path / "a")
        assert not write(tmp_path / "b", "other", 700)
    assert names(tmp_path) == ["slow"]


def test_a_write_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="full"), prompt_store.appearing(tmp_path / "a" / "x.prompt") as file:
        file.write(b"half")
        raise OSError("the disk is full")
    assert not names(tmp_path)


def test_what_a_killed_writer_left_is_swept(tmp_path):
    script = f"""if True:
        import os, pathlib, workers.contract.prompt_store as store
        with store.appearing(pathlib.Path({str(tmp_path)!r}, "a", "x.prompt")):
            os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", script], check=False)
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".partial"]
    assert (prompt_store.trim(tmp_path, 1000), names(tmp_path)) == (0, [])


@pytest.mark.parametrize("named", [None, "my [prompts]"], ids=["own folder", "prompt_store_dir"])
async def test_folders_and_files_are_the_users_alone_whatever_the_umask(open_store, named):
    before = os.umask(0)
    try:
        folder = await open_store(prompt_store_dir=named).folder_for("../../owner/name")
        write(folder, "entry", 10)
    finally:
        os.umask(before)
    assert folder.parent.name == prompt_store.VERSION
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, folder / "entry.prompt")]
    assert modes == [0o700, 0o700, 0o600]


async def test_a_start_sweeps_the_folder_of_a_dead_router_and_leaves_that_of_a_living_one(open_store):
    living, dead = open_store(), open_store()
    folders = [await store.folder_for("a") for store in (living, dead)]
    dead.close()
    await open_store().sweep()
    assert [folder.exists() for folder in folders] == [True, False]


async def test_forget_takes_one_models_entries_or_all_and_nothing_else(open_store, tmp_path):
    store, other = open_store(prompt_store_dir="kept"), open_store()
    for each, model in ((store, "a/b"), (store, "a-b"), (other, "a/b")):
        write(await each.folder_for(model), "entry", 100)
    (own_file := tmp_path / "kept" / "notes.prompt").touch()
    assert (await store.forget("a/b"), store.size_bytes) == ((1, 100), 100)
    assert (await store.forget(None), store.size_bytes) == ((1, 100), 0)
    assert own_file.exists()
    assert prompt_store.entries(await other.folder_for("a/b"))


async def test_a_named_store_is_found_by_the_next_router_and_cut_to_its_limit(open_store):
    folder = await open_store(prompt_store_dir="kept").folder_for("a")
    for name in "abc":
        write(folder, name, 1_000_000, 10**9)
    successor = open_store(prompt_store_dir="kept", prompt_store_size="2MB")
    await successor.tidy()
    assert (successor.size_bytes, names(folder.parent)) == (2_000_000, ["b", "c"])


async def test_a_store_of_the_first_format_is_counted_goes_first_and_is_forgotten(open_store, tmp_path):
    store = open_store(prompt_store_dir="kept", prompt_store_size="3MB")
    folder = await store.folder_for("a")
    write(folder, "new", 1_000_000, 10**9, used_at_ns=1)
    (old := tmp_path / "kept" / "v1" / folder.name).mkdir(parents=True)
    for name in "abc":
        (old / f"{name}.prompt").write_bytes(b"x" * 1_000_000)
    await store.tidy()
    assert (store.size_bytes, names(folder.parent), len(names(old.parent))) == (3_000_000, ["new"], 2)
    assert (await store.forget("a"), store.size_bytes, names(old.parent)) == ((3, 3_000_000), 0, [])


@pytest.mark.parametrize(("free_gb", "limit_gb"), [(50, 5), (900, 20)])
async def test_the_automatic_limit_is_a_tenth_of_the_free_disk_up_to_20_gb(open_store, monkeypatch, free_gb, limit_gb):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_gb * 10**9))
    await (store := open_store()).folder_for("a")
    assert store.limit_bytes == limit_gb * 10**9


async def test_a_folder_in_memory_is_passed_over(open_store, tmp_path, monkeypatch, caplog):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path / "first"), fstype="tmpfs"))
    assert (await open_store().folder_for("a")).is_relative_to(tmp_path / "second")
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path), fstype="tmpfs"))
    assert await open_store().folder_for("a") is None
    assert "Set prompt_store_dir" in caplog.text


async def test_a_store_that_cannot_be_made_private_is_not_used(open_store, tmp_path, caplog):
    (tmp_path / "kept").mkdir()
    Path(tmp_path, "kept", prompt_store.VERSION).symlink_to(tmp_path)
    assert await open_store(prompt_store_dir="kept").folder_for("a") is None
    assert "the prompts of a won't be saved" in caplog.text


async def test_a_store_that_was_deleted_meanwhile_is_made_again(open_store, tmp_path):
    await (store := open_store()).folder_for("a")
    subprocess.run(["rm", "-r", tmp_path / "first"], check=True)
    write(await store.folder_for("a"), "entry", 10)
    await store.tidy()
    assert store.size_bytes == 10
