"""Machines that fail, stop, return and fill up, and a front or its HAProxy that dies."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time
from collections import Counter

import httpx
import pytest

from tests.support.router import (
    CHAT,
    MLX_SWAP,
    Front,
    Router,
    clean_environment,
    cluster,
    is_running,
    wait_for,
)

pytestmark = pytest.mark.slow


def registry(router):
    models = {name: router.standin(name, memory="100MB") for name in "ab"}
    return {
        "memory_budget": "300MB",
        "models": models | {"one": router.standin("one", max_concurrency=1, memory="1MB")},
    }


@pytest.fixture
def front(program, tmp_path):
    program("haproxy")
    with cluster(tmp_path, registry, registry) as front:
        yield front
    assert "ERROR" not in front.log


def home_of(front, name):
    """The model's router and the other one, once HAProxy carries its requests."""
    before = front.sent_by_haproxy()
    machine = wait_for(lambda: (answer := front.ask(name)) and front.sent_by_haproxy() > before and answer, 10, 0.1)
    return sorted(front.routers, key=lambda router: router.name != machine.headers["X-Machine"])


def loses_only_its_running_requests(front, threads, fail, mend):
    home, other = home_of(front, "a")
    running = threads.submit(front.ask, "a", sleep=600)
    with front.stream("a", chunks=2, hang_after=1) as stream:
        home.wait_until("a", in_flight=2)
        begun = len(home.events("request"))
        fail(home)
        try:
            assert isinstance(running.exception(), httpx.TransportError) or running.result().status_code == 502
            with pytest.raises(httpx.TransportError):
                stream.read()
            assert [front.ask(name).headers["X-Machine"] for name in "aba"] == [other.name] * 3
            assert len(other.events("request")) == 3 and len(home.events("request")) == begun
            wait_for(lambda: front.machines()[home.name] == "down" and front.metric("front_machine_up") == 1)
        finally:
            mend(home)
    wait_for(lambda: front.machines()[home.name] == "up")
    other.stop()
    assert front.ask("a").headers["X-Machine"] == home.name


def test_a_frozen_machine_loses_only_its_running_requests_and_is_used_again(front, threads):
    def send(number):
        return lambda router: router.process.send_signal(number)

    loses_only_its_running_requests(front, threads, send(signal.SIGSTOP), send(signal.SIGCONT))


def test_so_does_one_that_dies(front, threads):
    def kill(router):
        router.process.kill()
        router.process.wait()

    loses_only_its_running_requests(front, threads, kill, lambda router: router.start("--port", router.port))


