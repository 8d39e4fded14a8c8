"""From each dialect's request to a chat request, with no I/O."""

import copy
import json
import random
from functools import partial

import pytest

from router.dialects.chat_request import Destination
from router.dialects.conversation import for_another_server
from router.dialects.documents import load
from router.dialects.messages.request import translate as from_messages
from router.dialects.ollama import embeddings
from router.dialects.ollama.request import translate_chat as from_ollama
from router.dialects.ollama.request import translate_generate as from_generate
from router.dialects.responses import compaction
from router.dialects.responses.request import CLOSING
from router.dialects.responses.request import translate as translate_responses
from router.errors import ApiError
from tests.dialects.protocols import MESSAGES, OLLAMA, RESPONSES, WEATHER, nothing_stored, user
from workers.text.chat import request as worker

from_responses = partial(translate_responses, find_item=nothing_stored)
SCHEMA = WEATHER["parameters"]
URL = "data:image/png;base64,iVBO"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
# One conversation, as chat completions and as each dialect's clients write it.
AS_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "Weather?"}]},
    {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hmm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": [IMAGE, {"type": "text", "text": "Sunny"}]},
    {"role": "system", "content": "It is late."},
    {"role": "user", "content": "One\nTwo"},
]
INPUT_IMAGE = {"type": "input_image", "image_url": URL, "detail": "auto"}
AS_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": [INPUT_IMAGE, {"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm"}], "encrypted_content": None},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Let me see."}]},
        {"type": "mcp_list_tools", "server_label": "a", "tools": []},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [INPUT_IMAGE, {"type": "input_text", "text": "Sunny"}],
        },
        {"role": "developer", "content": "It is late."},
        *user("One"),
        *user("Two"),
    ],
    "tools": [*RESPONSES.tools, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "weather"},
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}, "verbosity": "low"},
    "reasoning": {"effort": "high", "summary": "auto"},
    "max_output_tokens": 50,
    "temperature": 0.5,
    "include": ["reasoning.encrypted_content"],
    "context_management": [{"type": "compaction", "compact_threshold": 1000}],
}
BLOCK_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}
AS_MESSAGES = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=a1b2;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        *user([BLOCK_IMAGE, {"type": "text", "text": "Weather?"}]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hmm", "signature": ""},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "text", "text": "Let me see."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Paris"}},
            ],
        },
        *user(
            [{"type": "tool_result", "tool_use_id": "c1", "content": [BLOCK_IMAGE, {"type": "text", "text": "Sunny"}]}]
        ),
        {"role": "system", "content": "It is late."},
        *user([{"type": "document", "source": {"type": "text", "data": "One"}}, {"type": "text", "text": "Two"}]),
    ],
    "tools": [*MESSAGES.tools, {"type": "web_search_20250305", "name": "web_search"}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "high"},
    "thinking": {"type": "adaptive"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    "max_tokens": 50,
    "temperature": 0.5,
}
AS_OLLAMA = {
    "messages": [
        AS_CHAT[0],
        {"role": "user", "content": "Weather?", "images": ["iVBO"]},
        {
            "role": "assistant",
            "content": "Let me see.",
            "thinking": "Hmm",
            "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": {"city": "Paris"}}}],
        },
        {"role": "tool", "content": "Sunny", "images": ["iVBO"]},
        AS_CHAT[4],
        *user("One"),
        *user("Two"),
    ],
    "tools": OLLAMA.tools,
    "format": SCHEMA,
    "think": "high",
    "options": {"num_predict": 50, "temperature": 0.5, "num_ctx": 8192, "seed": -1},
}
FULL = {
    "responses": (from_responses, AS_RESPONSES),
    "messages": (from_messages, AS_MESSAGES),
    "ollama": (from_ollama, AS_OLLAMA),
}


def chat(translate, document, **destination):
    return json.loads(translate(copy.deepcopy(document), Destination("m", **destination))[0])


