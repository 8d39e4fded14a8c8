"""With keys set: who gets in, and that no key gets out."""

import json
import subprocess

import pytest
from websockets.exceptions import InvalidStatus

from router.config import ConfigError, Sources, load
from tests.calls.support import dial, error_of, exchange, head, open_socket, shared_router
from tests.support.router import CHAT, MLX_SWAP, clean_environment, wait_for

KEY, OTHER_KEY, ADMIN_KEY, WRONG_KEY = "secret-user", "secret-other", "secret-admin", "secret-wrong"
USER, ADMIN = {"Authorization": f"Bearer {KEY}"}, {"x-api-key": ADMIN_KEY}
ADMIN_ROUTES = [
    "POST /v1/models?model_name=echo",
    "DELETE /v1/models?model_name=echo",
    "POST /api/reload",
    "DELETE /api/prompts",
    "GET /api/logs?model=echo",
    "GET /api/events?logs=echo",
]
USER_ROUTES = [
    "GET /",
    "GET /metrics",
    "GET /api/status",
    "GET /v1/models",
    "GET /v1/models/echo",
    "GET /v1/audio/models",
    "GET /v1/audio/voices",
    "GET /upstream/echo/health",
    "OPTIONS /v1/x?model=echo",
]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        models = {"echo": router.standin("echo"), "kept": router.standin("kept")}
        keys = {"api_keys": [KEY, OTHER_KEY], "admin_keys": [ADMIN_KEY]}
        yield router.start("--log-level", "debug", key=KEY, models=models, **keys)
    assert "secret" not in router.log


def status_of(router, route, headers=()):
    return exchange(router, head(route, headers)).status


@pytest.mark.parametrize("route", [*USER_ROUTES, *ADMIN_ROUTES, "GET /api/events", "GET /nowhere", "POST /health"])
def test_without_a_key_a_route_gets_401(router, route):
    answer = exchange(router, head(route))
    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert json.loads(answer.content)["error"]["type"] == "authentication_error"


def test_health_and_the_status_pages_files_are_open_and_lead_nowhere_else(router):
    assert [status_of(router, route) for route in ("GET /health", "HEAD /health", "GET /ui")] == [200] * 3
    for route in ("GET /ui/../api/status", "GET /ui/..%2Fapp.py", "GET /health/../metrics"):
        assert status_of(router, route) in (401, 404)


def test_a_preflight_is_open_and_reaches_no_worker(router):
    asked = len(router.events("request"))
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    answer = exchange(router, head(f"OPTIONS {CHAT}?model=echo", headers | {"Access-Control-Request-Headers": "x-a"}))
    allowed = [answer.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
    assert (answer.status, allowed) == (204, ["http://localhost:3000", "POST", "x-a"])
    assert len(router.events("request")) == asked


@pytest.mark.parametrize(
    "headers",
    [
        USER,
        ADMIN,
        {"Authorization": f"bearer  {OTHER_KEY}"},
        {"Authorization": f"Bearer {WRONG_KEY}", "X-Api-Key": KEY},
    ],
)
def test_a_key_is_taken_from_either_header_and_never_forwarded(router, headers):
    answer = exchange(router, head("GET /v1/x?model=echo", headers))
    assert (answer.status, b"secret" in answer.content) == (200, False)


@pytest.mark.parametrize(
    "value",
    ["", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Bearer {KEY.upper()}", "Bearer \xff"],
)
def test_anything_but_a_whole_key_gets_401(router, value):
    answer = exchange(router, head("GET /v1/models", {"Authorization": value}))
    assert (answer.status, b"secret" in answer.content) == (401, False)


@pytest.mark.parametrize("expect", [{}, {"Expect": "100-continue"}])
def test_the_key_is_checked_before_the_body_is_read_or_invited(router, expect):
    with dial(router, head(f"POST {CHAT}", {"Content-Length": 10**8, "x-api-key": WRONG_KEY} | expect)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_socket_needs_a_key_which_a_browser_may_send_as_a_subprotocol(router):
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(router, "/v1/realtime?model=echo", subprotocols=[f"openai-insecure-api-key.{WRONG_KEY}"])
    for offered, chosen in (("echo", "echo"), ("realtime", None)):
        protocols = [f"openai-insecure-api-key.{KEY}", offered]
        with open_socket(router, "/v1/realtime?model=echo", subprotocols=protocols) as socket:
            socket.send("describe")
            assert (socket.subprotocol, "secret" in socket.recv(60)) == (chosen, False)
    assert "secret" not in flushed_log(router)


def flushed_log(router):
    count = router.log.count("/v1/marker")
    status_of(router, "GET /v1/marker", USER)
    wait_for(lambda: router.log.count("/v1/marker") > count)
    return router.log


@pytest.mark.parametrize(
    "line",
    [
        f"Authorization : Bearer {KEY}",
        f"x-api-key: {KEY}\0",
        f"x-api-key: {KEY}{'x' * 100_000}",
        f"x-api-key: {KEY}\nx",
    ],
    ids=["space", "nul", "long", "bare newline"],
)
def test_a_malformed_request_does_not_put_its_key_in_the_log(router, line):
    with dial(router, head("GET /v1/models")[:-2] + line.encode() + b"\r\n\r\n") as connection:
        assert connection.recv(12).endswith(b" 400")
    assert "secret" not in flushed_log(router)


@pytest.mark.parametrize("route", USER_ROUTES)
def test_any_key_may_use_and_watch_models(router, route):
    assert status_of(router, route, USER) == 200


@pytest.mark.parametrize("route", ADMIN_ROUTES)
def test_only_an_admin_key_may_load_unload_reload_and_read_logs(router, route):
    assert error_of(router.client.request(*route.split())) == (403, "admin_only")
    router.ask("echo")
    with router.client.stream(*route.split(), headers=ADMIN) as response:
        assert response.is_success


def test_keep_alive_counts_only_with_an_admin_key(router):
    router.ask("kept", keep_alive=0).raise_for_status()
    kept = router.wait_until("kept", in_flight=0)
    assert (kept["state"], kept["expires_in_seconds"]) == ("ready", None)
    router.client.post(CHAT, json={"model": "kept", "keep_alive": 0}, headers=ADMIN).raise_for_status()
    router.wait_until("kept", state="unloaded")


def test_with_keys_any_host_name_will_do_but_a_foreign_origin_still_gets_403(router):
    assert exchange(router, head("GET /v1/models", USER, host="studio.example")).status == 200
    assert status_of(router, "GET /v1/models", USER | {"Origin": "https://foreign.example"}) == 403


def test_serve_refuses_an_address_off_loopback_without_keys():
    # An address reserved for documentation, so that nothing could listen even if the check failed.
    command = [MLX_SWAP, "serve", "--host", "192.0.2.1", "--port", "0"]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Set api_keys, or pass --no-auth" in result.stderr) == (1, True)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "studio.example"])
def test_keys_or_no_auth_permit_such_an_address_where_clients_get_only_listed_models(host):
    with pytest.raises(ConfigError, match="--no-auth"):
        load(Sources(None, {"host": host}, {}))
    assert load(Sources(None, {"host": host}, {}, no_auth=True)).allow_unlisted == ()
    assert load(Sources(None, {"host": host}, {"MLX_SWAP_API_KEYS": KEY})).allow_unlisted == ()
