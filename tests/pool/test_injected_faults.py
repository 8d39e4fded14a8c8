"""Every command ends in its event, whatever fails on the way."""

import asyncio
import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from router import memory
from router.errors import ApiError
from router.memory.learned import Learned
from router.models.registry import Registry
from router.pool import files, fleet
from router.pool.endpoint import Endpoint
from router.processes.launcher import Launcher
from router.processes.process import Process
from tests.bench.common import quick_command
from tests.pool.support import lease, quick, raising, told, until, use
from tests.support.models import SMOLLM, snapshot
from tests.support.router import is_running

NO_DESCRIPTORS = OSError(errno.EMFILE, "Too many open files")
READINGS = {
    "pids": (psutil, "pids", NO_DESCRIPTORS),
    "process": (psutil.Process, "_init", NO_DESCRIPTORS),
    "status": (psutil.Process, "status", RuntimeError("injected")),
    "environ": (psutil.Process, "environ", SystemError("injected")),
    "system": (type(memory.meter()._meter()), "system", RuntimeError("injected")),
    "size": (type(memory.meter()._meter()), "process_bytes", SystemError("injected")),
    "thread": (ThreadPoolExecutor, "submit", RuntimeError("can't start new thread")),
}
STOP_STEPS = {
    "stop": (Process, "stop", RuntimeError("injected")),
    "endpoint": (Endpoint, "close", NO_DESCRIPTORS),
    "port": (Launcher, "release_port", RuntimeError("injected")),
    "describing its end": (fleet, "_describe_end", RuntimeError("injected")),
    "publish": (Registry, "publish", RuntimeError("injected")),
}
START_STEPS = {
    "plan": (Registry, "plan", KeyError("injected")),
    "port": (Launcher, "take_port", NO_DESCRIPTORS),
    "spawn": (subprocess, "Popen", BlockingIOError(errno.EAGAIN, "injected")),
    "endpoint": (Endpoint, "url", RuntimeError("injected")),
}


def each_of(faults):
    return pytest.mark.parametrize("fault", faults.values(), ids=faults)


def inject(patch, fault):
    target, name, error = fault
    patch.setattr(target, name, raising(error))


def behind_a_wrapper(name):
    return {"command": ["sh", "-c", f"{shlex.join(quick_command(name))} & wait"], "memory": "30MB"}


@each_of(READINGS | STOP_STEPS)
async def test_a_stop_ends_the_whole_tree_and_frees_its_place_whatever_fails(start_pool, fault):
    pool = await start_pool(max_resident_models=1, models={"a": behind_a_wrapper("a"), "b": quick("b")})
    async with lease(pool, "a") as held:
        pids = [process.pid for process in pool.processes_of(held)]
    assert len(pids) == 2
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, fault)
        assert await asyncio.wait_for(pool.unload("a", force=False), 30)
    await until(lambda: not any(map(is_running, pids)), timeout=5)
    assert await use(pool, "b")


@each_of(READINGS)
async def test_a_worker_is_loaded_and_stopped_though_a_reading_fails_throughout(start_pool, fault):
    pool = await start_pool(models={"a": quick("a")})
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, fault)
        pid = await use(pool, "a")
        await asyncio.wait_for(pool.unload("a", force=False), 30)
    assert not is_running(pid)


@each_of(START_STEPS)
async def test_a_start_that_fails_answers_its_waiter_and_frees_its_place(start_pool, fault):
    pool = await start_pool(max_resident_models=1, models={name: quick(name) for name in "ab"})
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, fault)
        with pytest.raises(ApiError, match="it could not be") as refused:
            await use(pool, "a")
    assert refused.value.status == 502
    assert await use(pool, "b")


async def test_a_process_for_which_no_thread_can_be_started_is_not_left_running(start_pool, monkeypatch):
    pool, start, pids = await start_pool(models={"a": quick("a")}), threading.Thread.start, []

    def start_unless_waiting(thread):
        if thread.name.startswith("wait-"):
            pids.append(int(thread.name.removeprefix("wait-")))
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_waiting)
    with pytest.raises(ApiError, match="new thread"):
        await use(pool, "a")
    assert [is_running(pid) for pid in pids] == [False]


async def test_a_worker_is_loaded_and_stopped_while_every_shared_thread_is_stuck(start_pool):
    pool, disk_is_back = await start_pool(models={"a": quick("a")}), threading.Event()
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, disk_is_back.wait)
    try:
        pid = await use(pool, "a")
        await asyncio.wait_for(pool.unload("a", force=False), 30)
    finally:
        disk_is_back.set()
    assert not is_running(pid)


