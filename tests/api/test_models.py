"""Listing, loading and unloading, as the official clients and Open WebUI see them."""

import json

import anthropic
import openai
import pytest
from websockets.exceptions import InvalidStatus

from tests.calls.support import error_of, open_socket, shared_router, standin_server
from tests.support.router import is_running

NAMES = ["org/echo", "gpt-4o", "own-tts", "remote", "speaker", "tts-1", "writer"]


def model_folder(path, *voices, **config):
    """Enough files to be listed and routed to. No test here loads it."""
    (path / "voices").mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config or {"model_type": "kokoro"}))
    for name in ("model", *(f"voices/{voice}" for voice in voices)):
        (path / f"{name}.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return str(path)


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router, standin_server(router) as url:
        speaker = model_folder(router.folder / "speaker", "bm_george", "af_heart")
        models = {
            "org/echo": router.standin("echo", aliases=["gpt-4o"]),
            "own-tts": {"url": url, "kind": "tts"},
            "remote": {"url": url},
            "speaker": {"model": speaker, "kind": "tts", "aliases": ["tts-1"]},
            "writer": {
                "model": model_folder(router.folder / "writer", model_type="llama", max_position_embeddings=4096)
            },
        }
        unlisted = ["./open/*", "friends/*"]
        yield router.start(env={"HF_HUB_OFFLINE": "1"}, spare_workers=0, allow_unlisted=unlisted, models=models)


@pytest.fixture(autouse=True)
def _the_built_in_model_is_never_started(router):
    yield
    assert router.model("speaker")["state"] == "unloaded"


def test_the_openai_client_lists_and_retrieves_every_name_without_a_load(router):
    started = len(router.events("started"))
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="any", _strict_response_validation=True) as client:
        assert [model.id for model in client.models.list()] == NAMES
        assert client.models.retrieve("org/echo").alias_of is None
        assert client.models.retrieve("gpt-4o").alias_of == "org/echo"
        with pytest.raises(openai.NotFoundError) as missing:
            client.models.retrieve("gpt-4")
    assert (missing.value.code, len(router.events("started"))) == ("model_not_found", started)
    assert router.client.get("/v1/models/org/echo").json()["id"] == "org/echo"


def test_the_anthropic_client_does_too(router):
    with anthropic.Anthropic(base_url=router.url, api_key="any", _strict_response_validation=True) as client:
        assert [model.id for model in client.models.list()] == NAMES
        assert client.models.retrieve("org/echo").display_name == "org/echo"


def test_post_answers_once_a_model_is_ready_and_delete_once_it_is_gone(router):
    assert (router.load("gpt-4o").json()["status"], router.model("org/echo")["state"]) == ("success", "ready")
    pid = router.model("org/echo")["pid"]
    assert router.client.get("/v1/models/gpt-4o").json()["state"] == "ready"
    assert (router.unload('"org/echo"').status_code, is_running(pid)) == (204, False)
    assert error_of(router.unload("org/echo")) == (404, "not_loaded")


def test_a_load_or_unload_that_makes_no_sense_says_why(router):
    assert error_of(router.client.post("/v1/models")) == (400, "missing_model")
    assert error_of(router.load("nobody")) == (404, "model_not_found")
    assert error_of(router.load("remote")) == (400, "not_managed")
    assert error_of(router.unload("org/echo", force="maybe")) == (400, "invalid_force")
    assert error_of(router.unload("friends/never-used")) == (404, "not_loaded")


def test_open_webui_gets_speech_models_and_voices_without_naming_a_model(router):
    assert router.client.get("/v1/audio/models").json() == {
        "models": [{"id": name} for name in ("own-tts", *NAMES[4:6])]
    }
    voices = router.client.get("/v1/audio/voices").json()["voices"]
    assert voices[:3] == [{"id": name, "name": name} for name in ("af_heart", "bm_george", "alloy")]


