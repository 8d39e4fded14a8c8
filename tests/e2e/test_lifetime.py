"""Starting, stopping, and that nothing outlives the router."""

import contextlib
import shlex
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.models import SMOLLM, snapshot
from tests.support.router import IN_OWN_SESSION, MLX_SWAP, clean_environment, is_running, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_temporary_folder(monkeypatch):
    """Not under tmp_path, which is too long for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


def guard_of(router):
    for process in router.tree():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "router.processes.guard" in process.cmdline():
                return process
    return None


def kill_and_expect_nothing_left(router, also=()):
    pids = {process.pid for process in router.tree()} | set(also)
    (folder,) = Path(router.env["TMPDIR"]).glob("mlx-swap-*")
    router.process.kill()
    wait_for(lambda: not any(map(is_running, pids)))
    assert not folder.exists()


def test_after_kill_9_no_worker_or_child_is_left_whether_loading_idle_or_busy(router, threads):
    daemon = f"{IN_OWN_SESSION} {shlex.join(router.standin('daemon')['command'])} &"
    scrubbed = f"env -i {shlex.join(router.standin('scrubbed')['command'])} & wait"
    models = {
        "idle": router.standin("idle"),
        "busy": router.standin("busy"),
        "stubborn": router.standin("stubborn", "--ignore-sigterm", stop_timeout=1),
        "daemon": {"command": ["sh", "-c", daemon]},
        "scrubbed": {"command": ["sh", "-c", scrubbed]},
    }
    router.start(models={**models, "loading": router.standin("loading", "--start-seconds", 600)})
    pids = [router.ask(name).json()["pid"] for name in models]
    threads.submit(router.ask, "busy", sleep=600)
    threads.submit(router.ask, "loading")
    wait_for(lambda: router.events("started", "loading") and router.model("busy")["in_flight"])
    kill_and_expect_nothing_left(router, also=pids)
    assert {each["name"] for each in router.events("sigterm")} == {"idle", "busy", "daemon", "scrubbed"}


@pytest.mark.parametrize("state", ["loading", "idle", "busy"])
def test_after_kill_9_no_mlx_worker_or_spare_is_left(router, threads, state):
    router.start(models={"chat": {"model": str(snapshot(SMOLLM))}})
    if state == "loading":
        threads.submit(router.load, "chat")
        router.wait_until("chat", state="loading")
    else:
        router.load("chat").raise_for_status()
    if state == "busy":
        threads.submit(router.ask, "chat", messages=[{"role": "user", "content": "Tell a long story. " * 50}])
        router.wait_until("chat", in_flight=1)
    kill_and_expect_nothing_left(router, also=[router.wait_for_pid("chat")])


def test_a_guard_that_is_killed_is_replaced(router):
    router.start(models={"a": router.standin("a")})
    router.ask("a")
    (first := guard_of(router)).kill()
    wait_for(lambda: guard_of(router) not in (None, first))
    router.status()  # by its answer, the router has told the new guard everything
    kill_and_expect_nothing_left(router)


def test_a_suspended_guard_is_woken_and_holds_up_no_shutdown(router):
    router.start(models={"a": router.standin("a")})
    router.ask("a")
    tree, guard = router.tree(), guard_of(router)
    guard.suspend()
    wait_for(lambda: guard.status() != psutil.STATUS_STOPPED)
    guard.suspend()
    router.process.terminate()
    assert router.process.wait(30) == 0
    assert not any(is_running(process.pid) for process in tree)
    assert not list(Path(router.env["TMPDIR"]).glob("mlx-swap-*"))


@pytest.mark.parametrize("closed", ["<&-", "<&- >&-"], ids=["stdin", "stdin and stdout"])
def test_the_router_serves_and_ends_cleanly_with_standard_streams_closed(router, closed):
    (wrapper := router.folder / "closed.sh").write_text(f'#!/bin/sh\nexec {shlex.quote(MLX_SWAP)} "$@" {closed}\n')
    wrapper.chmod(0o700)
    router.start(program=wrapper, models={"a": router.standin("a")})
    assert router.ask("a").status_code == 200
    router.process.terminate()
    assert router.process.wait(30) == 0


def test_after_a_kill_and_a_restart_on_the_same_port_no_old_worker_answers(router):
    router.start(models={"a": router.standin("a", "--exit-seconds", 3)})
    old = router.ask("a").json()["pid"]
    router.process.kill()
    router.process.wait()
    router.start("--port", router.port)
    assert router.ask("a").json()["pid"] != old
    wait_for(lambda: not is_running(old))


def test_a_shutdown_lets_a_stream_end_and_turns_new_requests_away(router):
    router.start(models={"a": router.standin("a")})
    with router.stream("a", chunks=30, interval=0.1) as stream:
        tree = router.tree()
        router.process.terminate()
        wait_for(lambda: router.client.get("/health").status_code == 503)
        assert router.ask("a").json()["error"]["code"] == "shutting_down"
        assert stream.read().endswith(b"[DONE]\n\n")
    assert router.process.wait(30) == 0
    assert not any(is_running(process.pid) for process in tree)


@pytest.mark.parametrize(("signals", "timeouts"), [(2, 600), (1, 1)], ids=["second signal", "shutdown_timeout"])
def test_an_endless_stream_from_a_stubborn_worker_is_cut_with_an_error(router, signals, timeouts):
    stubborn = router.standin("a", "--ignore-sigterm", stop_timeout=timeouts)
    router.start(shutdown_timeout=timeouts, models={"a": stubborn})
    with router.stream("a", chunks=10**6, interval=0.05) as stream:
        pid = router.model("a")["pid"]
        for _ in range(signals):
            router.process.send_signal(signal.SIGINT)
            wait_for(lambda: "shutting down" in router.log)
        with pytest.raises(httpx.TransportError):
            stream.read()
    assert router.process.wait(30) == 0
    assert not is_running(pid)


def test_a_second_ctrl_c_during_a_load_does_not_wait_for_it(router, threads):
    router.start(shutdown_timeout=600, models={"a": router.standin("a", "--start-seconds", 600)})
    waiter = threads.submit(router.ask, "a")
    pid = router.wait_for_pid("a")
    router.process.send_signal(signal.SIGINT)
    wait_for(lambda: "shutting down once 0 running and 1 queued requests have ended" in router.log)
    router.process.send_signal(signal.SIGINT)
    assert waiter.result().status_code == 503
    assert router.process.wait(30) == 0
    assert not is_running(pid)


def test_a_restart_serves_the_queues_of_models_that_are_loaded_and_of_those_that_are_not(router, threads):
    router.start(max_resident_models=1, models={name: router.standin(name, max_concurrency=1) for name in "ab"})
    with router.stream("a", chunks=10**6, interval=0.05):
        waiters = [threads.submit(router.ask, name, sleep=0.02) for name in "ab" * 4]
        for name in "ab":
            router.wait_until(name, queued=4)
        router.process.terminate()
        wait_for(lambda: "shutting down" in router.log)
    assert [waiter.result().status_code for waiter in waiters] == [200] * 8
    assert router.process.wait(30) == 0
    assert "queued request" not in router.log.partition("to cut them")[2]


def test_the_log_says_what_a_shutdown_turned_away(router, threads):
    router.start(shutdown_timeout=2, models={"a": router.standin("a", max_concurrency=1)})
    running = threads.submit(router.ask, "a", sleep=600)
    router.wait_until("a", in_flight=1)
    waiters = [threads.submit(router.ask, "a") for _ in range(5)]
    router.wait_until("a", queued=5)
    router.process.terminate()
    assert {each.result().json()["error"]["code"] for each in (running, *waiters)} == {"shutting_down"}
    assert router.process.wait(30) == 0
    assert "turned away 5 queued requests for a (shutting_down)" in router.log
    assert "cut 1 running request for a (shutting_down)" in router.log


def test_queue_timeout_spares_a_backlog_that_moves_and_logs_one_that_does_not(router, threads):
    router.start(models={"a": router.standin("a", max_concurrency=1, queue_timeout=1.5)})
    router.ask("a")
    backlog = [threads.submit(router.ask, "a", sleep=0.3) for _ in range(10)]
    assert [each.result().status_code for each in backlog] == [200] * 10
    with router.stream("a", chunks=10**6, interval=0.05):
        assert router.ask("a").json()["error"]["code"] == "queue_timeout"
    wait_for(lambda: "turned away 1 queued request for a (queue_timeout)" in router.log)


def failed_start(router, *flags):
    command = [MLX_SWAP, "serve", "--config", router.registry_path, *map(str, flags)]
    env = {**clean_environment(), "MLX_SWAP_STATE_DIR": str(router.folder)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert not router.events()
    return result.stderr


def test_a_port_in_use_is_named_and_no_worker_starts(router):
    router.write(models={"a": router.standin("a", pinned=True)})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: the port is in use" in failed_start(router, "--port", port)


def test_a_bad_registry_is_named_and_no_worker_starts(router):
    router.write(idle_tll=5, models={"a": router.standin("a", pinned=True)})
    assert "registry.yaml:2: idle_tll: unknown key. Did you mean 'idle_ttl'?" in failed_start(router, "--port", 0)


def test_pins_that_cannot_fit_together_are_a_config_error(router):
    router.write(memory_budget="3GB", models={name: router.standin(name, pinned=True, memory="2GB") for name in "ab"})
    assert "need 4.0 GB (a 2.0 GB, b 2.0 GB), but the budget is 3.0 GB" in failed_start(router, "--port", 0)
