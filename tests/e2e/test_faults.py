"""Workers and clients that misbehave."""

import contextlib
import itertools
import json
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.models import SMOLLM, snapshot
from tests.support.router import (
    CHAT,
    IN_OWN_SESSION,
    MLX_SWAP,
    clean_environment,
    is_running,
    rss_bytes,
    standin_command,
    wait_for,
)

pytestmark = pytest.mark.slow


def message(response):
    return response.json()["error"]["message"]


def broken_stream_error(stream):
    """The error event that ends a stream, which must not end cleanly."""
    lines = []
    with pytest.raises(httpx.TransportError):
        lines.extend(filter(None, stream.iter_lines()))
    return json.loads(lines[-1].removeprefix("data: "))["error"]


def raw_request(router, body, length=None):
    connection = socket.create_connection(("127.0.0.1", router.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_failed_start_tells_its_waiters_the_cause_then_backs_off_and_recovers_unaided(router, tmp_path):
    (broken := tmp_path / "broken").touch()
    router.start(models={"a": router.standin("a", "--fail-while", broken, pinned=True)})
    wait_for(lambda: router.metric("loads_total", result="failure") == 3, interval=0.1)
    refused = router.ask("a")
    assert (refused.status_code, "Retry-After" in refused.headers) == (503, True)
    assert "status 3" in message(refused)
    assert "the weights are corrupt" in message(refused)
    broken.unlink()
    router.wait_until("a", state="ready", error=None)
    starts = [each["time"] for each in router.events("started")]
    assert all(later - earlier >= 2**index for index, (earlier, later) in enumerate(itertools.pairwise(starts)))


def test_all_who_wait_for_a_start_that_fails_are_answered_by_that_one_attempt(router, threads):
    command = ["sh", "-c", "while [ ! -e go ]; do sleep 0.05; done; echo out of cheese; exit 4", "${PORT}"]
    router.start(models={"a": {"command": command}})
    answers = [threads.submit(router.ask, "a") for _ in range(5)]
    router.wait_until("a", queued=5)
    (router.folder / "go").touch()
    for answer in answers:
        assert answer.result().status_code == 502
        assert "status 4. Last output: out of cheese" in message(answer.result())


def test_a_start_that_outlasts_load_timeout_is_stopped_and_delays_no_other_model(router, threads):
    slow = router.standin("slow", "--start-seconds", 600, load_timeout=8, memory="100MB")
    router.start(models={"slow": slow, "b": router.standin("b")})
    waiter = threads.submit(router.ask, "slow")
    pid = router.wait_for_pid("slow")
    assert router.ask("b").status_code == 200
    assert not waiter.done()
    assert (waiter.result().status_code, "load_timeout" in message(waiter.result())) == (502, True)
    wait_for(lambda: not is_running(pid))


def test_a_crash_is_an_error_for_its_request_which_is_not_sent_again(router):
    router.start(models={"a": router.standin("a")})
    failed = router.ask("a", crash_after=0)
    assert (failed.status_code, "status 7" in message(failed)) == (502, True)
    assert len(router.events("request")) == 1
    assert router.ask("a").status_code == 200
    assert router.metric("worker_crashes_total", model="a") == 1


def test_a_sigkill_from_outside_is_reported_as_a_likely_out_of_memory_kill(router):
    router.start(models={"a": router.standin("a")})
    with router.stream("a", chunks=1000, interval=0.05) as stream:
        os.kill(router.model("a")["pid"], signal.SIGKILL)
        assert "ran out of memory" in broken_stream_error(stream)["message"]
    wait_for(lambda: "ran out of memory" in router.log)


def test_a_request_that_never_reached_its_worker_is_served_by_the_replacement(router):
    router.start(models={"a": router.standin("a")})
    deaf = router.ask("a", stop_listening=True).json()["pid"]
    assert router.ask("a").json()["pid"] != deaf
    assert not is_running(deaf)


def test_a_healthy_worker_whose_inference_hangs_gives_504_and_is_replaced(router):
    router.start(models={"a": router.standin("a", stall_timeout=1)})
    pid = router.ask("a").json()["pid"]
    assert router.ask("a", sleep=600).status_code == 504
    assert router.ask("a").json()["pid"] != pid


def test_a_hung_worker_is_replaced_though_every_client_gives_up_before_stall_timeout(router):
    router.start(models={"a": router.standin("a", stall_timeout=2)})
    hung = psutil.Process(router.ask("a").json()["pid"])
    hung.suspend()

    def impatient_answer():
        with contextlib.suppress(httpx.TimeoutException):
            return router.client.post(CHAT, json={"model": "a"}, timeout=0.5)

    assert wait_for(impatient_answer).json()["pid"] != hung.pid
    assert not is_running(hung.pid)
    assert router.metric("worker_crashes_total", model="a") == 1


def test_the_stall_clock_of_a_command_starts_at_its_first_byte_and_any_byte_resets_it(router):
    router.start(stall_timeout=1.5, models={"a": router.standin("a")})
    assert router.ask("a", sleep=3, chunks=15, interval=0.2).text.endswith("[DONE]\n\n")
    with router.stream("a", chunks=2, hang_after=1) as stream:
        assert broken_stream_error(stream)["code"] == "stalled"


def test_a_forced_unload_ends_an_endless_stream_from_a_worker_that_ignores_sigterm(router, threads):
    stubborn = router.standin("a", "--ignore-sigterm", stop_timeout=5)
    router.start(models={"a": stubborn, "b": router.standin("b")})
    pid = router.ask("a").json()["pid"]
    router.ask("b")
    with router.stream("a", chunks=10**6, interval=0.05) as stream:
        unloading = threads.submit(router.unload, "a", force="true")
        assert broken_stream_error(stream)["code"] == "unloaded"
    assert router.ask("b").status_code == 200
    assert is_running(pid), "the other model was served while this one was still stopping"
    assert unloading.result().status_code == 204
    assert not is_running(pid)
    assert router.metric("forced_kills_total", model="a") == 1
    assert router.unload("a").status_code == 404


def test_drain_timeout_ends_a_stream_with_an_error(router, threads):
    models = {"a": router.standin("a", drain_timeout=1), "b": router.standin("b")}
    router.start(max_resident_models=1, fair_wait=0, models=models)
    with router.stream("a", chunks=10**6, interval=0.05) as stream:
        waiter = threads.submit(router.ask, "b")
        assert broken_stream_error(stream)["code"] == "drain_timeout"
    assert waiter.result().status_code == 200


def test_in_flight_returns_to_zero_however_requests_end(router):
    router.start(models={"a": router.standin("a", stall_timeout=3)})
    router.ask("a")
    raw_request(router, '{"model": "a", ', length=10**6).close()
    with raw_request(router, '{"model": "a", "sleep": 600}'):
        wait_for(lambda: len(router.events("request")) == 2)
    with router.stream("a", chunks=10**6, interval=0.01):
        pass
    wait_for(lambda: len(router.events("abandoned")) == 2)
    assert [router.ask("a", **fault).status_code for fault in ({"sleep": 600}, {"crash_after": 0})] == [504, 502]
    assert router.metric("in_flight_requests") == router.metric("queued_requests") == 0


def test_a_client_that_stops_reading_neither_holds_its_model_nor_fills_the_router(router):
    router.start(max_resident_models=1, stall_timeout=2, models={name: router.standin(name) for name in "ab"})
    router.ask("a")
    before = rss_bytes(router.tree()[:1])
    with raw_request(router, json.dumps({"model": "a", "chunks": 10_000, "size": 100_000})):
        router.wait_until("a", in_flight=1)
        assert router.ask("b").status_code == 200
        assert rss_bytes(router.tree()[:1]) - before < 20e6
    assert router.metric("worker_crashes_total") == 0


def test_a_flood_of_output_is_bounded_and_logged_under_the_models_name(router):
    router.start(models={"a": router.standin("a")})
    router.ask("a")
    before = rss_bytes(router.tree()[:1])
    assert router.ask("a", print_lines=50_000, print_text="x" * 1000).status_code == 200
    wait_for(lambda: "line 49999 " in router.client.get("/api/logs?model=a").text)
    assert router.client.get("/api/logs?model=a").text.count("\n") <= 1000
    assert "[a] line 0 " in router.log
    assert router.log.count("\n") < 25_000
    assert rss_bytes(router.tree()[:1]) - before < 20e6


def test_a_log_that_nobody_reads_blocks_neither_serving_nor_the_exit(router):
    router.write(models={"a": router.standin("a")})
    command = [MLX_SWAP, "serve", "--port", "0", "--config", router.registry_path, "--log-level", "debug"]
    env = {**clean_environment(), "MLX_SWAP_STATE_DIR": str(router.folder)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(word for word in process.stdout.readline().split() if word.startswith("http://"))
            orders = {"model": "a", "print_lines": 200, "print_text": "x" * 1500}
            for _ in range(5):  # far more than a pipe holds
                assert httpx.post(url + CHAT, json=orders, timeout=60, trust_env=False).status_code == 200
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("script", ["{} & wait", "{} &", IN_OWN_SESSION + " {} &"], ids=["waits", "exits", "daemon"])
def test_the_whole_tree_behind_a_wrapper_is_measured_and_stopped(router, script):
    server = shlex.join(standin_command("a", "--memory-mb", 200))
    router.start(models={"a": {"command": ["sh", "-c", script.format(server)]}})
    pid = router.ask("a").json()["pid"]
    status = router.model("a")
    assert status["pid"] != pid
    assert status["memory_bytes"] > 200e6
    assert router.unload("a").status_code == 204
    assert not is_running(pid)


def test_no_worker_is_blamed_for_the_time_that_the_machine_slept(router, threads):
    router.start(models={"a": router.standin("a", stall_timeout=5)})
    router.ask("a")
    answer = threads.submit(router.ask, "a", chunks=10, interval=0.2)
    router.wait_until("a", in_flight=1)
    tree = router.tree()
    for process in tree:
        process.suspend()
    with contextlib.suppress(TimeoutError):
        answer.result(timeout=8)
    tree[0].resume()
    router.status()
    with contextlib.suppress(TimeoutError):
        answer.result(timeout=1.2)  # a round of monitoring passes before the workers wake
    for process in tree:
        process.resume()
    assert answer.result().text.endswith("[DONE]\n\n")
    assert router.metric("worker_crashes_total") == 0


@contextlib.contextmanager
def connected(router, count, head=b"GET /health HTTP/1.1\r\n"):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            with contextlib.suppress(ConnectionError):
                stack.enter_context(socket.create_connection(("127.0.0.1", router.port))).sendall(head)
        yield


needs_prlimit = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limits")


@needs_prlimit
def test_a_ttl_that_fires_with_no_descriptor_left_still_frees_its_place(router):
    router.start(max_resident_models=1, models={"a": router.standin("a", idle_ttl=2), "b": router.standin("b")})
    pid, process = router.ask("a").json()["pid"], psutil.Process(router.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    wait_for(lambda: "evicted a (idle)" in router.log)
    assert not is_running(pid)
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert router.ask("b").status_code == 200
    router.process.terminate()
    assert router.process.wait(30) == 0


@needs_prlimit
def test_more_clients_than_descriptors_leave_enough_for_a_swap(router, threads):
    router.start(max_resident_models=1, fair_wait=0, models={name: router.standin(name) for name in "ab"})
    psutil.Process(router.process.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    threads.submit(router.ask, "a", sleep=3)
    router.wait_until("a", in_flight=1)
    waiter = threads.submit(router.ask, "b")
    router.wait_until("b", queued=1)
    with connected(router, 400):
        assert waiter.result().status_code == 200
    wait_for(lambda: "refusing connections beyond 42" in router.log)


def test_a_built_in_worker_starts_with_1100_clients_connected(router):
    router.start(spare_workers=0, models={"chat": {"model": str(snapshot(SMOLLM))}})
    with connected(router, 1100, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        wait_for(lambda: psutil.Process(router.process.pid).num_fds() > 1100)
        answer = router.ask("chat", messages=[{"role": "user", "content": "Hello"}], max_tokens=2)
        assert answer.json()["usage"]["completion_tokens"] == 2
        assert int(psutil.Process(router.model("chat")["pid"]).cmdline()[-1]) > 1023