def test_a_named_models_voices_come_from_its_files_or_from_its_server(router):
    listing = router.client.get("/v1/audio/voices?model=tts-1").json()
    assert (listing["model"], [voice["id"] for voice in listing["data"]]) == ("tts-1", ["af_heart", "bm_george"])
    assert router.client.get("/v1/audio/voices?model=own-tts").json()["path"] == "/v1/audio/voices?model=own-tts"


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("GET /v1/audio/speech", (405, "method_not_allowed")),
        ("POST /v1/realtime", (405, "method_not_allowed")),
        ("POST /v1/chat/completions", (400, "wrong_kind")),
        ("POST /v1/images/generations", (404, "unknown_route")),
        ("GET /upstream/speaker/health", (404, "unknown_route")),
    ],
)
def test_what_a_built_in_worker_would_refuse_is_refused_before_its_load(router, route, expected):
    assert error_of(router.client.request(*route.split(), params={"model": "speaker"})) == expected


@pytest.mark.parametrize(
    ("model", "path", "options", "field"),
    [
        ("speaker", "/v1/audio/speech", {"json": {"text": "Hi"}}, "input"),
        ("speaker", "/v1/audio/speech", {"json": {"input": None, "pad": "x" * 200_000}}, "input"),
        ("speaker", "/v1/audio/speech", {}, "input"),
        ("friends/any", "/v1/chat/completions", {"json": {"prompt": "Hi"}}, "messages"),
        ("friends/any", "/v1/completions", {"json": {"messages": []}}, "prompt"),
        ("friends/any", "/v1/embeddings", {"json": {}}, "input"),
        ("friends/any", "/v2/rerank", {"json": {"query": "Hi"}}, "documents"),
        ("friends/any", "/v1/audio/transcriptions", {"files": {"audio": b"RIFF"}}, "file"),
        ("friends/any", "/v1/audio/translations", {"files": {"file": b""}}, "file"),
    ],
    ids=range(9),
)
def test_so_is_a_body_that_lacks_its_main_field(router, model, path, options, field):
    answer = router.client.post(path, params={"model": model}, **options)
    assert (answer.status_code, f"`{field}` is missing" in answer.text) == (400, True)


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank", "/infill", "/completion", "/tokenize"])
def test_routes_without_v1_reach_a_server_as_they_are(router, path):
    seen = router.client.post(path, content=b'{"model":  "remote"}').json()
    assert (seen["path"], seen["body"]) == (path, '{"model":  "remote"}')
    assert error_of(router.client.post(path, json={})) == (400, "missing_model")


def test_a_card_has_the_context_length_and_capabilities_without_a_load(router):
    assert router.client.get("/v1/models/remote").json()["context_length"] is None
    card = router.client.get("/v1/models/writer").json()
    assert (card["context_length"], "completion" in card["capabilities"], card["state"]) == (4096, True, "unloaded")
    with anthropic.Anthropic(base_url=router.url, api_key="any", _strict_response_validation=True) as client:
        assert client.models.retrieve("writer").max_input_tokens == 4096


def test_so_is_a_socket_on_a_route_that_has_none(router):
    with pytest.raises(InvalidStatus, match="405"):
        open_socket(router, "/v1/audio/speech?model=speaker")


def test_only_what_allow_unlisted_matches_may_be_named_without_an_entry(router):
    def is_allowed(name):
        return router.client.get("/v1/audio/voices", params={"model": name}).is_success

    inside, outside = model_folder(router.folder / "open/a"), model_folder(router.folder / "closed")
    (router.folder / "open/link").symlink_to(outside)
    assert all(map(is_allowed, [inside, "open/a", "friends/model"]))
    for name in (outside, f"{inside}/../../closed", "open/link", "strangers/model", "friends/../closed"):
        assert error_of(router.ask(name)) == (404, "model_not_found")
    assert [card["id"] for card in router.client.get("/v1/models").json()["data"]] == NAMES
