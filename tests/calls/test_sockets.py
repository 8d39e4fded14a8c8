"""WebSockets to `command` and `url` models."""

import json
import os
import signal

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from router.calls.sockets import LARGEST_MESSAGE_BYTES
from tests.calls.support import exchange, head, open_socket, script, scripted_server, shared_router, standin_server
from tests.support.router import wait_for

NAMED_LATER = "/v1/audio/transcriptions/realtime"
both_kinds = pytest.mark.parametrize("name", ["local", "remote"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, standin_server(router) as url, scripted_server() as raw:
        models = {
            "local": router.standin("local"),
            "other": router.standin("other"),
            "doomed": router.standin("doomed"),
            "brief": router.standin("brief", idle_ttl=0.2),
            "remote": {"url": url},
            "renamed": {"url": url, "upstream_model": "theirs", "api_key": "their-key", "defaults": {"language": "en"}},
            "raw": {"url": raw},
        }
        router.remote_url = url
        yield router.start(max_resident_models=1, fair_wait=0.01, models=models)


def realtime(router, name, **options):
    return open_socket(router, f"/v1/realtime?model={name}", **options)


def echo(socket, message):
    socket.send(message)
    return socket.recv(60)


def ending(socket):
    """The messages still to come, and the close frame."""
    messages = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            messages.append(socket.recv(60))
    return messages, closed.value.rcvd


def refusal(router, name, **options):
    with pytest.raises(InvalidStatus) as refused:
        realtime(router, name, **options)
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["code"]


@both_kinds
def test_text_and_binary_messages_pass_unchanged_and_in_order(shared, name):
    messages = ["é", b"\0\xff", "", b"", "\0busy", *map(str, range(100))]
    with realtime(shared, name) as socket:
        for message in messages:
            socket.send(message)
        assert [socket.recv(60) for _ in messages] == messages
        assert socket.ping().wait(60)


@both_kinds
def test_the_server_chooses_the_subprotocol(shared, name):
    with realtime(shared, name, subprotocols=["other", "echo"]) as socket:
        assert socket.subprotocol == "echo"
    with realtime(shared, name, subprotocols=["other"]) as socket:
        assert (socket.subprotocol, echo(socket, "hi")) == (None, "hi")


def test_the_name_the_defaults_and_the_key_are_put_in_the_handshake(shared):
    with realtime(shared, "renamed", additional_headers={"OpenAI-Beta": "realtime=v1"}) as socket:
        seen = json.loads(echo(socket, "describe"))
    assert seen["path"] == "/v1/realtime?model=theirs&language=en"
    assert {"Authorization": "Bearer their-key", "OpenAI-Beta": "realtime=v1"}.items() <= seen["headers"].items()


def test_upstream_relays_sockets_too(shared):
    with open_socket(shared, "/upstream/remote/live?a=%7e") as socket:
        assert json.loads(echo(socket, "describe"))["path"] == "/live?a=%7e"


@both_kinds
def test_the_servers_close_code_and_reason_reach_the_client(shared, name):
    with realtime(shared, name) as socket:
        socket.send("close")
        _, frame = ending(socket)
    assert (frame.code, frame.reason) == (4001, "as asked")


@both_kinds
def test_the_clients_close_code_reaches_the_server(shared, name):
    for code in range(4100, 4110):
        with realtime(shared, name) as socket:
            echo(socket, "hi")
            socket.close(code)
            assert socket.close_code == code
    expected = set(range(4100, 4110))
    wait_for(lambda: expected <= {event["code"] for event in shared.events("socket_closed", name)})
    assert shared.wait_until(name, in_flight=0)["state"] == "ready"


def test_so_does_that_of_a_client_that_hangs_up_without_waiting_for_the_reply(shared):
    with realtime(shared, "remote") as socket:
        echo(socket, "hi")
        socket.socket.sendall(b"\x88\x82" + bytes(4) + (4200).to_bytes(2))
        socket.close_socket()
    assert wait_for(lambda: 4200 in [event["code"] for event in shared.events("socket_closed", "remote")])


def test_a_client_that_vanishes_is_reported_as_going_away(shared):
    before = len(shared.events("socket_closed", "other"))
    with realtime(shared, "other") as socket:
        echo(socket, "hi")
        socket.close_socket()
    assert wait_for(lambda: shared.events("socket_closed", "other")[before:])[0]["code"] == 1001
    shared.wait_until("other", in_flight=0)


def test_a_message_may_be_16_mib_and_no_larger(shared):
    with realtime(shared, "remote") as socket:
        assert len(echo(socket, bytes(LARGEST_MESSAGE_BYTES))) == LARGEST_MESSAGE_BYTES
        # Only the head of a masked binary frame, so that the refusal doesn't race with the rest.
        socket.socket.sendall(b"\x82\xff" + (LARGEST_MESSAGE_BYTES + 1).to_bytes(8) + bytes(4))
        assert ending(socket)[1].code == 1009


@pytest.mark.slow
def test_a_silent_socket_gives_way_to_a_waiter_with_1013(shared):
    with realtime(shared, "local") as socket:
        echo(socket, "hi")
        assert shared.ask("other").status_code == 200
        assert ending(socket)[1].code == 1013


@pytest.mark.slow
def test_a_silent_socket_does_not_hold_off_the_idle_ttl(shared):
    with realtime(shared, "brief") as socket:
        assert ending(socket)[1].code == 1013
    shared.wait_until("brief", state="unloaded")


@pytest.mark.slow
def test_an_active_socket_is_not_cut_for_a_waiter(shared, threads):
    with realtime(shared, "local") as socket:
        waiter = threads.submit(shared.ask, "other")
        # Well past the time for which a socket counts as busy after its last message.
        wait_for(lambda: echo(socket, "hi") and (shared.model("other")["oldest_wait_seconds"] or 0) > 3)
        assert (shared.model("local")["state"], waiter.done()) == ("draining", False)
    assert waiter.result().status_code == 200


@pytest.mark.slow
def test_a_socket_that_speaks_again_holds_its_model_again(shared):
    with realtime(shared, "other") as socket:
        shared.wait_until("other", in_flight=0)
        assert wait_for(lambda: echo(socket, "hi") and shared.model("other")["in_flight"]) == 1
        assert shared.unload("other", force="true").status_code == 204
        assert ending(socket)[1].code == 1013


def test_a_workers_death_gives_an_error_message_and_1011(shared):
    with realtime(shared, "doomed") as socket:
        os.kill(json.loads(echo(socket, "describe"))["pid"], signal.SIGKILL)
        [message], frame = ending(socket)
    assert (json.loads(message)["error"]["code"], frame.code) == ("worker_failed", 1011)


def test_a_forced_unload_gives_a_busy_socket_an_error_message_and_1013(shared):
    with realtime(shared, "local") as socket:
        echo(socket, "hello")
        assert shared.unload("local", force="true").status_code == 204
        [message], frame = ending(socket)
    assert (json.loads(message)["error"]["code"], frame.code) == ("unloaded", 1013)


@pytest.mark.slow
def test_a_shutdown_closes_silent_sockets_with_1013(router, shared):
    router.start(models={"local": router.standin("local"), "remote": {"url": shared.remote_url}})
    with realtime(router, "local") as local, realtime(router, "remote") as remote:
        wait_for(lambda: not any(model["in_flight"] for model in router.status()["models"]))
        router.process.terminate()
        assert [ending(socket)[1].code for socket in (local, remote)] == [1013, 1013]
    assert router.process.wait(60) == 0


def test_a_refused_handshake_gets_an_http_error(shared):
    assert refusal(shared, "nobody") == (404, "model_not_found")
    forbidden = script("HTTP/1.1 403 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    assert refusal(shared, "raw", additional_headers=forbidden) == (403, "socket_refused")
    assert exchange(shared, head("GET /v1/realtime?model=local", {"Upgrade": "websocket"})).status == 400


def test_a_redirect_of_the_handshake_is_not_followed(shared):
    moved = script(f"HTTP/1.1 307 Moved\r\nConnection: close\r\nLocation: {shared.remote_url}/\r\n\r\n")
    assert refusal(shared, "raw", additional_headers=moved) == (502, "socket_refused")


def test_a_model_named_in_the_first_message_gets_that_message_and_the_rest(shared):
    with open_socket(shared, NAMED_LATER) as socket:
        socket.send('{"model": "renamed", "sample_rate": 16000}')
        socket.send(b"audio")
        assert socket.recv(60) == '{"model": "theirs", "sample_rate": 16000, "language": "en"}'
        assert socket.recv(60) == b"audio"


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (b"audio", "missing_model"),
        ("{}", "missing_model"),
        ("{", "invalid_json"),
        ('{"model": "x"}', "model_not_found"),
    ],
)
def test_a_first_message_without_a_usable_model_gets_an_error_and_1008(shared, first, code):
    with open_socket(shared, NAMED_LATER) as socket:
        socket.send(first)
        [message], frame = ending(socket)
    assert (json.loads(message)["error"]["code"], frame.code) == (code, 1008)


@pytest.mark.parametrize(
    "session",
    [
        lambda model: {"audio": {"input": {"transcription": {"model": model}}}},
        lambda model: {"input_audio_transcription": {"model": model}},
    ],
    ids=["present", "beta"],
)
def test_a_transcription_session_reaches_the_model_that_its_update_names(shared, session):
    with open_socket(shared, "/v1/realtime?intent=transcription") as socket:
        assert json.loads(socket.recv(60))["type"] == "session.created"
        socket.send(json.dumps({"type": "session.update", "session": session("renamed")}))
        socket.send("early")
        assert (json.loads(socket.recv(60))["session"], socket.recv(60)) == (session("theirs"), "early")


@pytest.mark.parametrize(("session", "code"), [({}, "missing_model"), ({"model": "whisper-1"}, "model_not_found")])
def test_a_transcription_session_with_no_usable_model_and_no_default_is_told_so(shared, session, code):
    with open_socket(shared, "/v1/realtime?intent=transcription") as socket:
        socket.send(json.dumps({"type": "session.update", "session": session}))
        (_, error), close = ending(socket)
    assert (json.loads(error)["error"]["code"], close.code) == (code, 1008)