def test_the_same_conversation_in_any_dialect_is_the_same_chat_request(protocol):
    request = chat(*FULL[protocol.name])
    assert [{name: value for name, value in each.items() if name != "name"} for each in request["messages"]] == AS_CHAT
    assert request["tools"] == OLLAMA.tools and request["response_format"]["json_schema"]["schema"] == SCHEMA
    assert (request["max_tokens"], request["temperature"], request["reasoning_effort"]) == (50, 0.5, "high")
    named = {"type": "function", "function": {"name": "weather"}}
    assert request["tool_choice"] == ("auto" if protocol is OLLAMA else named) and "seed" not in request


def test_another_server_gets_a_results_images_from_the_user_or_else_notes():
    result, note = AS_CHAT[3], "[Left out, because it can't be read here: an image.]"
    shown = [*AS_CHAT[:3], result | {"content": "Sunny"}, *user([IMAGE]), *AS_CHAT[4:]]
    assert for_another_server(copy.deepcopy(AS_CHAT), with_past_images=True) == shown
    noted = for_another_server([*copy.deepcopy(AS_CHAT), *user([IMAGE])], with_past_images=False)
    assert [each["content"] for each in noted[1:4:2]] == [f"{note}\nWeather?", f"{note}\nSunny"]
    assert noted[-1]["content"] == [{"type": "text", "text": "One\nTwo"}, IMAGE]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


OTHERS = {
    "generate": (
        from_generate,
        {"prompt": "a", "system": "b", "images": ["iVBO"], "context": [1], "options": {"stop": ["c"]}},
    ),
    "embed": (partial(embeddings.translate, is_old_form=False), {"input": ["a"], "dimensions": 2, "truncate": True}),
}
ODD_VALUES = [None, True, -1, 1.5, 10**30, float("nan"), "", "x", "\ud83d", [], [None], ["x"], {}, {"type": []}, [{}]]


@pytest.mark.parametrize("name", FULL | OTHERS)
def test_a_request_with_any_value_changed_is_translated_or_gets_400(name):
    translate, original = (FULL | OTHERS)[name]
    refused = 0
    for seed in range(1500):
        dice, document = random.Random(seed), json.loads(json.dumps(original))
        for holder, key in dice.sample(list(places_in(document)), dice.randint(1, 2)):
            holder[key] = dice.choice(ODD_VALUES)
        try:
            assert isinstance(json.loads(translate(document, Destination("m"))[0] or "{}"), dict)
        except ApiError as error:
            assert error.status == 400 and error.message.startswith("`"), seed
            refused += 1
    assert 200 < refused < 1500


def test_an_error_names_the_place():
    with pytest.raises(ApiError, match=r"`messages\[0\].content\[1\].text` must be a string"):
        chat(from_messages, {"messages": user([BLOCK_IMAGE, {"type": "text", "text": 3}])})


def test_half_an_emoji_becomes_a_replacement_character(protocol):
    assert chat(FULL[protocol.name][0], protocol.body("a\ud83d"))["messages"] == user("a\ufffd")


def test_an_answer_has_no_limit_unless_the_client_or_the_entry_sets_one(protocol):
    translate = partial(chat, FULL[protocol.name][0])
    assert "max_tokens" not in translate(protocol.body("a"))
    assert translate(protocol.body("a"), defaults={"max_tokens": 9})["max_tokens"] == 9
    assert translate(protocol.body("a", 5), defaults={"max_tokens": 9})["max_tokens"] == 5
    assert translate(protocol.body("a", 5), defaults={"max_completion_tokens": 9})["max_completion_tokens"] == 5


@pytest.mark.parametrize("builtin", [True, False])
def test_a_plain_request_adds_no_default_of_its_own(protocol, builtin):
    request = chat(FULL[protocol.name][0], protocol.body("a") | {"thinking": None}, builtin=builtin)
    assert request.keys() == {"model", "messages", "stream", "stream_options"}


