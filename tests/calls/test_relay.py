"""What crosses a real router, in both directions."""

import gzip
import hashlib
import json
import random
import re
import zlib

import pytest

from router.calls.decoding import zstd
from tests.calls.support import (
    SCRIPTED_ENTRY,
    dial,
    error_of,
    exchange,
    head,
    headers_seen,
    read_answer,
    script,
    scripted_server,
    shared_router,
)
from tests.support.router import CHAT, wait_for

RAW = "/v1/anything?model=raw"
BODY = b'{ "model" : "echo", "n": 1.10 }'


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, scripted_server() as proxy:
        # A request that went through this "proxy" would get its own head back, not a stand-in's description.
        env = dict.fromkeys(["HTTP_PROXY", "http_proxy", "ALL_PROXY"], proxy) | {"NO_PROXY": "", "no_proxy": ""}
        yield router.start(env=env, models={"echo": router.standin("echo"), "raw": SCRIPTED_ENTRY})


def answer_to(router, *steps, method="GET"):
    return exchange(router, head(f"{method} {RAW}", script(*steps)))


def test_a_proxy_in_the_environment_is_not_used_for_workers(router):
    assert router.ask("echo").json()["name"] == "echo"


def test_the_worker_gets_the_raw_path_and_query_and_no_header_that_was_not_sent(router):
    target = "/v1/a%2Fb/%7e;c//d?model=raw&q=a+b%20c%2f&&flag&q=[2]"
    sent = [
        ("X-Twice", "1"),
        ("anthropic-beta", "a, b"),
        ("X-Twice", "2"),
        ("Cookie", "a=b"),
        ("X-Name", "caf\xc3\xa9"),
        ("X-Request-Id", "own"),
    ]
    first, *lines = exchange(router, head(f"GET {target}", sent)).content.decode("latin-1").splitlines()
    assert first == f"GET {target} HTTP/1.1"
    assert [line for line in lines if not line.startswith("Host: 127.0.0.1:")] == [": ".join(each) for each in sent]


def test_a_header_that_is_not_utf8_does_not_fail_the_request(router):
    answer = exchange(router, head(f"GET {RAW}", {"X-Name": "caf\xe9"}))
    assert (answer.status, b"X-Name: caf" in answer.content) == (200, True)
    answer = answer_to(router, "HTTP/1.1 200 Tr\xe8s bien\r\nX-Name: caf\xe9\r\nContent-Length: 2\r\n\r\nok")
    assert (answer.status, answer.content, answer.headers["X-Name"][:3]) == (200, b"ok", "caf")


def test_hop_by_hop_headers_do_not_reach_the_worker(router):
    hops = {"Connection": "keep-alive, X-Hop", "X-Hop": "1", "Keep-Alive": "timeout=5", "TE": "trailers"}
    hops |= {"Proxy-Authorization": "Basic eA==", "Proxy-Connection": "close", "X-MLX-Swap-Model": "other"}
    seen = headers_seen(router.client.post(CHAT, content=BODY, headers=hops))
    assert not seen.keys() & {name.lower() for name in hops}


def test_a_client_that_offers_http2_is_served_in_http1(router):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for _ in range(2):
        response = router.client.post(CHAT, content=BODY, headers=offer)
        assert response.json()["body"] == BODY.decode()
        assert not headers_seen(response).keys() & {"upgrade", "http2-settings"}


def test_a_chunked_body_reaches_the_worker_with_a_length(router):
    response = router.client.post(CHAT, content=iter([b" ", BODY[:9], BODY[9:]]))
    seen = headers_seen(response)
    assert (seen["content-length"], "transfer-encoding" in seen) == (str(len(BODY) + 1), False)
    assert response.json()["body"] == " " + BODY.decode()


