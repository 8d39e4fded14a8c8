"""The dialects' routes on a real router, in front of a server that speaks only chat completions."""

import asyncio
import base64
import json
import random
import sys
from pathlib import Path

import anthropic
import ollama
import openai
import psutil
import pytest
from cryptography.fernet import Fernet

from router.api.translate_store import MOST_RESPONSES, ResponseStore
from router.calls.body import Body, Spool
from router.errors import ApiError
from tests.dialects.protocols import MESSAGES, OLLAMA, RESPONSES, Clients, events_in, post, said, user
from tests.support.router import Router, wait_for

IMPATIENT = f"""#!{sys.executable}
import router.api.client, router.cli
router.api.client.SILENCE_SECONDS = 0.2
router.cli.main()
"""
GUEST, BOUNDED = {"Authorization": "Bearer guest"}, {"Authorization": "Bearer bounded"}


def chat_server(folder):
    command = [sys.executable, str(Path(__file__).with_name("chat_server.py")), "${PORT}", str(folder)]
    return {"command": command, "memory": "100MB", "apis": ["chat"]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    entry = chat_server(folder)
    models = {
        "m": entry
        | {
            "aliases": {"poet": {"temperature": 0.25}},
            "upstream_model": "inner",
            "env": {"MLX_VLM_CACHE_HOME": str(folder)},
        },
        "never": entry,
        "single": entry | {"max_concurrency": 1},
        "native": entry | {"apis": ["chat", "responses", "messages", "ollama"]},
        **{f"doomed-{name}": entry for name in ("responses", "messages", "ollama")},
    }
    keys = {"admin_keys": ["admin"], "api_keys": ["guest", {"key": "bounded", "models": ["poet"]}]}
    with Router(folder) as router:
        router.start(key="admin", models=models, spare_workers=0, **keys).load("m")
        yield router
        assert "Traceback" not in router.log


def received(router):
    return json.loads((router.folder / "request").read_bytes())


@pytest.mark.parametrize("stream", [False, True])
def test_a_translated_request_gets_the_aliass_defaults_and_is_counted_once(served, protocol, stream):
    before = served.metric("requests_total"), served.metric("requests_total", route=protocol.path, model="m")
    assert said(served, protocol, "poet", "hi", stream=stream).text == "Hello"
    assert {"model": "inner", "temperature": 0.25, "messages": user("hi")}.items() <= received(served).items()
    wait_for(lambda: served.metric("requests_total", route=protocol.path, model="m") == before[1] + 1)
    assert served.metric("requests_total") == before[0] + 1


@pytest.mark.parametrize("path", [RESPONSES.path, MESSAGES.path, "/v1/messages/count_tokens", OLLAMA.path])
def test_a_server_that_speaks_the_dialect_gets_the_very_bytes(served, path):
    body = b'{ "model":"native",  "input": 3, "messages": 1.0 }'
    assert served.client.post(path, content=body).content == path.encode() + b" " + body


BAD = [
    (RESPONSES, {}),
    (RESPONSES, {"input": "a", "temperature": 3}),
    (RESPONSES, {"input": "a", "background": True}),
    (RESPONSES, {"input": "a", "adapter_path": "/nowhere"}),
    (RESPONSES, {"input": "a", "tool_choice": "required"}),
    (RESPONSES, {"input": "a", "text": {"format": {"type": "yaml"}}}),
    (RESPONSES, {"input": user([{"type": "input_file", "file_id": "f"}])}),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "i"}]}),
    (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}),
    (MESSAGES, {}),
    (MESSAGES, {"messages": user("")}),
    (MESSAGES, {"messages": user("a"), "max_tokens": "9"}),
    (MESSAGES, {"messages": user("a"), "mcp_servers": [{}]}),
    (MESSAGES, {"messages": user([{"type": "document", "source": {"type": "base64", "data": "AA=="}}])}),
    (MESSAGES, {"messages": user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])}),
    (OLLAMA, {"messages": "a"}),
    (OLLAMA, {"messages": user("a"), "format": "yaml"}),
    (OLLAMA, {"messages": user("a"), "options": {"temperature": "hot"}}),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_body_gets_that_protocols_400_and_loads_nothing(served, stream):
    for protocol, fields in BAD:
        response = served.client.post(protocol.path, json={"model": "never", "stream": stream, **fields})
        assert response.status_code == 400 and "`" in protocol.error(response.json()), fields
    assert served.model("never")["state"] == "unloaded"


def test_the_routers_own_errors_have_the_protocols_shape(served, protocol):
    answers = {
        400: served.client.post(f"{protocol.path}?model=never", content=b"{nonsense"),
        401: served.client.post(protocol.path, json={}, headers={"Authorization": "Bearer wrong"}),
        404: post(served, protocol, "nonesuch", "hi"),
        413: post(served, protocol, "never", "a b" * 3_000_000),
    }
    for status, response in answers.items():
        assert response.status_code == status and protocol.error(response.json())