def test_chats_own_sampling_fields_and_an_aliass_defaults_are_honoured():
    extras = {"top_k": 5, "min_p": 0.1, "seed": 7, "logit_bias": {"3": 1}, "repetition_penalty": 1.1, "stop": ["x"]}
    request = chat(from_responses, {"input": "a", **extras}, defaults={"instructions": "Rhyme."})
    assert extras.items() <= request.items() and request["messages"][0]["content"] == "Rhyme."


SAMPLES = {"seed": 1, "n": 2, "stop": ["a"], "reasoning": {"summary": "auto"}, "xtc_threshold": 0.5}
# Each dialect has words of its own for these, or they only add to chat's answer.
NOT_SHARED = {"stream", "stream_options", "messages", "tools", "tool_choice", "parallel_tool_calls"}
NOT_SHARED |= {"continue_final_message", "add_generation_prompt", "logprobs", "top_logprobs"}
NOT_SHARED |= {"context_management", "function_call", "modalities"}


@pytest.mark.parametrize("protocol", [RESPONSES, MESSAGES], ids=["responses", "messages"])
def test_no_field_that_a_worker_honours_or_refuses_is_dropped_on_the_way(protocol):
    def outcome(**fields):
        try:
            return chat(FULL[protocol.name][0], protocol.body("a") | {"thinking": None} | fields)
        except ApiError as error:
            return error.code

    for name in {*worker.ChatRequest.model_fields, *worker._REFUSED} - NOT_SHARED:
        values = [SAMPLES[name]] if name in SAMPLES else [1, "a", True, ["a"], {"a": 1}]
        assert any(outcome(**{name: value}) not in (outcome(), "invalid_request") for value in values), name


def test_an_aliass_defaults_can_ask_for_compaction_and_do_not_spoil_its_summary():
    defaults = {"context_management": AS_RESPONSES["context_management"]}
    defaults |= {"response_format": {"type": "json_object"}, "enable_thinking": True}
    body, plan = from_responses({"input": "a"}, Destination("m", defaults=defaults))
    assert plan.compact_at_tokens == 1000 and worker.read_chat(defaults | json.loads(body))
    question = worker.read_chat(defaults | json.loads(compaction.summary_request(json.loads(body), 1000)[0]))
    assert (question.answer_schema, question.chat_template_kwargs) == (None, {"enable_thinking": False})


CALLED = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": {"city": "Paris"}}
USED = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Paris"}}],
}
ANSWERED = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, AS_CHAT[3] | {"content": '{"sun":[1]}'}]


@pytest.mark.parametrize(
    ("translate", "document"),
    [
        (
            from_responses,
            {"input": [CALLED, {"type": "function_call_output", "call_id": "c1", "output": {"sun": [1]}}]},
        ),
        (from_responses, {"input": [ANSWERED[0] | {"content": None}, ANSWERED[1]]}),
        (
            from_messages,
            {"messages": [USED, *user([{"type": "tool_result", "tool_use_id": "c1", "content": {"sun": [1]}}])]},
        ),
    ],
)
def test_calls_and_results_are_taken_as_programs_write_them(translate, document):
    assert chat(translate, document)["messages"] == ANSWERED