@pytest.mark.parametrize("content_type", [None, "text/plain", "application/x-www-form-urlencoded"])
def test_json_is_recognised_under_any_content_type(router, content_type):
    response = router.client.post(CHAT, content=BODY, headers={"Content-Type": content_type} if content_type else {})
    assert (response.json()["body"], headers_seen(response)["content-type"]) == (BODY.decode(), "application/json")


@pytest.mark.parametrize("size", [1000, 3 * 2**20])
def test_multipart_with_the_file_first_and_repeated_fields_arrives_unchanged(router, size):
    fields = [("grain[]", (None, "word")), ("grain[]", (None, "segment")), ("model", (None, "echo"))]
    files = [("file", ("a.wav", random.Random(0).randbytes(size))), *fields]
    request = router.client.build_request("POST", "/v1/audio/transcriptions", files=files)
    digest = hashlib.sha256(request.read()).hexdigest()
    response = router.client.send(request)
    assert response.json()["sha256"] == digest
    assert headers_seen(response)["content-type"] == request.headers["Content-Type"]


@pytest.mark.parametrize(
    ("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)]
)
def test_a_compressed_body_reaches_the_worker_decoded(router, name, pack):
    response = router.client.post("/v1/responses", content=pack(BODY), headers={"Content-Encoding": name})
    assert response.json()["body"] == BODY.decode()
    assert "content-encoding" not in headers_seen(response)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("br", (415, "unsupported_encoding")),
        ("gzip, zstd", (415, "unsupported_encoding")),
        ("gzip", (400, "invalid_encoding")),
    ],
)
def test_a_body_that_cannot_be_decoded_is_refused(router, name, expected):
    assert error_of(router.client.post(CHAT, content=BODY, headers={"Content-Encoding": name})) == expected


def test_expect_is_answered_by_the_router_and_not_forwarded(router):
    with dial(router, head(f"POST {CHAT}", {"Expect": "100-continue", "Content-Length": len(BODY)})) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        seen = json.load(read_answer(connection))
    assert (seen["body"], "Expect" in dict(seen["headers"])) == (BODY.decode(), False)


def test_claude_codes_query_and_headers_are_forwarded_without_its_key(router):
    sent = {"anthropic-version": "2023-06-01", "anthropic-beta": "a,b"}
    response = router.client.post("/v1/messages?beta=true", content=BODY, headers=sent | {"x-api-key": "any"})
    assert response.json()["path"] == "/v1/messages?beta=true"
    assert sent.items() <= headers_seen(response).items()
    assert "x-api-key" not in headers_seen(response)