def test_an_overflow_is_worded_so_that_agents_compact(served, protocol):
    response = post(served, protocol, "m", "[overflow]")
    assert response.status_code == 400
    assert protocol.error(response.json()).startswith("prompt is too long: 900 tokens > 512 maximum")


def test_a_server_that_does_not_stream_is_a_502(served, protocol):
    response = post(served, protocol, "m", "[whole]", stream=True)
    assert response.status_code == 502 and "no stream" in protocol.error(response.json())


def test_each_official_client_raises_when_a_stream_fails(served):
    clients = Clients(served, "guest")
    with pytest.raises(openai.APIError, match="It broke"):
        list(clients.openai.responses.create(model="m", input="[fail]", stream=True))
    with pytest.raises(anthropic.APIError, match="It broke"):
        list(clients.anthropic.messages.create(model="m", messages=user("[fail]"), max_tokens=9, stream=True))
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(clients.ollama.chat("m", user("[fail]"), stream=True))


def test_a_workers_death_ends_the_stream_with_that_protocols_error(served, protocol):
    events = events_in(post(served, protocol, f"doomed-{protocol.name}", "[die]", stream=True).text)
    assert "failed while answering" in protocol.error(events[-1])
    assert protocol is not RESPONSES or events[-2]["response"]["error"]["code"] == "server_error"
    wait_for(lambda: served.metric("requests_total", model=f"doomed-{protocol.name}", status="502") == 1)


def test_a_client_that_leaves_frees_the_worker(served, protocol):
    with served.client.stream("POST", protocol.path, json={"model": "m", **protocol.body("[forever]", stream=True)}):
        served.wait_until("m", in_flight=1)
    served.wait_until("m", in_flight=0)


@pytest.mark.slow
def test_a_stream_that_is_loading_queued_or_reading_gets_signs_of_life_and_then_its_answer_or_error(router, threads):
    (program := router.folder / "impatient").write_text(IMPATIENT)
    program.chmod(0o700)
    router.start(
        program=str(program), models={"m": chat_server(router.folder) | {"max_concurrency": 1}}, spare_workers=0
    )

    def listen(protocol, text):
        body = {"model": "m", **protocol.body(text, stream=True)}
        with router.client.stream("POST", protocol.path, json=body) as response:
            events = (event for line in response.iter_lines() for event in events_in(line))
            seen = []
            while sum(map(protocol.is_sign_of_life, seen)) < 2:
                seen.append(next(events))
            yield
            yield [*seen, *events]

    streams = [listen(each, "[wait]") for each in (RESPONSES, MESSAGES, OLLAMA)]
    streams.append(listen(RESPONSES, "[wait] [overflow]"))
    list(threads.map(next, streams))
    (router.folder / "go").touch()
    *answers, refusal = map(next, streams)
    for protocol, events in zip((RESPONSES, MESSAGES, OLLAMA), answers, strict=True):
        assert protocol.streamed(events).text == "Hello"
    assert refusal[-2]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_stored_response_outlasts_its_worker_and_is_private_to_its_key(served):
    first = post(served, RESPONSES, "m", "one", instructions="Old.").json()["id"]
    served.unload("m")
    second = events_in(post(served, RESPONSES, "m", "two", previous_response_id=first, stream=True).text)[-1]
    third = {"model": "m", "input": "three", "instructions": "New.", "previous_response_id": second["response"]["id"]}
    served.client.post(RESPONSES.path, json=third).raise_for_status()
    contents = [message["content"] for message in received(served)["messages"]]
    assert contents == ["New.", "one", "Hello", "two", "Hello", "three"]
    assert served.client.post(RESPONSES.path, json=third, headers=GUEST).status_code == 404
    unstored = post(served, RESPONSES, "m", "one", store=False).json()["id"]
    assert post(served, RESPONSES, "never", "two", previous_response_id=unstored).status_code == 404


@pytest.mark.parametrize(("ring_bytes", "count"), [(1000, 300), (10**6, MOST_RESPONSES + 5)])
def test_the_store_drops_the_oldest_and_never_gives_one_that_was_overwritten(ring_bytes, count):
    async def run():
        store, dice, kept = ResponseStore(ring_bytes), random.Random(0), []
        texts = [dice.randbytes(dice.randint(1, 200)) for _ in range(count)]
        for number, text in enumerate(texts):
            await store.put(str(number), "key", Body(Spool(), 0), 0, 0, text)
        for number, text in enumerate(texts):
            try:
                await store.copy(str(number), "key", body := Body(Spool(), 0))
            except ApiError:
                assert not kept
            else:
                kept.append(body.read(0, body.size))
                assert kept[-1] == text
        return kept

    kept = asyncio.run(run())
    assert len(kept) == MOST_RESPONSES or ring_bytes - 400 < sum(map(len, kept)) <= ring_bytes


