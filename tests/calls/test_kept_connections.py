"""Which connections to a `command` or `url` model's server are used for a second request."""

import pytest

from tests.calls.support import SCRIPTED_ENTRY, script, scripted_server, shared_router

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", ["command", "url"])]

STREAM_START = "HTTP/1.1 200 OK\r\nKeep-Alive: timeout=5\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"
STREAM_END = "0\r\n\r\n"
NEXT_REQUEST = {"listen": 1}


def whole(status, text, header="Connection: keep-alive"):
    return f"HTTP/1.1 {status} X\r\n{header}\r\nContent-Length: {len(text)}\r\n\r\n{text}"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, scripted_server() as url:
        yield router.start(models={"command": SCRIPTED_ENTRY, "url": {"url": url}}, spare_workers=0)


def next_answer(router, model):
    answer = router.client.post(f"/upstream/{model}/x", headers=script(whole(200, "new", "Connection: close")))
    return answer.raise_for_status().text


@pytest.mark.parametrize("sent", [STREAM_START + STREAM_END, whole(500, "hi")], ids=["short stream", "error"])
def test_a_server_that_closes_unannounced_costs_no_request(router, model, sent):
    assert router.client.post(f"/upstream/{model}/x", headers=script(sent, NEXT_REQUEST)).text == "hi"
    assert next_answer(router, model) == "new"


def test_nor_does_one_that_closes_after_a_long_stream(router, model, tmp_path):
    steps = script(STREAM_START, {"wait": str(tmp_path / "begun")}, STREAM_END, NEXT_REQUEST)
    with router.client.stream("POST", f"/upstream/{model}/x", headers=steps) as answer:
        (tmp_path / "begun").touch()
        assert answer.read() == b"hi"
    assert next_answer(router, model) == "new"


def test_a_connection_is_kept_after_a_success_with_a_length(router, model):
    steps = script(whole(200, "hi"), NEXT_REQUEST, whole(200, "kept", "Connection: close"))
    assert router.client.post(f"/upstream/{model}/x", headers=steps).text == "hi"
    assert next_answer(router, model) == "kept"