@pytest.mark.parametrize("size", [5, 200_000])
def test_the_client_gets_the_status_the_headers_and_the_bytes(router, size):
    kept = [("Server", "s"), ("Date", "d"), ("Content-Type", "a/b"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    kept += [("Server-Timing", "own;dur=1"), ("Content-Length", str(size))]
    dropped = [("Connection", "close, X-Hop"), ("X-Hop", "1"), ("Keep-Alive", "timeout=1")]
    lines = "".join(f"{name}: {value}\r\n" for name, value in kept + dropped)
    answer = answer_to(router, f"HTTP/1.1 418 Short and stout\r\n{lines}\r\n", {"pad": size})
    *passed, timing = (each for each in answer.getheaders() if each[0] != "X-Request-Id")
    assert (answer.status, answer.reason, answer.content, passed) == (418, "Short and stout", b"x" * size, kept)
    assert re.fullmatch(r"Server-Timing: queue;dur=[\d.]+, load;dur=[\d.]+", ": ".join(timing))


def test_a_compressed_answer_stays_compressed(router):
    packed = gzip.compress(b"hello" * 100)
    start = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Encoding: gzip\r\nContent-Length: {len(packed)}\r\n\r\n"
    answer = answer_to(router, start, packed.decode("latin-1"))
    assert (answer.content, answer.headers["Content-Encoding"]) == (packed, "gzip")


def test_a_redirect_is_passed_on_and_a_cookie_is_not_kept(router):
    headers = {"Location": "/health", "Set-Cookie": "session=1; Path=/"}
    response = router.ask("echo", status=307, headers=headers)
    router.client.cookies.clear()
    assert (response.status_code, response.headers["Location"]) == (307, "/health")
    assert "cookie" not in headers_seen(router.ask("echo"))


@pytest.mark.parametrize(
    ("method", "status", "length"),
    [("HEAD", 200, "7"), ("HEAD", 200, "7000000"), ("HEAD", 200, None), ("GET", 204, None), ("GET", 304, None)],
)
def test_an_answer_without_a_body_leaves_the_connection_usable(router, method, status, length):
    start = f"HTTP/1.1 {status} X\r\nConnection: close\r\nETag: e\r\n" + (
        f"Content-Length: {length}\r\n" if length else ""
    )
    with dial(router, head(f"{method} {RAW}", script(start + "\r\n"))) as connection:
        answer = read_answer(connection, method)
        assert (answer.status, answer.headers["ETag"], answer.headers["Content-Length"]) == (status, "e", length)
        connection.sendall(head("GET /health"))
        assert json.load(read_answer(connection)) == {"status": "ok"}


@pytest.mark.parametrize(
    ("framing", "first", "last"),
    [
        ("Transfer-Encoding: chunked\r\n", "3\r\ndat\r\n", "5\r\na:1\n\n\r\n0\r\n\r\n"),
        ("Content-Length: 8\r\n", "dat", "a:1\n\n"),
        ("", "dat", "a:1\n\n"),
    ],
    ids=["chunked", "sized", "close-delimited"],
)
def test_bytes_are_forwarded_as_they_come(router, tmp_path, framing, first, last):
    gate = tmp_path / "gate"
    start = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/event-stream\r\n{framing}\r\n"
    with dial(router, head(f"GET {RAW}", script(start + first, {"wait": str(gate)}, last))) as connection:
        answer = read_answer(connection)
        assert (answer.read(3), answer.headers["X-Accel-Buffering"]) == (b"dat", "no")
        gate.touch()
        assert answer.read() == b"a:1\n\n"


@pytest.mark.parametrize("orders", [{"chunks": 2, "hang_after": 1}, {"sleep": 600}], ids=["mid-stream", "unanswered"])
def test_the_workers_connection_closes_when_the_client_leaves(router, orders):
    asked, abandoned = len(router.events("request")), len(router.events("abandoned"))
    body = json.dumps({"model": "echo", **orders}).encode()
    with dial(router, head(f"POST {CHAT}", {"Content-Length": len(body)}) + body) as connection:
        wait_for(lambda: len(router.events("request")) > asked)
        assert "sleep" in orders or connection.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: len(router.events("abandoned")) > abandoned)
    assert router.wait_until("echo", in_flight=0)["state"] == "ready"


def test_broken_chunk_framing_gets_400(router):
    assert exchange(router, head(f"POST {CHAT}", {"Transfer-Encoding": "chunked"}) + b"1\r\n{\r\nzz\r\n").status == 400


@pytest.mark.parametrize("rest", [b"zz\r\n", b"1\r\nxyz\r\n"], ids=["size", "end"])
def test_so_does_framing_that_breaks_once_the_body_is_being_read(router, rest):
    start = head(f"POST {CHAT}", {"Transfer-Encoding": "chunked", "Expect": "100-continue"})
    with dial(router, start) as connection:
        assert b"100 Continue" in connection.recv(1000)
        connection.sendall(b"1\r\n{\r\n" + rest)
        answer = read_answer(connection)
        assert (answer.status, b"invalid_body" in answer.read()) == (400, True)


def test_a_header_sent_in_two_spellings_keeps_both_values(router):
    seen = json.loads(exchange(router, head("GET /upstream/echo/x", [("X-Tag", "1"), ("x-tag", "2")])).content)
    assert [value for name, value in seen["headers"] if name.lower() == "x-tag"] == ["1", "2"]
