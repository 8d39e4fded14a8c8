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

from router.api.dialects.store import Ring
from tests.calls.support import impatient_program
from tests.dialects.protocols import (
    MESSAGES,
    OLLAMA,
    RESPONSES,
    Clients,
    check_open_responses,
    events_in,
    post,
    said,
    user,
)
from tests.support.router import Router, wait_for

GUEST, BOUNDED = {"Authorization": "Bearer guest"}, {"Authorization": "Bearer bounded"}


def chat_server(folder):
    command = [sys.executable, str(Path(__file__).with_name("chat_server.py")), "${PORT}", str(folder)]
    return {"command": command, "memory": "100MB", "apis": ["chat"]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    entry = chat_server(folder)
    models = {
        "m": entry | {"aliases": {"poet": {"temperature": 0.25}}, "upstream_model": "inner"},
        "told": entry | {"system": "Be kind."},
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
    (RESPONSES, {"input": "a", "temperature": -1}),
    (RESPONSES, {"input": "a", "background": True}),
    (RESPONSES, {"input": "a", "adapter_path": "/nowhere"}),
    (RESPONSES, {"input": "a", "tool_choice": "required"}),
    (RESPONSES, {"input": "a", "text": {"format": {"type": "yaml"}}}),
    (RESPONSES, {"input": user([{"type": "input_file", "file_id": "f"}])}),
    (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "mlx-vlm.compaction.v1.gAAAA"}]}),
    (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "mlx-swap.1.e30="}]}),
    (RESPONSES, {"input": [{"type": "apply_patch_call", "call_id": "c", "patch": "+a"}]}),
    (MESSAGES, {}),
    (MESSAGES, {"messages": user("")}),
    (MESSAGES, {"messages": user("a"), "max_tokens": "9"}),
    (MESSAGES, {"messages": user("a"), "mcp_servers": [{}]}),
    (MESSAGES, {"messages": user([{"type": "document", "source": {"type": "url", "url": "https://a.example"}}])}),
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
    models = {"m": chat_server(router.folder) | {"max_concurrency": 1}}
    router.start(program=impatient_program(router.folder, 0.2), models=models, spare_workers=0)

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


@pytest.mark.parametrize("stream", [False, True])
def test_a_reference_stands_for_its_item_for_the_key_that_made_it(served, stream):
    first = post(served, RESPONSES, "m", "one", stream=stream)
    response = events_in(first.text)[-1]["response"] if stream else first.json()
    check_open_responses(response)
    (item,) = response["output"]
    for reference in {"type": "item_reference", "id": item["id"]}, {"id": item["id"]}:
        history = [*user("one"), reference, *user("two")]
        assert said(served, RESPONSES, "m", history).text == "Hello"
        assert received(served)["messages"] == [*user("one"), {"role": "assistant", "content": "Hello"}, *user("two")]
    foreign = served.client.post(RESPONSES.path, json={"model": "m", "input": history}, headers=GUEST)
    assert foreign.status_code == 404 and item["id"] in RESPONSES.error(foreign.json())
    unstored = post(served, RESPONSES, "m", "one", store=False).json()["output"][0]["id"]
    for unknown in unstored, "msg_1", item["id"] + "1":
        assert post(served, RESPONSES, "never", [{"id": unknown}]).status_code == 404


def test_an_item_that_was_stored_before_a_restart_becomes_a_note(served):
    assert said(served, RESPONSES, "m", [*user("one"), {"id": f"msg_{'a' * 32}_0"}, *user("two")]).text == "Hello"
    assert "no longer stored" in received(served)["messages"][1]["content"] and "no longer stored" in served.log


@pytest.mark.parametrize(("ring_bytes", "most_records"), [(1000, 300), (10**6, 50)])
def test_a_ring_drops_the_oldest_and_never_gives_one_that_was_overwritten(ring_bytes, most_records):
    ring, dice = Ring(ring_bytes, most_records), random.Random(0)
    texts = [dice.randbytes(dice.randint(1, 200)) for _ in range(300)]

    async def blocks(text):
        yield text

    async def fill():
        for number, text in enumerate(texts):
            await ring.put(str(number), "key", len(text), blocks(text))

    asyncio.run(fill())
    kept = list(filter(None, (ring.read(str(number), 0, 1000) for number in range(len(texts)))))
    assert kept == texts[-len(kept) :]
    assert len(kept) == most_records or ring_bytes - 400 < sum(map(len, kept)) <= ring_bytes