def test_a_long_conversation_is_compacted_when_asked_and_carried_on_either_way(served):
    history = [*user("old " * 500), {"role": "assistant", "content": "Yes"}, *user("new")]
    rule = [{"type": "compaction", "compact_threshold": 1000}]
    events = events_in(post(served, RESPONSES, "m", history, context_management=rule, stream=True).text)
    assert RESPONSES.streamed(events).text == "Hello"
    (summary,), response = received(served)["messages"], events[-1]["response"]
    assert summary["content"].endswith("so far:\nHello\nnew")
    expected = [summary, {"role": "assistant", "content": "Hello"}, *user("next")]
    for text, previous in (history + response["output"] + user("next"), None), ("next", response["id"]):
        answer = post(served, RESPONSES, "m", text, context_management=rule, previous_response_id=previous).json()
        assert received(served)["messages"] == expected and len(answer["output"]) == 1


def test_a_compaction_item_of_release_36e81e9_is_read_with_its_key(served):
    items = [  # as that release sealed them
        {"role": "developer", "content": "Be kind.", "type": "message"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Handoff"}]},
        {"role": "user", "content": "new", "type": "message"},
    ]
    key = Fernet.generate_key()
    token = Fernet(key).encrypt(json.dumps({"version": 1, "model": "m", "tenant": None, "items": items}).encode())
    item = {"type": "compaction", "encrypted_content": f"mlx-vlm.compaction.v1.{token.decode()}"}
    history = [*user("old"), item, {"role": "assistant", "content": "Yes"}, *user("next")]
    assert "compaction.key" in RESPONSES.error(post(served, RESPONSES, "m", history).json())
    (served.folder / "compaction.key").write_bytes(key)
    assert said(served, RESPONSES, "m", history).text == "Hello"
    assert [each["content"] for each in received(served)["messages"]] == ["Be kind.", "Handoff", "new", "Yes", "next"]


def test_another_server_counts_tokens_by_answering_with_one(served):
    clients = Clients(served, "guest")
    count = clients.anthropic.messages.count_tokens(model="m", messages=user("a")).input_tokens
    assert (count, received(served)["max_tokens"]) == ((served.folder / "request").stat().st_size, 1)
    assert clients.openai.responses.input_tokens.count(model="m", input="[overflow]").input_tokens == 900


@pytest.mark.slow
@pytest.mark.parametrize("slash", ["/", "\\/"])
def test_large_images_pass_whole_and_stay_out_of_the_routers_memory(served, threads, slash):
    urls = [
        f"data:image/png;base64,{base64.b64encode(random.Random(n).randbytes(15 * 10**6)).decode()}" for n in (1, 2)
    ]
    body = {"model": "m", "input": user([{"type": "input_image", "image_url": url} for url in urls])}
    process = psutil.Process(served.process.pid)
    before = peak = process.memory_info().rss

    def two_turns():
        first = served.client.post(RESPONSES.path, content=json.dumps(body).replace("/", slash)).json()
        return post(served, RESPONSES, "m", "more", previous_response_id=first["id"])

    answer = threads.submit(two_turns)
    while not answer.done():
        served.client.get("/health")
        peak = max(peak, process.memory_info().rss)
    assert answer.result().status_code == 200
    assert [part["image_url"]["url"] for part in received(served)["messages"][0]["content"]] == urls
    print(f"The router grew by {(peak - before) / 1e6:.0f} MB for a body of 40 MB")
    assert peak - before < 25 * 10**6


def test_a_key_with_a_list_of_models_sees_and_uses_only_those(served, protocol):
    served.load("m")
    served.load("native")
    for path in "/api/tags", "/api/ps":
        assert [each["name"] for each in served.client.get(path, headers=BOUNDED).json()["models"]] == ["poet:latest"]
    for path in protocol.path, "/api/show", "/api/pull":
        assert served.client.post(path, json={"model": "m", **protocol.body("a")}, headers=BOUNDED).status_code == 404


def test_a_translated_request_waits_at_the_priority_it_asks_for(served, protocol, threads):
    (served.folder / "go").unlink(missing_ok=True)
    running = threads.submit(post, served, protocol, "single", "[wait]")
    served.wait_until("single", in_flight=1)
    waiting = threads.submit(post, served, protocol, "single", "a", service_tier="flex")
    served.wait_until("single", queued_by_priority={"high": 0, "normal": 0, "low": 1})
    (served.folder / "go").touch()
    assert (running.result().status_code, waiting.result().status_code) == (200, 200)


def test_an_empty_request_loads_a_model_and_only_an_admin_unloads_with_one(served):
    admin, guest = Clients(served, "admin").ollama, Clients(served, "guest").ollama
    assert guest.chat("m:latest").done_reason == "load" and served.model("m")["state"] == "ready"
    with pytest.raises(ollama.ResponseError, match="admin_keys"):
        guest.generate("m", keep_alive=0)
    assert admin.generate("m", keep_alive=0).done_reason == "unload" and served.model("m")["state"] == "unloaded"


def test_ollamas_routes_that_change_models_are_refused_with_advice(served):
    client = Clients(served, "admin").ollama
    for attempt in lambda: client.create("a", from_="m"), lambda: client.copy("m", "a"), lambda: client.push("m"):
        with pytest.raises(ollama.ResponseError, match="doesn't change models"):
            attempt()
    with pytest.raises(ollama.ResponseError, match="mlx-swap rm"):
        client.delete("m")
