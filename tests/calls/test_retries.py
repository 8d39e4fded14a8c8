"""When a request is queued again, and when it must not be."""

import json
import time
from concurrent import futures

import pytest

from tests.calls.support import SCRIPTED_ENTRY, error_of, headers_seen, open_socket, script, shared_router
from tests.support.models import SMOLLM, snapshot
from tests.support.router import CHAT, Router, is_running, wait_for
from workers.contract.protocol import HANDED_BACK_HEADER

pytestmark = pytest.mark.slow

STALL_SECONDS = 5
HANDED_BACK = f"HTTP/1.1 503 Busy\r\n{HANDED_BACK_HEADER}: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        router.models = {
            "busy": router.standin("busy"),
            "scripted": SCRIPTED_ENTRY,
            "impatient": SCRIPTED_ENTRY | {"queue_timeout": 3},
        }
        yield router.start(models=router.models, max_resident_models=1, prefetch="off")


def reload(router, **more):
    router.write(models=router.models | more, max_resident_models=1, prefetch="off")
    router.client.post("/api/reload").raise_for_status()


@pytest.mark.parametrize("size", [10, 2_000_000])
def test_a_request_that_is_handed_back_is_queued_again_and_counted_once(router, threads, tmp_path, size):
    steps = script(
        {"count": str(tries := tmp_path / "tries")},
        {"unless": str(tmp_path / "room"), "send": HANDED_BACK},
        {"echo": 1},
    )
    before, raw = router.metric("requests_total", model="scripted"), json.dumps({"model": "scripted", "x": "x" * size})
    answer = threads.submit(router.client.post, CHAT, content=raw, headers=steps)
    wait_for(lambda: tries.exists() and len(tries.read_text()) > 4)
    (tmp_path / "room").touch()
    assert f"Content-Length: {len(raw)}" in answer.result().raise_for_status().text
    wait_for(lambda: router.metric("requests_total", model="scripted") == before + 1)


def test_queue_timeout_bounds_all_of_a_requests_tries_together(router):
    answer = router.client.post(CHAT, json={"model": "impatient"}, headers=script(HANDED_BACK))
    assert error_of(answer) == (503, "queue_timeout")


def test_a_request_that_costs_each_worker_its_life_is_given_to_three_at_most(router, threads, tmp_path):
    steps = script({"count": str(tries := tmp_path / "tries")}, {"take": str(gate := tmp_path / "gate")}, HANDED_BACK)
    answer = threads.submit(router.client.post, CHAT, json={"model": "scripted"}, headers=steps)
    for number in 1, 2, 3:
        wait_for(lambda: tries.exists() and len(tries.read_text()) == number)  # noqa: B023
        router.unload("scripted", wait="false")
        router.wait_until("scripted", state="draining")
        gate.touch()
        wait_for(lambda: not gate.exists())
    assert (error_of(answer.result()), tries.read_text()) == ((503, "handed_back"), "xxx")


def test_workers_that_only_make_room_for_another_model_may_all_hand_a_request_back(router, threads, tmp_path):
    steps = script(
        {"count": str(tries := tmp_path / "tries")},
        {"take": str(gate := tmp_path / "gate")},
        {"unless": str(tmp_path / "room"), "send": HANDED_BACK},
        {"echo": 1},
    )
    answer, pids = threads.submit(router.client.post, CHAT, json={"model": "scripted"}, headers=steps), set()
    for number in 1, 2, 3:
        wait_for(lambda: tries.exists() and len(tries.read_text()) == number)  # noqa: B023
        pids.add(router.model("scripted")["pid"])
        other = threads.submit(router.ask, "busy")
        router.wait_until("scripted", state="draining")
        gate.touch()
        other.result().raise_for_status()
    (tmp_path / "room").touch()
    gate.touch()
    assert (answer.result().status_code, len(pids)) == (200, 3)


