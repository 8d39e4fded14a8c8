"""Which model a request reaches, and what the registry changes on the way."""

import gzip
import json
import math

import pytest

from router.calls.reading import keep_alive_seconds
from router.errors import ApiError
from router.pool.endpoint import Endpoint
from tests.calls.support import error_of, exchange, head, headers_seen, open_socket, shared_router, standin_server
from tests.support.router import CHAT
from workers.contract.protocol import KEY_HEADER, MODEL_HEADER, PRIORITY_HEADER

ODD_NAME = "Org/My Model:Q4_K+é"
ALL_APIS = ["chat", "responses", "messages", "ollama"]
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, standin_server(router) as url:
        voices = {"narrator": {"voice": "george"}, "plain": {"speed": None}}
        models = {
            "local": router.standin("local", aliases=["org", "org/deep"]),
            "tts": {"url": url, "defaults": {"voice": "heart", "speed": 0.9}, "aliases": voices},
            "renamed": {"url": f"{url}/base/v1/", "upstream_model": "theirs", "api_key": "their-key"},
            "told": {"url": url, "system": "Be kind.", "apis": ALL_APIS, "aliases": {"pirate": {"system": "Arr é"}}},
            ODD_NAME: {"url": f"{url}/odd"},
            "twin": {"url": f"{url}/lower"},
            "TWIN": {"url": f"{url}/upper"},
        }
        yield router.start(models=models, default_models={"tts": "narrator", "stt": "renamed"})


def body_seen(response):
    return json.loads(response.raise_for_status().json()["body"].encode("latin-1"))


def test_the_model_may_be_named_in_json_a_form_or_the_query(router):
    requests = [
        {"json": {"model": ODD_NAME}},
        {"data": {"model": ODD_NAME}},
        {"files": {"model": (None, ODD_NAME)}},
        {"params": {"model": ODD_NAME}, "content": b"\0raw audio"},
        {"params": {"model": ODD_NAME}, "json": {"model": None}},
        {"params": {"model": "local"}, "json": {"model": ODD_NAME, "tool": {"model": "local"}}},
    ]
    paths = [router.client.post("/v1/x", **request).json()["path"] for request in requests]
    assert [path.partition("?")[0] for path in paths] == ["/odd/v1/x"] * len(requests)


@pytest.mark.parametrize("size", [1, 30_000])
def test_json_saved_with_a_byte_order_mark_arrives_without_it(router, size):
    text = json.dumps({"model": "local", "input": "x" * size})
    assert router.client.post("/v1/x", content=text.encode("utf-8-sig")).json()["body"] == text


def test_other_bodies_keep_their_byte_order_mark_and_utf_16_json_is_told_of_utf_8(router):
    for path, text in (("/v1/x?model=local", "words"), ("/upstream/local/x", "{}")):
        sent = text.encode("utf-8-sig")
        assert router.client.post(path, content=sent).json()["body"].encode("latin-1") == sent
    for headers in ({}, {"Content-Type": "application/json"}):
        response = router.client.post("/v1/x", content='{"model": "local"}'.encode("utf-16"), headers=headers)
        assert (response.status_code, "UTF-8" in response.text) == (400, True)


def test_an_exact_name_wins_and_case_is_ignored_only_when_that_leaves_one(router):
    assert router.ask("twin").json()["path"] == f"/lower{CHAT}"
    assert router.ask("TWIN").json()["path"] == f"/upper{CHAT}"
    assert body_seen(router.ask(ODD_NAME.upper())) == {"model": ODD_NAME.upper()}
    assert error_of(router.ask("Twin")) == (404, "model_not_found")


def test_an_unknown_name_gets_the_near_ones(router):
    assert "Did you mean 'local'" in router.ask("locale").json()["error"]["message"]


@pytest.mark.parametrize("name", ["x" * 500_000, "\ud83d", "a\0b", " local", "../local"], ids=range(5))
def test_a_name_that_no_model_could_have_is_just_unknown(router, name):
    response = router.client.post(CHAT, content=json.dumps({"model": name}))
    assert (*error_of(response), len(response.content) < 1000) == (404, "model_not_found", True)


@pytest.mark.parametrize("value", [1, 0, False, [], ["local"], {}])
def test_a_model_that_is_not_a_string_is_refused_even_where_there_is_a_default(router, value):
    assert error_of(router.client.post("/v1/audio/speech", json={"model": value})) == (400, "invalid_model")


@pytest.mark.parametrize(
    ("content", "code"),
    [(b"", "missing_model"), (b"{}", "missing_model"), (b'{"model": ', "invalid_json"), (b"[]", "invalid_json")],
)
def test_a_body_that_names_no_model_gets_400(router, content, code):
    response = router.client.post(CHAT, content=content, headers={"Content-Type": "application/json"})
    assert error_of(response) == (400, code)


