"""What every built-in worker does, whatever its kind."""

import os
import resource
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest

from tests.support.worker import DirectWorker
from workers.runtime import limits
from workers.runtime.host import Host

# Plays a Mac with a working set of 8,000 bytes, lets the backends raise the limits as they do, and prints the wired
# limit after each change of the charge.
GREEDY = """
import mlx.core as mx

wired = []
mx.set_wired_limit = lambda limit: wired.append(limit) or 0
from workers.runtime import limits

limits.install()
from mlx_lm.utils import maybe_set_recommended_wired_limit
from mlx_vlm.generate import wired_limit

mx.metal.is_available = lambda: True
mx.device_info = lambda: {"max_recommended_working_set_size": 8000}
for at_load, charge in ((3000, 3000), (3000, 5000), (3000, 2000), (3000, float("inf")), (0, 5000)):
    limits.begin_load(at_load)
    wired[:] = wired[-1:]
    limits.follow_charge(charge)
    limits.wire_charge()
    maybe_set_recommended_wired_limit()
    with wired_limit({}):
        mx.set_wired_limit(limit=10**6)
    assert max(wired) <= max(at_load, wired[-1])
    print(wired[-1])
limits.begin_load(3000)
limits.release()
print(wired[-1])
mx.set_cache_limit(2**40)
print(mx.set_cache_limit(0) == limits.CACHE_LIMIT_BYTES)
"""

# Uses 50 MB on a thread, as a model does, and prints how much of it the process still holds after a trim.
FREED_ON_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor

from workers.runtime import limits


def work():
    bytes(30_000_000)  # once it has seen such a size freed, glibc keeps up to twice as much for reuse
    return len([b"x" * 1_000_000 for _ in range(50)])


limits.install()
before = limits.held_bytes()
with ThreadPoolExecutor(1) as thread:
    thread.submit(work).result()
    limits.trim()
    print(limits.held_bytes() - before)
"""


def test_the_wired_limit_follows_the_charge_and_the_backends_can_raise_neither_it_nor_the_cache_limit():
    output = subprocess.run([sys.executable, "-c", GREEDY], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.split() == ["3000", "5000", "2000", "8000", "0", "0", "True"]


@pytest.mark.parametrize(
    ("resident", "footprint", "arrays", "held"),
    [
        (190, 30_900, 30_000, 30_900),  # Python has grown by 750 MB since the load, and the resident size shows nothing
        (190, 4000, 5000, 5150),  # arrays that haven't been touched yet
        (700, 400, 100, 700),  # mapped libraries
        (190, None, 5000, 5150),  # the call fails
    ],
)
def test_on_a_mac_a_worker_counts_pythons_memory_as_well_as_mlxs(monkeypatch, resident, footprint, arrays, held):
    def proc_pid_rusage(pid, flavor, usage):
        assert (pid, flavor, len(usage)) == (os.getpid(), 0, 96)
        struct.pack_into("=QQ", usage, 64, resident * 10**6, (footprint or 10**6) * 10**6)
        return 0 if footprint else -1

    monkeypatch.setattr(limits, "_libc", SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(limits, "_process", SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=resident * 10**6)))
    monkeypatch.setattr(limits, "_bytes_before_load", 150 * 10**6)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "get_active_memory", lambda: arrays * 10**6)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)
    assert limits.held_bytes() == held * 10**6


@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc's malloc")
def test_a_trim_gives_back_what_another_thread_has_freed():
    assert int(subprocess.check_output([sys.executable, "-c", FREED_ON_A_THREAD])) < 5_000_000


def test_a_spare_exits_when_the_router_goes():
    with DirectWorker() as worker:
        worker.warm()
        worker.control.shutdown(socket.SHUT_RDWR)
        assert worker.process.wait(10) == 0


def test_a_worker_runs_on_a_descriptor_that_select_cannot_take(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with DirectWorker(lowest_descriptor=1500) as worker:
        worker.warm()
        with pytest.raises(RuntimeError, match="nonesuch"):
            worker.load("nonesuch", tmp_path)


def test_a_spare_outlives_an_import_that_fails():
    with DirectWorker() as worker:
        worker.warm(("nonesuch", None))
        assert worker.warm()["op"] == "warmed"


def test_a_load_that_fails_says_why_and_exits(tmp_path):
    with DirectWorker() as worker:
        with pytest.raises(RuntimeError, match=r"config\.json"):
            worker.load("chat", tmp_path)
        assert worker.process.wait(10) == 1


@pytest.mark.timeout(20)
def test_progress_does_not_wait_for_a_router_that_is_not_reading(monkeypatch):
    monkeypatch.setattr("workers.runtime.host.PROGRESS_INTERVAL_SECONDS", 0)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        host = Host(theirs)
        for _ in range(50_000):
            host.progress()
        assert set(ours.recv(2**24).splitlines()) == {b'{"op": "progress"}'}