@pytest.mark.parametrize(("earlier_status", "status"), [(200, 200), (500, 503)])
def test_queue_timeout_starts_over_when_an_earlier_request_is_answered(
    router, threads, tmp_path, earlier_status, status
):
    def send(name, *steps):
        steps = script({"count": str(began := tmp_path / f"{name} began")}, {"take": str(tmp_path / name)}, *steps)
        answer = threads.submit(router.client.post, CHAT, json={"model": "impatient"}, headers=steps)
        wait_for(began.exists)
        return answer

    earlier = send("earlier", f"HTTP/1.1 {earlier_status} Done\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    answer = send("later", {"unless": str(tmp_path / "room"), "send": HANDED_BACK}, {"echo": 1})
    (tmp_path / "later").touch()
    wait_for(lambda: (tmp_path / "later began").read_text() == "xx")
    (tmp_path / "earlier").touch()
    earlier.result()
    time.sleep(3)  # its queue_timeout
    (tmp_path / "later").touch()
    wait_for(lambda: answer.done() or (tmp_path / "later began").read_text() == "xxx")
    (tmp_path / "room").touch()
    (tmp_path / "later").touch()
    assert answer.result().status_code == status


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
def test_a_request_that_the_worker_has_seen_is_never_sent_again(router, tmp_path, method):
    steps = script({"count": str(tries := tmp_path / "tries")})
    assert error_of(router.client.request(method, "/upstream/scripted/x", headers=steps)) == (502, "worker_failed")
    assert len(tries.read_text()) == 1


def test_a_socket_gets_an_unreachable_worker_replaced(router):
    deaf = router.ask("busy", stop_listening=True).json()["pid"]
    with open_socket(router, "/v1/realtime?model=busy") as socket:
        socket.send("describe")
        assert json.loads(socket.recv(60))["pid"] != deaf
    assert not is_running(deaf)


@pytest.mark.parametrize("change", ["now an alias", "alias moved", "entry changed"])
def test_a_waiter_gets_what_its_name_means_after_a_reload(router, threads, change):
    old = router.standin("old", api_key="old-key", upstream_model="old-name")
    new = router.standin("new", api_key="new-key", upstream_model="new-name", defaults={"seed": 1})
    before, after = {
        "now an alias": ({"wanted": old}, {"new": new | {"aliases": ["wanted"]}}),
        "alias moved": ({"old": old | {"aliases": ["wanted"]}}, {"old": old, "new": new | {"aliases": ["wanted"]}}),
        "entry changed": ({"wanted": old}, {"wanted": new}),
    }[change]
    reload(router, **before)
    with router.stream("busy", chunks=2, hang_after=1):
        waiter = threads.submit(router.ask, "wanted")
        router.wait_until(next(iter(before)), queued=1)
        reload(router, **after)
        router.wait_until(list(after)[-1], queued=1)
    seen = waiter.result().raise_for_status().json()
    assert (seen["name"], json.loads(seen["body"])) == ("new", {"model": "new-name", "seed": 1})
    assert headers_seen(waiter.result())["authorization"] == "Bearer new-key"
    assert not router.events("started", "old")


def test_a_waiter_whose_name_means_nothing_any_more_gets_404_at_once(router, threads):
    reload(router, old=router.standin("old", aliases=["wanted"]))
    with router.stream("busy", chunks=2, hang_after=1):
        waiter = threads.submit(router.ask, "wanted")
        router.wait_until("old", queued=1)
        reload(router, old=router.standin("old"))
        assert error_of(waiter.result()) == (404, "model_not_found")


def test_a_request_that_waits_for_memory_is_not_stalled(tmp_path, threads):
    with Router(tmp_path) as router:
        chat = {"model": str(snapshot(SMOLLM)), "stall_timeout": STALL_SECONDS}
        registry = {"models": {"chat": chat, "hog": router.standin("hog", memory="1GB")}, "spare_workers": 0}
        router.start(**registry).load("chat").raise_for_status()
        with router.stream("hog", chunks=2, hang_after=1):
            pid, at_rest = router.model("chat")["pid"], router.model("chat")["charged_bytes"]
            router.write(**registry, memory_budget=at_rest + 1_010_000_000)
            router.client.post("/api/reload").raise_for_status()
            messages = [{"role": "user", "content": "word " * 200}]
            answer = threads.submit(router.ask, "chat", messages=messages, max_tokens=2)
            router.wait_until("chat", waiting_for_memory=1)
            assert router.metric("requests_waiting_for_memory") == 1
            assert not futures.wait([answer], STALL_SECONDS + 2).done
        assert answer.result().is_success and router.model("chat")["pid"] == pid