def test_short_forms_are_taken():
    request = chat(
        from_messages, {"system": ["a"], "messages": user(["b"]), "tools": [{"name": "f"}], "tool_choice": "any"}
    )
    assert ([each["content"] for each in request["messages"]], request["tool_choice"]) == (["a", "b"], "required")
    items = [
        {"type": "apply_patch_call", "call_id": "c", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "call_id": "c", "output": "Patched"},
        {"type": "shell_call_output", "call_id": "d", "output": "Ran"},
    ]
    nested = {"format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    request = chat(from_responses, {"input": items, "text": nested, "reasoning": "low"})
    assert [each["content"] for each in request["messages"]] == ["", "Patched", "Ran"]
    assert (request["response_format"]["json_schema"]["schema"], request["reasoning_effort"]) == (SCHEMA, "low")
    assert chat(from_responses, {"input": [], "previous_response_id": "r"})["messages"] == user("")


@pytest.mark.parametrize(("given", "count"), [(None, 0), ("", 0), ([], 0), ([""], 1), ("a", 1), (["", "a"], 2)])
def test_each_text_in_a_list_gets_an_embedding(given, count):
    assert embeddings.translate({"input": given}, Destination("m"), False)[1].input_count == count


@pytest.mark.parametrize("translate", [from_messages, from_ollama])
def test_a_last_message_from_the_assistant_is_continued(translate):
    assert chat(translate, {"messages": [*user("a"), {"role": "assistant", "content": "{"}]})["continue_final_message"]
    plain = chat(translate, {"messages": user("a")})
    assert chat(translate, {"messages": [*user("a"), {"role": "assistant", "content": ""}]}) == plain


@pytest.mark.parametrize(
    ("thinking", "enabled", "budget"),
    [({"type": "disabled"}, False, None), ({"type": "enabled", "budget_tokens": 9}, True, 9)],
)
def test_messages_turns_thinking_on_and_off(thinking, enabled, budget):
    request = chat(from_messages, {"messages": user("a"), "thinking": thinking})
    assert (request["chat_template_kwargs"], request.get("thinking_budget")) == ({"enable_thinking": enabled}, budget)


def test_ollamas_tool_results_are_paired_by_name_or_else_by_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abc"]
    results = [{"role": "tool", "content": "", "tool_name": name} for name in ("b", None, None)]
    reply, *answers = chat(from_ollama, {"messages": [{"role": "assistant", "tool_calls": calls}, *results]})[
        "messages"
    ]
    names = {call["id"]: call["function"]["name"] for call in reply["tool_calls"]}
    assert [names[answer["tool_call_id"]] for answer in answers] == ["b", "a", "c"]


def test_ollamas_raw_prompts_and_suffixes_go_to_completions():
    options = {"repeat_penalty": 1.2, "repeat_last_n": 64}
    body, plan = from_generate({"prompt": "def f(", "suffix": "):", "options": options}, Destination("m"))
    expected = {"prompt": "def f(", "suffix": "):", "repetition_penalty": 1.2, "repetition_context_size": 64}
    assert plan.path == "/v1/completions" and expected.items() <= json.loads(body).items()
    assert options.items() <= chat(from_generate, {"prompt": "a", "options": options}, builtin=False).items()


@pytest.mark.parametrize(("think", "enabled"), [(True, True), (False, False), ("low", True)])
def test_ollamas_api_turns_thinking_on_and_off(think, enabled):
    assert chat(from_ollama, {"messages": user("a"), "think": think})["chat_template_kwargs"] == {
        "enable_thinking": enabled
    }


@pytest.mark.parametrize(
    ("options", "expected", "ignored"),
    [
        ('{"mirostat": 2, "mirostat_tau": 5.0, "tfs_z": 0.9}', {}, ("mirostat", "tfs_z")),
        ('{"mirostat": 0, "tfs_z": 1.0, "num_ctx": -1, "use_mmap": true, "stop": null}', {}, ()),
        (
            '{"grammar": "a", "n": 2, "min_tokens": 1, "logit_bias": []}',
            {},
            ("grammar", "n", "min_tokens", "logit_bias"),
        ),
        ('{"temperature": 5, "top_p": 1.5, "min_p": -1}', {"temperature": 5, "top_p": 1, "min_p": 0}, ()),
        ('{"temperature": -1, "top_k": -5, "typical_p": 0}', {"temperature": 0, "top_k": 0, "typical_p": 1}, ()),
        ('{"top_k": 40.7, "num_predict": 9.5, "seed": 3.0}', {"top_k": 40, "max_tokens": 9, "seed": 3}, ()),
        ('{"num_predict": -5, "seed": -7, "presence_penalty": 1e999}', {"presence_penalty": 100}, ()),
        ('{"num_predict": 1e12, "repeat_penalty": 0}', {"max_tokens": 2**31 - 1, "repetition_penalty": 1}, ()),
        ('{"repeat_last_n": -3, "max_tokens": 7}', {"repetition_context_size": 2**31 - 1, "max_tokens": 7}, ()),
    ],
)
def test_any_option_that_ollama_takes_is_brought_into_range_or_ignored(options, expected, ignored):
    body, plan = from_ollama({"messages": user("a"), "options": load(options)}, Destination("m"))
    assert json.loads(body) == chat(from_ollama, {"messages": user("a")}) | expected
    assert plan.ignored_options == ignored and worker.read_chat(json.loads(body))


def test_a_template_of_variables_gives_a_raw_prompt_and_any_other_is_refused():
    document = {"prompt": "{{ .System }}", "system": "b", "template": "<s>{{ .System }}: {{.Prompt}}"}
    assert chat(from_generate, document)["prompt"] == "<s>b: {{ .System }}"
    with pytest.raises(ApiError, match="`template`"):
        chat(from_generate, document | {"template": "{{ if .System }}a{{ end }}"})


def test_a_configuration_update_changes_the_tools_and_the_effort():
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    def shown(*updates):
        request = chat(from_responses, {"input": [*user("a"), *updates], "tools": [a, group]})
        return [tool["function"]["name"] for tool in request.get("tools", ())], request.get("reasoning_effort")

    a, b = ({"type": "function", "name": name} for name in "ab")
    group = {"type": "namespace", "name": "fs", "tools": [b]}
    assert shown(update(add=[{"definition": b}], remove=[a])) == (["fs__b", "b"], None)
    assert shown(update(remove=[group]), update() | {"reasoning": {"effort": "low"}}) == (["a"], "low")
    assert shown(update(replace=[]), update(add=[{"reference": group}])) == (["fs__b"], None)


def test_tools_that_come_or_go_in_mid_conversation_count():
    added = {"type": "additional_tools", "role": "developer", "tools": RESPONSES.tools}
    assert chat(from_responses, {"input": [added, *user("a")]})["tools"] == OLLAMA.tools
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": MESSAGES.tools[0]}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages, old = [*user("a"), {"role": "system", "content": changes}], {"name": "old", "input_schema": {}}
    assert chat(from_messages, {"messages": messages, "tools": [old]})["tools"] == OLLAMA.tools


def test_allowed_tools_narrow_what_the_model_is_shown():
    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    request = chat(from_responses, {"input": "a", "tools": tools, "tool_choice": choice})
    assert ([tool["function"]["name"] for tool in request["tools"]], request["tool_choice"]) == (["b"], "required")


def test_another_server_is_told_of_a_named_call_in_words_that_all_of_them_know():
    document = {
        "messages": user("a"),
        "tools": [{"name": "f"}, *MESSAGES.tools],
        "tool_choice": AS_MESSAGES["tool_choice"],
    }
    request = chat(from_messages, document, builtin=False)
    assert (request["tools"], request["tool_choice"]) == (OLLAMA.tools, "required")


def test_compaction_keeps_the_latest_calls_with_their_results_and_its_item_restores_them():
    request = {"model": "m", "messages": AS_CHAT[:4]}
    body, start = compaction.compacted(request, "So far.", has_instructions=True)
    system, summary, *latest = json.loads(body)["messages"]
    assert (system, latest) == (AS_CHAT[0], AS_CHAT[2:4]) and summary["content"].endswith("So far.")
    item = {"type": "compaction", "encrypted_content": compaction.encoded(b"[%s]" % body[start : -len(CLOSING)])}
    assert chat(from_responses, {"input": [*user("gone"), item]})["messages"] == [summary, *latest]
