"""Without keys, a web page in the user's own browser must not be able to use the router."""

import pytest
from websockets.exceptions import InvalidStatus

from tests.calls.support import error_of, exchange, head, open_socket, shared_router
from tests.support.router import CHAT

FOREIGN = [
    "https://foreign.example",
    "null",
    "",
    "http://localhost.foreign.example",
    "http://127.0.0.1.foreign.example",
]
FOREIGN += ["http://app.example", "https://app.example.foreign.example", "https://xteam.example", "http://["]
FOREIGN += [
    "https://app",
    "https://obsidian.md",
    "https://foreign.example/app://",
    "web+app://a",
    "http://0.0.0.0.example",
]
FOREIGN += ["chrome-extension://abc"]
ALLOWED = ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:5173", "tauri://localhost", "http://ui.localhost"]
ALLOWED += ["https://app.example", "https://a.team.example", "http://0.0.0.0:3000"]
ALLOWED += [
    "app://obsidian.md",
    "app://.",
    "file://",
    "tauri://jan",
    "vscode-file://vscode-app",
    "vscode-webview://1a2b",
]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        yield router.start(
            allowed_origins=["https://app.example/", "https://*.team.example"],
            allowed_hosts=["*.lan.example"],
            models={"echo": router.standin("echo"), "cold": router.standin("cold")},
        )
    assert not router.events("started", "cold")


@pytest.mark.parametrize("origin", FOREIGN)
def test_a_foreign_origin_gets_403_and_no_cors_header(router, origin):
    response = router.client.post(CHAT, content='{"model": "cold"}', headers={"Origin": origin})
    assert error_of(response) == (403, "origin_not_allowed")
    assert "Access-Control-Allow-Origin" not in response.headers
    preflight = router.client.options(CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
    assert preflight.status_code == 403


@pytest.mark.parametrize("path", ["/v1/realtime?model=cold", "/v1/audio/transcriptions/realtime", "/upstream/cold/x"])
def test_a_foreign_origin_gets_403_on_a_socket(router, path):
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(router, path, origin=FOREIGN[0])


def test_another_sites_image_or_link_loads_nothing(router):
    response = router.client.get("/upstream/cold/x", headers={"Sec-Fetch-Site": "cross-site"})
    assert error_of(response) == (403, "origin_not_allowed")


@pytest.mark.parametrize("origin", ALLOWED)
def test_local_desktop_and_listed_origins_may_read_answers_streams_and_errors(router, origin):
    for body in ({"model": "echo"}, {"model": "echo", "chunks": 1}, {"model": "nobody"}):
        response = router.client.post(CHAT, json=body, headers={"Origin": origin})
        assert (response.headers["Access-Control-Allow-Origin"], response.headers["Vary"]) == (origin, "Origin")


def test_only_the_router_sets_cors_headers(router):
    theirs = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Credentials": "true"}
    assert not [name for name in router.ask("echo", headers=theirs).headers if name.startswith("access-control")]
    response = router.client.post(CHAT, json={"model": "echo", "headers": theirs}, headers={"Origin": ALLOWED[0]})
    assert response.headers.get_list("Access-Control-Allow-Origin") == [ALLOWED[0]]
    assert "Access-Control-Allow-Credentials" not in response.headers


@pytest.mark.parametrize("host", ["foreign.example:8000", "localhost.foreign.example", "lan.example", "192.0.2.1", "["])
def test_a_foreign_host_gets_403_even_as_its_own_origin(router, host):
    for headers in ({}, {"Origin": f"http://{host}"}):
        answer = exchange(router, head("GET /v1/x?model=cold", headers, host=host))
        assert (answer.status, b"allowed_hosts" in answer.content) == (403, True)
        assert "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize(
    "host", ["localhost:1", "LOCALHOST.", "[::1]:1", "host.docker.internal:8000", "a.lan.example:1"]
)
def test_local_and_listed_hosts_get_in_and_count_as_their_own_origin(router, host):
    assert exchange(router, head("GET /v1/models", {"Origin": f"http://{host}"}, host=host)).status == 200
