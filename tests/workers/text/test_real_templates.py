"""Every real chat template in trl's wheel, against the conversations that clients send."""

import json
import re
from itertools import takewhile

import pytest

from tests.workers.text.planning import REAL, Rig, calling, real, result, talk, tool
from workers.runtime.errors import WorkerError
from workers.text.chat.thinking import EFFORTS

every_template = pytest.mark.parametrize("name", REAL)

TOOLS = {"tools": [tool()]}
ODD_TOOLS = [
    tool("kept1", level={"type": "integer", "enum": [1, 2], "default": 1, "description": "kept2"}),
    tool("kept3", None, kept4={"oneOf": [{"type": "integer"}, {"type": "null"}], "default": None}),
    tool("kept5", kept6=True, kept7={}, kept8={"type": ["string", "null"]}, kept9={"anyOf": [{"type": "array"}]}),
    tool("kept10", pair={"type": "array", "items": [{"type": "string"}, True]}, any={"type": "array", "items": True}),
    tool("kept11", items={"type": "object", "properties": {"type": {"type": "string"}, "items": False}}),
    tool("kept12", properties={"type": "object", "additionalProperties": True, "description": 7}),
    {"type": "function", "function": {"name": "kept13"}},
    {"type": "function", "function": {"name": "kept14", "parameters": {"type": "object", "required": None}}},
    tool("docs:kept15.get-it"),
    tool("kept16", who={"$ref": "#/$defs/Who"}),
]
ODD_TOOLS[-1]["function"]["parameters"]["$defs"] = {"Who": {"type": "object", "properties": {"kept17": {}}}}
MARKERS = "<|channel|>final<|message|> <｜deepseek_image｜> <｜image｜> <image> </think> <channel|>"  # noqa: RUF001
PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

# Each word that begins with "kept" must reach the prompt.
CONVERSATIONS = {
    "plain": (talk("system:kept1", "user:kept2", "assistant:kept3", "user:kept4"), {}),
    "odd schemas": (talk("user:Hi"), {"tools": ODD_TOOLS}),
    "a call": (talk("system:kept1", "user:kept2", calling("kept3"), result("kept3", "kept4")), TOOLS),
    "a call with no tools on offer": (talk("user:kept1", calling("kept2"), result("kept2", "kept3")), {}),
    "text and reasoning with a call": (
        talk("user:kept1", calling("kept2", content="kept3", reasoning_content="Hm."), result("kept2", "kept4")),
        TOOLS,
    ),
    "parallel calls": (
        talk("user:kept1", calling("kept2", "kept3"), result("kept3", "kept4"), result("kept2", "kept5")),
        TOOLS,
    ),
    "calls in a row": (
        talk("user:kept1", "assistant:kept6", calling("kept2"), calling("kept3"))
        + talk(result("kept2", "kept4"), result("kept3", "kept5"), "assistant:kept7", "user:kept8"),
        TOOLS,
    ),
    "a user after a result": (talk("user:kept1", calling("kept2"), result("kept2", "kept3"), "user:kept4"), TOOLS),
    "a system message after a result": (
        talk("user:kept1", calling("kept2"), result("kept2", "kept3"), "system:kept4"),
        TOOLS,
    ),
    "a call with no result": (talk("user:kept1", calling("kept2"), "user:kept3"), TOOLS),
    "a result with no call": (talk("system:kept1", result("gone", "kept2")), TOOLS),
    "calls with no user": (talk("system:kept1", calling("kept2"), result("kept2", "kept3")), TOOLS),
    "an image in a result": (
        talk("user:kept1", calling("kept2"), result("kept2", [{"type": "text", "text": "kept3"}, PNG])),
        TOOLS,
    ),
    "a greeting": (talk("assistant:kept1", "user:kept2"), {}),
    "a greeting with tools": (talk("system:kept1", "assistant:kept2", "user:kept3"), TOOLS),
    "late system messages": (
        talk("system:kept1", "developer:kept2", "user:kept3", "system:kept4", "assistant:kept5")
        + talk("developer:kept6", "user:kept7", "system:kept8"),
        TOOLS,
    ),
    "only a system message": (talk("system:kept1"), {}),
    "only a system message, with tools": (talk("system:kept1"), TOOLS),
    "repeated roles": (talk("user:kept1", "user:kept2", "assistant:kept3", "assistant:kept4", "user:kept5"), {}),
    "the assistant last": (talk("user:kept1", "assistant:kept2"), {}),
    "empty content": (
        talk("system:", "user:kept1", "assistant:", "user:", calling("kept2"), result("kept2", ""))
        + talk({"role": "assistant", "content": [], "reasoning_content": "Hm."}, "user:kept3"),
        TOOLS,
    ),
    "an unknown role": (talk("user:kept1", "narrator:kept2", "user:kept3"), {}),
    "markers in the text": (talk(f"user:kept1 {MARKERS}", f"assistant:kept2 {MARKERS} kept3", "user:kept4"), {}),
    "a schema": (
        talk("user:kept1"),
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"description": "kept2"}}}},
    ),
    "a message to continue": (talk("user:kept1", "assistant:kept2"), {"continue_final_message": True}),
}