def test_defaults_fill_only_what_is_absent_or_null_and_an_alias_beats_its_model(router):
    assert body_seen(router.ask("tts")) == {"model": "tts", "voice": "heart", "speed": 0.9}
    assert body_seen(router.ask("narrator", speed=None)) == {"model": "narrator", "voice": "george", "speed": 0.9}
    assert body_seen(router.ask("narrator", voice="", speed=0)) == {"model": "narrator", "voice": "", "speed": 0}


def test_an_alias_takes_a_default_away_with_null(router):
    assert body_seen(router.ask("plain")) == {"model": "plain", "voice": "heart"}


def test_defaults_go_in_the_form_or_failing_that_in_the_query(router):
    assert router.client.post("/v1/x", data={"model": "tts"}).json()["body"] == "model=tts&voice=heart&speed=0.9"
    assert router.client.get("/v1/x?model=tts&speed=2").json()["path"] == "/v1/x?model=tts&speed=2&voice=heart"


def test_a_request_without_a_model_gets_the_default_for_its_route(router):
    seen = body_seen(router.client.post("/v1/audio/speech", json={"input": "hi"}))
    assert seen == {"input": "hi", "model": "narrator", "voice": "george", "speed": 0.9}
    seen = router.client.post("/v1/audio/transcriptions", files={"file": b"audio"}).json()
    assert 'name="model"\r\n\r\ntheirs\r\n' in seen["body"]


def test_upstream_model_replaces_the_name_wherever_it_stands(router):
    seen = router.client.post(f"{CHAT}?a=%7e&model=renamed", content=b'{"model":"x" , "model": "renamed"}').json()
    assert seen["body"] == '{"model":"theirs" , "model": "theirs"}'
    assert seen["path"] == f"/base{CHAT}?a=%7e&model=theirs"


def test_a_models_api_key_is_sent_in_place_of_the_clients(router):
    mine = {"Authorization": "Bearer mine", "x-api-key": "mine"}
    seen = headers_seen(router.client.post(CHAT, json={"model": "renamed"}, headers=mine))
    assert (seen["authorization"], seen.get("x-api-key")) == ("Bearer their-key", None)
    mine["anthropic-version"] = "2023-06-01"
    seen = headers_seen(router.client.post("/v1/messages", json={"model": "renamed"}, headers=mine))
    assert seen["x-api-key"] == "their-key"


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("local/props?a=%2f&model=tts", "/props?a=%2f&model=tts"),
        ("local", "/"),
        ("org/deep/slots/1", "/slots/1"),
        ("org/deeper/slots", "/deeper/slots"),
        ("org%2Fdeep/a%20b..c/.well-known", "/a%20b..c/.well-known"),
        ("Org/My%20Model:Q4_K+%C3%A9/x", "/odd/x"),
        ("renamed//x", "/base//x"),
    ],
)
def test_upstream_takes_the_longest_name_and_forwards_the_rest_as_it_is(router, target, expected):
    assert json.loads(exchange(router, head(f"GET /upstream/{target}")).content)["path"] == expected


def test_upstream_neither_decodes_nor_edits_a_body(router):
    packed = gzip.compress(b'{"model": "other"}')
    response = router.client.put("/upstream/renamed/x", content=packed, headers={"Content-Encoding": "gzip"})
    assert (response.json()["method"], response.json()["body"].encode("latin-1")) == ("PUT", packed)
    assert headers_seen(response)["content-encoding"] == "gzip"


@pytest.mark.parametrize("up", ["..", "%2e%2E", ".%2e", "..%2f..", "..%5c..", "..;a"])
@pytest.mark.parametrize("target", ["/upstream/renamed/{0}/x", "/v1/{0}/{0}/x?model=renamed"])
def test_dot_segments_cannot_leave_a_url_models_base_path(router, target, up):
    asked = len(router.events("request"))
    answer = exchange(router, head(f"GET {target.format(up)}"))
    assert (answer.status, len(router.events("request"))) == (400, asked)
    assert json.loads(answer.content)["error"]["code"] == "invalid_path"


@pytest.mark.parametrize(
    ("base", "expected"),
    [("http://v1", "http://v1"), ("http://a:1/v1/", "http://a:1"), ("https://a/é/v1", "https://a/%C3%A9")],
)
async def test_a_base_url_may_end_in_v1(base, expected):
    endpoint = Endpoint.tcp(base)
    await endpoint.session.close()
    assert str(endpoint.url("/v1/x")) == f"{expected}/v1/x"


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        ("/openai/chat/completions", 404, "should end in /v1"),
        ("//v1/models", 404, "last slash off"),
        ("/v1/v1/models", 400, "Take /v1 off"),
        ("/v1/api/tags", 400, "Take /v1 off"),
    ],
)
def test_a_mistaken_base_url_is_named(router, path, status, advice):
    response = router.client.get(router.url + path)
    assert (response.status_code, advice in response.text) == (status, True)


def test_a_route_asked_with_another_method_lists_its_own(router):
    response = router.client.post("/health")
    assert (response.status_code, response.headers["Allow"]) == (405, "GET,HEAD")


