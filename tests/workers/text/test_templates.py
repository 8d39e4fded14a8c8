"""What becomes of a conversation under templates of different habits."""

import re
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.workers.chat import scripted
from workers.contract.options import ChatOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Allowance
from workers.text.chat.orders import Planner
from workers.text.chat.request import read_chat

TURN = "({{ m.role }}:{{ m.content }})"
END = "{% if add_generation_prompt %}(assistant:{% endif %}"


def each(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + END


def failing_if(condition):
    return each("{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}" + TURN)


TEMPLATES = {
    "takes all": each(TURN),
    "fails": failing_if("m.role == 'system' and not loop.first"),
    "drops": each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
    "moves": each(
        "{% if m.role != 'system' %}" + TURN + "{% endif %}",
        "{% for m in messages if m.role == 'system' %}" + TURN + "{% endfor %}",
    ),
    "alternates": failing_if("m.role != ['user', 'assistant'][loop.index0 % 2]"),
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = scripted.build(tmp_path_factory.mktemp("model"))
    engine = SimpleNamespace(processor=None, config={}, context_tokens=None, vocabulary_size=scripted.WIDTH)
    engine.tokenizer, engine.end_tokens = AutoTokenizer.from_pretrained(folder), frozenset({0})

    def plan(template, messages, arguments=(), **fields):
        options = ChatOptions(chat_template=template, chat_template_args=dict(arguments))
        spec = LoadSpec("m", "chat", str(folder), "")
        planner = Planner(engine, options, spec, Allowance(print, print))
        found = planner.chat(read_chat({"messages": messages, **fields}), "", bool)
        prompt = found.prompts[0]
        starts = [engine.tokenizer.decode(prompt.tokens[:end]) for end in prompt.checkpoints]
        text = engine.tokenizer.decode(prompt.tokens)
        return SimpleNamespace(text=text, starts=starts, section=found.layout.section, order=found.order(0))

    return plan


def talk(*lines):
    return [dict(zip(("role", "content"), line.split(":"), strict=True)) for line in lines]


HISTORY = talk("system:A", "user:B", "developer:C", "user:D", "assistant:E", "system:F", "user:G")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("takes all", "(system:A)(user:B)(system:C)(user:D)(assistant:E)(system:F)(user:G)"),
        *((name, "(system:A)(user:B++C)(user:D)(assistant:E)(user:F++G)") for name in ("fails", "drops", "moves")),
        ("alternates", "(user:A++B++C++D)(assistant:E)(user:F++G)"),
    ],
)
def test_a_late_system_message_stays_in_its_place_and_earlier_turns_stay_as_they_were(plan, name, expected):
    text = plan(TEMPLATES[name], HISTORY).text
    assert text == expected.replace("+", "\n") + "(assistant:"
    assert text.startswith(plan(TEMPLATES[name], HISTORY[:4]).text)


def test_a_final_message_is_continued_exactly_where_it_ends(plan):
    found = plan(
        each("({{ m.role }}:{{ m.content | trim }})"), talk("user:A", "assistant:B "), continue_final_message=True
    )
    assert (found.text, found.section) == ("(user:A)(assistant:B ", "text")
    assert plan(each(TURN), talk("user:A", "assistant:<think>B"), continue_final_message=True).section == "reasoning"
    assert plan(each(TURN), talk("user:A"), add_generation_prompt=False).text == "(user:A)"


def test_only_a_marker_that_ends_the_prompt_opens_the_reasoning(plan):
    template = each(TURN) + "{% if enable_thinking %}<think>\n{% endif %}"
    assert plan(template, talk("user:A"), enable_thinking=True).section == "reasoning"
    assert plan(template, talk("user:<think> A"), reasoning_effort="none").section == "opening"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " "),
        ({"reasoning": "High"}, "True high"),
        ({"reasoning": True}, "True "),
        ({"reasoning": {"summary": "auto"}}, "True "),
        ({"reasoning": {"summary": "auto"}, "arguments": {"enable_thinking": False}}, "False "),
        ({"reasoning": {"effort": "low"}, "arguments": {"enable_thinking": False}}, "True low"),
        ({"reasoning_effort": "off", "arguments": {"enable_thinking": True}}, "False "),
    ],
    ids=str,
)
def test_thinking_follows_the_request_and_then_the_entry(plan, fields, expected):
    template = "{# <think> #}{{ enable_thinking }} {{ reasoning_effort }}"
    assert plan(template, talk("user:A"), **fields).text == expected


def test_a_model_without_a_tool_format_is_shown_its_tools_calls_and_results_as_text(plan):
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"city": '}}
    messages = [*talk("user:A"), {"role": "assistant", "tool_calls": [call]}, *talk("tool:Rain")]
    system, rest = plan(each(TURN), messages, tools=scripted.TOOLS).text.split("(user:A)")
    assert '{"name": "weather", "parameters": {"type": "object"' in system
    assert rest.startswith('(assistant:<tool_call>\n{"name": "weather", "arguments": {"invalid_arguments": ')
    assert rest.endswith("(user:<tool_response>\nRain\n</tool_response>)(assistant:")


def test_mistrals_template_gets_the_ids_that_it_demands(plan):
    calls = "{% for call in m.tool_calls %}<{{ call.id }}>{{ call.function.arguments }}{% endfor %}"
    template = each("{# [TOOL_CALLS] #}{{ m.content }}" + calls + "<{{ m.tool_call_id }}>")
    call = {"id": "call_" + "0" * 24, "function": {"name": "weather"}}
    messages = [
        *talk("user:A"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"]},
    ]
    called, answered = re.findall(r"<(\w+)>", plan(template, messages).text)
    assert (len(called), called) == (9, answered)


def test_a_diffusion_models_settings_reach_the_engine(plan):
    settings = {"block_length": 8, "max_post_steps": 0, "threshold": 0.5}
    assert plan(each(TURN), talk("user:A"), temperature=1, **settings).order.denoising == settings