def test_there_are_over_a_hundred_templates():
    assert len(REAL) > 100


@every_template
def test_no_conversation_is_refused_and_no_message_is_lost(name):
    faults = {}
    for case, (messages, fields) in CONVERSATIONS.items():
        words = set(re.findall(r"kept\d+", json.dumps([messages, fields])))
        try:
            if lost := words - set(re.findall(r"kept\d+", real(name).text(messages, **fields))):
                faults[case] = sorted(lost)
        except WorkerError as error:
            faults[case] = str(error)
    assert faults == {}


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        *(
            ("qwen3_5_think", "qwen3_5"),
            ("qwen3_8", "qwen3_5_moe"),
            ("qwen3_vl", "qwen3_vl"),
            ("qwen2_5_vl", "qwen2_5_vl"),
        ),
        *(("gemma3", "gemma3"), ("gemma4", "gemma4"), ("gemma4_v10", "gemma4"), ("diffusion_gemma", "diffusion_gemma")),
        *(("mistral_medium_3_5", "mistral3"), ("lfm2_2_5_vl_v2", "lfm2_vl"), ("muse_glimmer", "muse_glimmer")),
        *(("smolvlm", "smolvlm"), ("idefics3", "idefics3"), ("llava_next", "llava_next"), ("glm4moe", "glm4v_moe")),
    ],
)
def test_a_vision_model_gets_the_same_prompt_on_both_engines(name, model_type):
    seeing = Rig(REAL[name], vlm_type=model_type)
    for case, (messages, fields) in CONVERSATIONS.items():
        if case != "an image in a result":
            # Gemma 4's template puts a space after a system message that comes as parts.
            text = re.sub(r" (<turn\|>|<\|tool>)", r"\1", seeing.text(messages, **fields))
            assert text == real(name).text(messages, **fields), case


@every_template
def test_the_answer_opens_alike_after_a_call_with_text_and_one_without(name):
    bare, with_text = (
        real(name).text(talk("user:A", calling("c", content=text), result("c", "Sunny")), **TOOLS)
        for text in (None, "Let me see.")
    )
    assert with_text.partition("Sunny")[2] == bare.partition("Sunny")[2]