PICTURED = {
    RESPONSES: {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,iVBO"}]},
    MESSAGES: {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": "iVBO"}}]},
    OLLAMA: {"role": "user", "images": ["iVBO"]},
}


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_that_cannot_read_images_refuses_only_the_newest(served, protocol, stream):
    def ask(*messages):
        field = "input" if protocol is RESPONSES else "messages"
        return post(served, protocol, "m", "", stream=stream, **{field: messages})

    picture, reply = PICTURED[protocol], {"role": "assistant", "content": "A cat."}
    assert "image input" in protocol.error(ask(*user("[blind]"), reply, picture).json())
    for between in [reply], []:  # the second is what a client sends after that refusal
        assert ask(picture, *between, *user("[blind]")).status_code == 200
        assert "can't be read here: an image" in received(served)["messages"][0]["content"]
    assert ask(picture, reply, *user("And?")).status_code == 200
    assert received(served)["messages"][0]["content"][0]["type"] == "image_url"


def test_a_stored_attachment_blocks_no_later_turn_and_no_count(served):
    pdf = {"type": "input_file", "file_data": "JVBERi0x", "filename": "a.pdf"}
    first = post(served, RESPONSES, "m", user([pdf, *PICTURED[RESPONSES]["content"]])).json()
    body = {"model": "m", "input": "[blind]", "previous_response_id": first["id"]}
    for path in RESPONSES.path, "/v1/responses/input_tokens":
        served.client.post(path, json=body).raise_for_status()
        assert "a file, a.pdf" in received(served)["messages"][0]["content"]


def test_commas_and_brackets_in_a_string_are_not_structure(served, protocol):
    table = "1,2,[3],{4}\n,,,,,,,," * 30_000
    assert said(served, protocol, "m", table).text == "Hello" and received(served)["messages"] == user(table)


def test_a_past_calls_numbers_keep_their_digits(served):
    arguments = b'{"version":3.10,"id":123456789012345678901234567890}'
    for path, said_before in {
        MESSAGES.path: b'"content":[{"type":"tool_use","id":"c","name":"f","input":%s}]',
        OLLAMA.path: b'"tool_calls":[{"function":{"name":"f","arguments":%s}}]',
    }.items():
        body = b'{"model":"m","messages":[{"role":"assistant",%s}]}' % (said_before % arguments)
        served.client.post(path, content=body).raise_for_status()
        assert received(served)["messages"][0]["tool_calls"][0]["function"]["arguments"] == arguments.decode()


def test_a_sampler_that_is_lacking_is_ignored_with_a_line_in_the_log(served):
    assert said(served, OLLAMA, "m", "a", options={"mirostat": 2, "num_ctx": 9}).text == "Hello"
    assert "mirostat" not in received(served) and "ignored Ollama's options 'mirostat' in a request for m" in served.log


def test_generate_carries_on_from_the_context_of_its_last_answer(served):
    client, long = Clients(served, "guest").ollama, base64.b64encode(bytes(900_000)).decode()
    first = client.generate("m", long, system="Be brief.", images=[b"\x89PNG"])
    *_, second = client.generate("m", "two é", system="Be brief.", context=first.context, stream=True)
    client.generate("m", "three", context=second.context)
    system, opening, *rest = (message["content"] for message in received(served)["messages"])
    assert (system, rest) == ("Be brief.", ["Hello", "two é", "Hello", "three"]) and opening.endswith(
        f"image.]\n{long}"
    )
    for foreign in [128006, 882, 128007], second.context[:-2], [-1, 2**40]:
        assert client.generate("m", "four", context=foreign).response == "Hello"
        assert "another server's tokens" in received(served)["messages"][0]["content"]


def test_show_gives_the_system_prompt_and_a_conversation_without_one_gets_it(served, protocol):
    shown = served.client.post("/api/show", json={"model": "told"}).json()
    assert shown["system"] == "Be kind." and 'SYSTEM """Be kind."""' in shown["modelfile"]
    said(served, protocol, "told", "a")
    assert received(served)["messages"] == [{"role": "system", "content": "Be kind."}, *user("a")]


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


def test_a_compaction_trigger_gets_only_an_item_that_stands_for_the_whole_conversation(served):
    history = [*user("old"), {"role": "assistant", "content": "Yes"}, {"type": "compaction_trigger"}]
    response = post(served, RESPONSES, "m", history).json()
    (item,) = response["output"]
    for earlier in [*history, item], [{"id": item["id"]}]:
        said(served, RESPONSES, "m", [*earlier, *user("next")])
        (only,) = received(served)["messages"]
        assert only["content"].split()[-3:] == ["far:", "Hello", "next"]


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