async def test_listeners_and_bookkeeping_that_fail_hold_up_no_swap(start_pool, monkeypatch):
    pool = await start_pool(max_resident_models=1, models={name: quick(name) for name in "ab"})
    pool.journal.listeners.append(raising(RuntimeError("injected")))
    pool.on_change.add(raising(RuntimeError("injected")))
    monkeypatch.setattr(Learned, "record", raising(RuntimeError("injected")))
    assert len({await use(pool, name) for name in "aba"}) == 3


async def test_one_failing_chore_does_not_end_the_others(start_pool, monkeypatch):
    pool = await start_pool(models={"a": quick("a")})
    monkeypatch.setattr(Launcher, "keep_guarded", raising(NO_DESCRIPTORS))
    await use(pool, "a")
    first = pool.fleet.system
    await until(lambda: pool.fleet.system is not first)


@pytest.mark.parametrize("change", ["program removed", "weights deleted", "weights cut", "config deleted"])
async def test_nothing_is_evicted_for_a_model_whose_files_broke_after_the_start(start_pool, tmp_path, change):
    folder, program = tmp_path / "model", tmp_path / "server"
    shutil.copytree(snapshot(SMOLLM), folder, copy_function=os.symlink)
    program.symlink_to(sys.executable)
    broken = {"command": [str(program), "${PORT}"]} if change == "program removed" else {"model": str(folder)}
    pool = await start_pool(max_resident_models=1, models={"healthy": quick("healthy"), "broken": broken})
    pid = await use(pool, "healthy")
    gone = {"program removed": program, "config deleted": folder / "config.json"}
    gone.get(change, folder / "model.safetensors").unlink()
    if change == "weights cut":
        with (snapshot(SMOLLM) / "model.safetensors").open("rb") as whole:
            (folder / "model.safetensors").write_bytes(whole.read(10**6))
    with pytest.raises(ApiError, match="'broken' can't be loaded"):
        await use(pool, "broken")
    assert await use(pool, "healthy") == pid


@pytest.mark.parametrize("outcome", ["raises", "hangs"])
async def test_a_check_that_fails_in_itself_is_answered_and_evicts_nothing(start_pool, monkeypatch, outcome):
    pool = await start_pool(max_resident_models=1, models={name: quick(name) for name in "ab"})
    pid = await use(pool, "a")
    monkeypatch.setattr(files, "CHECK_SECONDS", 0.1)
    check = raising(RuntimeError("injected")) if outcome == "raises" else lambda *_: asyncio.Event().wait()
    monkeypatch.setattr(Registry, "relocate", check)
    with pytest.raises(ApiError, match=r"injected|could not be read within"):
        await use(pool, "b")
    assert await use(pool, "a") == pid


async def test_a_suspended_spare_is_woken_for_the_next_load(start_pool):
    pool = await start_pool(spare_workers=1, models={"a": {"model": str(snapshot(SMOLLM))}})
    (spare,) = await until(lambda: [each for each in pool.view.spares() if each["warmed"]])
    psutil.Process(spare["pid"]).suspend()
    assert await use(pool, "a") == spare["pid"]


async def test_a_spare_that_never_ends_its_imports_is_replaced(start_pool, monkeypatch):
    monkeypatch.setattr("router.pool.builtin.PYTHON_MODULE", (sys.executable, "-Sc", "import time; time.sleep(600)"))
    monkeypatch.setattr(fleet, "LONGEST_WARMING_SECONDS", 0.1)
    pool = await start_pool(spare_workers=1, models={"a": {"model": str(snapshot(SMOLLM))}})
    (spare,) = await until(pool.view.spares)
    await until(lambda: any("its imports took over" in message for message in told(pool, "notice")))
    assert not is_running(spare["pid"])


@pytest.mark.parametrize("reading", ["pids", "Process.environ", "Process.status", "Process._init"])
def test_the_guard_stops_a_worker_and_deletes_the_folders_though_a_reading_fails(tmp_path, reading):
    script = f"import psutil, router.processes.guard as guard; psutil.{reading} = None; guard._main('token')"
    (folder := tmp_path / "prompts").mkdir()
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as worker:
        threading.Thread(target=worker.wait).start()
        lines = f'["watch", {worker.pid}, "1", 10]\n["remove", "{folder}"]\n["unwa'
        try:
            subprocess.run([sys.executable, "-c", script], input=lines, text=True, check=True, timeout=60)
            assert worker.wait(5) == -signal.SIGTERM
        finally:
            worker.kill()
    assert not folder.exists()