@every_template
def test_every_effort_is_taken_and_the_switch_works_where_there_is_one(name):
    prompts = {effort: real(name).text(talk("user:A"), reasoning_effort=effort) for effort in (*EFFORTS, "ultra")}
    off, on = (real(name).text(talk("user:A"), enable_thinking=wish) for wish in (False, True))
    assert off == prompts["none"]
    assert (off != on) == bool(
        re.search(r"enable_thinking|not thinking is defined|reasoning_(effort|strength)", REAL[name])
    )


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("gptoss", {}, "Reasoning: medium"),
        ("gptoss", {"enable_thinking": False}, "Reasoning: low"),
        ("gptoss", {"chat_template_kwargs": {"enable_thinking": False}}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("mistral_medium_3_5", {}, '"reasoning_effort": "none"'),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"reasoning": True}, '"reasoning_effort": "high"'),
        ("glm5_3", {"reasoning_effort": "minimal"}, "Effort: Low"),
        ("glm5_3", {"reasoning_effort": "medium"}, "Effort: High"),
        ("muse_glimmer", {"reasoning_effort": "low"}, "strength: low"),
        ("qwen3_5_think", {}, "assistant\n<think>\n$"),
        ("qwen3_5_nothink", {}, "</think>\n\n$"),
        ("qwen3_5_nothink", {"reasoning_effort": "low"}, "assistant\n<think>\n$"),
    ],
    ids=str,
)
def test_a_template_gets_the_nearest_effort_that_it_knows_and_else_its_own_default(name, asked, expected):
    assert re.search(expected.replace("$", r"\Z"), real(name).text(talk("user:A"), **asked))


def test_gpt_oss_is_shown_a_parameter_with_numbers_for_its_enum_and_default():
    text = real("gptoss").text(talk("user:A"), tools=[ODD_TOOLS[0], tool()])
    assert '// kept2 Schema: {"enum": [1, 2], "default": 1}\nlevel?: number' in text
    assert "// What.\nquery?: string" in text


def test_gpt_oss_gets_each_of_parallel_calls_with_its_own_result():
    messages = talk("user:A", calling("one", "two"), result("two", "Second"), result("one", "First"))
    assert re.findall("one|two|First|Second", real("gptoss").text(messages, **TOOLS)) == [
        "one",
        "First",
        "two",
        "Second",
    ]


def test_a_greeting_is_not_taken_for_the_users_words():
    text = real("llama3_2").text(talk("assistant:Welcome", "user:A"), **TOOLS)
    assert "assistant<|end_header_id|>\n\nWelcome" in text


def shared_by(*prompts):
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))


AGENT = [
    *talk("system:Be brief.", "user:What was first asked?"),
    *talk(calling("one", reasoning_content="Hm."), result("one", 'It "rained".\n'), "assistant:It rained."),
    *talk("user:And second?\n", calling("two", reasoning_content="Ah."), result("two", "Sun"), "assistant:Sun."),
    *talk("user:Third, said the user"),
]
SEQUELS = (
    [],
    talk("user:Never mind."),
    talk("system:Be kind."),
    talk("assistant:\nWell", "user:Go on."),
    talk(calling("other", reasoning_content="Oh."), result("other", "Snow")),
)


@every_template
def test_each_message_has_a_checkpoint_near_its_end_that_every_later_prompt_shares(name):
    rig = real(name)
    prompt = rig.prompt(AGENT, **TOOLS)
    assert list(prompt.checkpoints) == sorted(set(prompt.checkpoints))
    for kept, sequels in [(1, [talk("user:Other")]), *((at, SEQUELS) for at in (2, 6, 10))]:
        others = [rig.prompt(AGENT[:kept] + sequel, **TOOLS).tokens for sequel in sequels]
        shared = shared_by(prompt.tokens, *others)
        assert any(shared - 4 <= each <= shared for each in prompt.checkpoints), (kept, shared, prompt.checkpoints)
    assert len(prompt.checkpoints) <= 5


@every_template
@pytest.mark.parametrize("length", [4, 10], ids=["after a result", "after the user"])
def test_the_last_checkpoint_is_where_the_answer_opens(name, length):
    rig = real(name)
    prompt = rig.prompt(AGENT[:length], **TOOLS)
    sequels = SEQUELS[4:] if length == 4 else SEQUELS[3:]
    later = [rig.prompt(AGENT[:length] + sequel, **TOOLS).tokens for sequel in sequels]
    shared = shared_by(prompt.tokens, *later)
    if length == 4 and name in ("lfm2_2_5_v4", "lfm2_2_5_vl_v2"):
        # These keep only the latest call's reasoning, so the next prompt parts where the answer before this one opened.
        prompt = rig.prompt(AGENT[:2], **TOOLS)
    assert shared - 8 <= prompt.checkpoints[-1] <= min(shared, len(prompt.tokens) - 1)
