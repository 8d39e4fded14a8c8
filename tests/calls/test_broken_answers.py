"""An answer that a worker doesn't finish never looks finished, and one that it finishes is never cut."""

import http.client
import json

import openai
import pytest

from tests.calls.support import (
    SCRIPTED_ENTRY,
    dial,
    error_of,
    head,
    read_answer,
    script,
    scripted_server,
    shared_router,
)

pytestmark = pytest.mark.slow

EVENT = "data: 1\n\n"
FRAMINGS = {
    "chunked": f"Transfer-Encoding: chunked\r\n\r\n9\r\n{EVENT}\r\n",
    "sized": f"Content-Length: 20\r\n\r\n{EVENT}",
    "close-delimited": f"\r\n{EVENT}",
}
START = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A model for each test, so that none waits out another's backoff."""
    with shared_router(tmp_path_factory) as router:
        models = dict.fromkeys([*FRAMINGS, "old-client", "silent", "garbled", "done"], SCRIPTED_ENTRY)
        # The router learns of this one's death only when the wrapper ends, well after its connections have closed.
        models["wrapped"] = {"command": ["sh", "-c", '"$@"; sleep 5', "sh", *SCRIPTED_ENTRY["command"]]}
        yield router.start(models=models | {"sdk": router.standin("sdk")})


def read_past_a_death(router, model, framing, gate, version="HTTP/1.1"):
    steps = script(START + FRAMINGS[framing], {"wait": str(gate)}, {"exit": 7})
    with dial(router, head(f"GET /v1/x?model={model} {version}", steps)) as connection:
        answer = read_answer(connection)
        assert answer.read(len(EVENT)) == EVENT.encode()
        gate.touch()
        return answer.read()


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_death_in_mid_answer_breaks_the_clients_connection(shared, tmp_path, framing):
    with pytest.raises(http.client.IncompleteRead) as broken:
        read_past_a_death(shared, framing, framing, tmp_path / "gate")
    assert (
        framing == "sized" or json.loads(broken.value.partial.split(b"data: ")[1])["error"]["code"] == "worker_failed"
    )
    assert shared.wait_until(framing, in_flight=0)["queued"] == 0


def test_the_death_of_a_server_inside_a_wrapper_is_no_clean_end_either(shared, tmp_path):
    with pytest.raises(http.client.IncompleteRead):
        read_past_a_death(shared, "wrapped", "close-delimited", tmp_path / "gate")


def test_nor_is_the_death_of_a_url_models_server(router, tmp_path):
    with scripted_server() as url:
        router.start(models={"remote": {"url": url}})
        with pytest.raises(http.client.IncompleteRead):
            read_past_a_death(router, "remote", "close-delimited", tmp_path / "gate")
    assert error_of(router.ask("remote")) == (502, "worker_unreachable")


def test_a_stream_that_reached_its_last_event_is_whole_whatever_follows(shared):
    steps = script(f"{START}\r\ndata: [DONE]\n\n", {"exit": 7})
    assert shared.client.get("/v1/x?model=done", headers=steps).text == "data: [DONE]\n\n"


def test_an_http_1_0_client_which_has_no_framing_gets_a_reset(shared, tmp_path):
    with pytest.raises(ConnectionResetError):
        read_past_a_death(shared, "old-client", "chunked", tmp_path / "gate", "HTTP/1.0")


def test_the_openai_client_raises_with_the_cause_when_the_worker_dies_in_mid_stream(shared):
    with openai.OpenAI(base_url=f"{shared.url}/v1", api_key="any", max_retries=0) as client:
        orders = {"chunks": 3, "crash_after": 2, "interval": 0.05}
        stream = client.chat.completions.create(model="sdk", messages=[], stream=True, extra_body=orders)
        with pytest.raises(openai.APIError, match="'sdk' failed while answering"):
            list(stream)


def test_a_death_before_the_answer_gives_502(shared):
    response = shared.client.get("/v1/x?model=silent", headers=script({"exit": 7}))
    assert error_of(response) == (502, "worker_failed")


@pytest.mark.parametrize("sent", ["", "not HTTP\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"])
def test_a_live_worker_that_gives_no_proper_answer_gives_502_and_is_kept(shared, sent):
    pid = shared.load("garbled").raise_for_status() and shared.model("garbled")["pid"]
    response = shared.client.get("/v1/x?model=garbled", headers=script(sent))
    assert error_of(response) == (502, "worker_failed")
    assert shared.model("garbled")["pid"] == pid


def test_a_slow_client_gets_all_of_an_answer_whose_worker_is_wanted_gone(router, threads):
    router.start(max_resident_models=1, fair_wait=0.01, models={"a": SCRIPTED_ENTRY, "b": SCRIPTED_ENTRY})
    # From one that fits in the sockets' buffers, so that the worker goes before it is read, to one that doesn't.
    for size in (60_000, 20_000_000):
        steps = script(f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {size}\r\n\r\n", {"pad": size})
        with dial(router, head("GET /v1/x?model=a", steps)) as connection:
            answer = read_answer(connection)
            waiter = threads.submit(router.ask, "b")
            router.wait_until("a", state="unloaded" if size < 10**6 else "draining")
            assert len(answer.read()) == size
        assert waiter.result().status_code == 200
