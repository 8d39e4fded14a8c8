"""What every built-in worker does, whatever its kind."""

import resource
import socket
import subprocess
import sys

import pytest

from tests.support.worker import DirectWorker
from workers.runtime.host import Host

# Plays a Mac with a working set of 8,000 bytes, lets the backends raise the limits as they do, and prints the most that
# reached MLX.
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
for charge in (3000, 0, 9000):
    wired.clear()
    limits.wire(charge)
    maybe_set_recommended_wired_limit()
    with wired_limit({}):
        mx.set_wired_limit(limit=10**6)
    print(max(wired))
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


def test_the_backends_cannot_raise_the_wired_or_the_cache_limit():
    output = subprocess.run([sys.executable, "-c", GREEDY], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.split() == ["3000", "0", "8000", "0", "True"]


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