@pytest.mark.parametrize(
    ("value", "seconds"), [(0, 0), ("0s", 0), (1e-3, 0.001), ("1h30m", 5400), (-1, math.inf), ("-5m", math.inf)]
)
def test_keep_alive_takes_seconds_or_a_duration(value, seconds):
    assert keep_alive_seconds(value) == seconds


@pytest.mark.parametrize("value", ["soon", True, [], math.nan, "1s" * 1000], ids=range(5))
def test_any_other_keep_alive_is_refused(value):
    with pytest.raises(ApiError, match="keep_alive"):
        keep_alive_seconds(value)


@pytest.mark.parametrize(
    "path", ["/chat/completions", "/completions", "/embeddings", "/responses", "/audio/speech", "/images/generations"]
)
def test_openais_routes_work_without_v1(router, path):
    assert router.client.post(f"{path}?a=%2F", json={"model": "local"}).json()["path"] == f"/v1{path}?a=%2F"


def test_so_do_its_listings_streams_large_uploads_and_sockets(router):
    assert router.client.get("/models/local").json()["id"] == router.client.get("/models").json()["data"][0]["id"]
    assert router.client.post("/chat/completions", json={"model": "local", "chunks": 2}).text.endswith("[DONE]\n\n")
    upload = router.client.post("/audio/transcriptions", data={"model": "local"}, files={"file": bytes(3 * 10**6)})
    assert upload.json()["size"] > 3 * 10**6
    with open_socket(router, "/realtime?model=local") as socket:
        socket.send("describe")
        assert json.loads(socket.recv(60))["path"] == "/v1/realtime?model=local"


@pytest.mark.parametrize(
    "route",
    [
        *("POST /v1/files", "GET /v1/files/file-1/content", "POST /files", "POST /v1/batches", "GET /v1/vector_stores"),
        *("POST /v1/messages/batches", "GET /v1/responses/resp_1", "POST /v1/conversations"),
    ],
)
def test_an_api_of_stored_objects_is_said_not_to_be_served(router, route):
    response = router.client.request(*route.split())
    assert error_of(response) == (404, "unsupported_api") and "doesn't serve" in response.text


def test_a_named_server_is_asked_for_its_own_stored_objects(router):
    assert router.client.get("/v1/files?model=local").json()["path"] == "/v1/files?model=local"


@pytest.mark.parametrize(("name", "system"), [("told", "Be kind."), ("pirate", "Arr é")])
def test_a_conversation_without_a_system_prompt_gets_that_of_its_name(router, name, system):
    def seen(path, **fields):
        return body_seen(router.client.post(path, json={"model": name, **fields}))

    for path in CHAT, "/api/chat", "/tokenize":
        assert seen(path, messages=[HI])["messages"] == [{"role": "system", "content": system}, HI]
    assert seen("/v1/messages", messages=[HI])["system"] == system
    assert seen("/v1/responses", input="Hi", instructions=None)["instructions"] == system
    assert seen("/api/generate", prompt="Hi", system="")["system"] == system


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [{"role": "system", "content": "Mine."}, HI]}),
        (CHAT, {"messages": [HI, {"role": "developer", "content": "Mine."}]}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": "Hi"}),
        ("/v1/messages", {"system": [{"type": "text", "text": "Mine."}], "messages": [HI]}),
        ("/v1/responses", {"input": [{"role": "developer", "content": "Mine."}, HI]}),
        ("/v1/responses", {"instructions": "Mine.", "input": "Hi"}),
        ("/api/generate", {"prompt": "Hi", "raw": True}),
        ("/api/generate", {"prompt": "Hi", "system": "Mine."}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/embeddings", {"input": ["Hi"]}),
    ],
)
def test_any_other_request_gets_no_system_prompt(router, path, fields):
    assert body_seen(router.client.post(path, json={"model": "told", **fields})) == {"model": "told", **fields}


def test_a_system_message_is_found_anywhere_in_a_large_body_but_not_inside_a_value(router):
    def added_bytes(last):
        raw = json.dumps({"model": "told", "messages": [{"role": "user", "content": "a, " * 50_000}] * 10 + [last]})
        return router.client.post(CHAT, content=raw).json()["size"] - len(raw)

    assert added_bytes({"content": "b " * 50_000, "role": "system"}) == 0
    nested = {"role": "user", "content": [{"role": "system", "text": '{"role": "system"}'}]}
    assert added_bytes(nested) == len('{"role": "system", "content": "Be kind."},')


def test_the_headers_that_are_the_routers_to_set_never_come_from_a_client(router):
    own = dict.fromkeys((KEY_HEADER, MODEL_HEADER.upper(), PRIORITY_HEADER.lower()), "mine")
    for path in CHAT, "/upstream/local/x":
        assert "mine" not in headers_seen(router.client.post(path, json={"model": "local"}, headers=own)).values()
    with open_socket(router, "/v1/realtime?model=local", additional_headers=own) as socket:
        socket.send("describe")
        assert "mine" not in json.loads(socket.recv(60))["headers"].values()