class Apart(Router):
    """A router in a network namespace, which is joined to this one by a link of its own."""

    def __init__(self, folder, index):
        super().__init__(folder)
        self.space, subnet = f"mlxswap{os.getpid() % 10**5}n{index}", f"198.18.{os.getpid() % 100 + 100 * index}"
        self.host = f"{subnet}.2"
        if subprocess.run(["ip", "netns", "add", self.space], capture_output=True).returncode:
            pytest.skip("this machine doesn't allow network namespaces")
        for command in (
            f"link add {self.space} type veth peer name inner netns {self.space}",
            f"address add {subnet}.1/30 dev {self.space}",
            f"link set {self.space} up",
            f"-n {self.space} address add {self.host}/30 dev inner",
            f"-n {self.space} link set lo up",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        self.link("up")

    def link(self, state):
        subprocess.run(["ip", "-n", self.space, "link", "set", "inner", state], check=True)

    def command(self, program):
        return ["ip", "netns", "exec", self.space, *super().command(program)]

    def __exit__(self, *_):
        self.stop()
        subprocess.run(["ip", "netns", "delete", self.space], check=True)


@pytest.mark.parametrize("fault", ["cut link", "frozen router"])
def test_in_network_namespaces_a_machine_that_goes_silent_loses_only_its_own(program, tmp_path, threads, fault):
    program("haproxy"), program("ip")
    with contextlib.ExitStack() as stack:
        routers = [stack.enter_context(Apart(tmp_path / str(index), index)) for index in range(2)]
        for router in routers:
            router.start(host=router.host, api_keys=["key"], key="key", spare_workers=0, **registry(router))
            router.name = router.url.removeprefix("http://")
        front = stack.enter_context(Front(tmp_path / "front"))
        front.start(*(router.url for router in routers), "--api-key", "key", key="key").routers = routers
        if fault == "cut link":
            fail, mend = (lambda router: router.link("down")), (lambda router: router.link("up"))
        else:
            fail, mend = (lambda each, n=n: each.process.send_signal(n) for n in (signal.SIGSTOP, signal.SIGCONT))
        loses_only_its_running_requests(front, threads, fail, mend)


def test_a_router_that_shuts_down_under_traffic_loses_no_request(front, threads):
    home, other = home_of(front, "a")
    done, served = threading.Event(), Counter()

    def keep_asking():
        for fields in itertools.cycle([{"sleep": 0.02}, {"chunks": 3, "interval": 0.02}]):
            answer = front.ask("a", **fields)
            assert answer.status_code == 200 and ("sleep" in fields or answer.text.endswith("[DONE]\n\n")), answer.text
            served[answer.headers["X-Machine"]] += 1
            if done.is_set():
                return

    clients = [threads.submit(keep_asking) for _ in range(4)]
    try:
        with front.stream("a", chunks=8, interval=0.5) as long_stream:
            home.process.send_signal(signal.SIGTERM)
            assert long_stream.read().endswith(b"data: [DONE]\n\n")
        assert home.process.wait(60) == 0
        wait_for(lambda: served[other.name] > 20 or any(client.done() for client in clients))
    finally:
        done.set()
    assert [client.result() for client in clients] == [None] * 4


def test_haproxy_is_replaced_a_new_front_learns_the_places_and_nothing_outlives_a_killed_one(front):
    home, _ = home_of(front, "a")
    pid, killed = front.ask("a").json()["pid"], front.haproxy()
    killed.kill()
    with httpx.Client(base_url=front.url, trust_env=False, timeout=30) as client:
        wait_for(lambda: not is_running(killed.pid))
        assert client.post(CHAT, json={"model": "a"}).json()["pid"] == pid
    front.client = httpx.Client(base_url=front.url, trust_env=False)
    assert front.metric("front_haproxy_restarts_total") == 1 and home_of(front, "a")[0] is home

    tree, folder = [each.pid for each in front.tree()], front.haproxy().cwd()
    front.process.kill()
    front.process.wait()
    wait_for(lambda: not any(map(is_running, tree)) and not os.path.exists(folder))
    front.start(*(router.url for router in front.routers))
    assert front.ask("a").json()["pid"] == pid and front.sent_by_haproxy() == 1


def test_a_long_queue_gets_a_second_machine_and_conversations_stay_where_they_began(front, threads):
    done, machines = threading.Event(), []

    def converse(client):
        for number in itertools.count():
            messages, seen = [{"role": "user", "content": f"{client} {number}"}], set()
            for _ in range(3):
                seen.add(front.ask("one", messages=messages, sleep=0.05).raise_for_status().headers["X-Machine"])
                messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
            machines.append(seen)
            if done.is_set():
                return

    clients = [threads.submit(converse, client) for client in range(6)]
    try:
        wait_for(lambda: all(machines.count({router.name}) > 8 for router in front.routers))
    finally:
        done.set()
    assert [client.result() for client in clients] == [None] * 6
    assert {len(seen) for seen in machines} == {1} and front.metric("front_replicas") == 1
    wait_for(lambda: front.metric("front_replicas") == 0, interval=0.5)
    assert len({front.ask("one", messages=[]).headers["X-Machine"] for _ in range(6)}) == 1


def test_without_keys_it_keeps_the_routers_rules_for_hosts_and_addresses(front, program):
    home_of(front, "a")
    for headers in ({"Host": "example.org"}, {"Origin": "https://example.org"}):
        answers = [front.client.post(CHAT, json={"model": name}, headers=headers) for name in "ab"]
        answers += [front.client.get(path, headers=headers) for path in ("/api/status", "/ui", "/metrics")]
        assert [answer.status_code for answer in answers] == [403] * 5
    for arguments, cause in [(["--host", "0.0.0.0"], "anyone who can reach"), (["ftp://x"], "not a router's address")]:
        command = [MLX_SWAP, "front", front.routers[0].url, *arguments]
        assert cause in subprocess.run(command, env=clean_environment(), capture_output=True, text=True).stderr


def test_a_url_entry_shows_a_frozen_or_absent_server_fails_quickly_and_takes_its_kind(router, tmp_path, threads):
    with Router(tmp_path / "far") as far:
        far.start(models={"ears": far.standin("ears", kind="stt")}, spare_workers=0)
        router.start(models={"near": {"url": far.url, "upstream_model": "ears"}}, spare_workers=0)
        router.wait_until("near", state="ready", kind="stt")
        running = threads.submit(router.ask, "near", sleep=600)
        far.wait_until("ears", in_flight=1)
        far.process.send_signal(signal.SIGSTOP)
        try:
            assert running.result().json()["error"]["code"] == "worker_unreachable"
            assert "silent" in router.wait_until("near", state="failed")["error"]
            assert router.ask("near").status_code == 502
        finally:
            far.process.send_signal(signal.SIGCONT)
        router.wait_until("near", state="ready", error=None)
        assert router.ask("near").status_code == 200
    assert router.ask("near").status_code == 502 and router.wait_until("near", state="failed")


def test_a_url_server_that_answers_one_request_at_a_time_keeps_its_long_one(router):
    from http.server import BaseHTTPRequestHandler, HTTPServer

    from router.pool.remotes import BUSY_PAUSE_SECONDS, SILENCE_SECONDS

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(SILENCE_SECONDS + 2 * BUSY_PAUSE_SECONDS)
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        router.start(models={"far": {"url": f"http://127.0.0.1:{server.server_port}"}}, spare_workers=0)
        assert router.ask("far").status_code == 204
        server.shutdown()
