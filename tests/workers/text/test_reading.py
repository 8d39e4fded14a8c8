"""Reading an answer's sections from its tokens. A real vocabulary is used, and no model."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.models import SMOLLM, snapshot
from tests.workers.text.reading import layout_of, markup_of, read, tool
from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat.formats import NAMES
from workers.text.chat.reader import Layout, StopScanner
from workers.text.chat.vocabulary import PIECE_CHARACTERS, Vocabulary

TOOLS = [tool("weather", {})]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(AutoTokenizer.from_pretrained(snapshot(SMOLLM)), Allowance(print, print))


OSLO = [("weather", {"city": "Oslo"})]
ANALYSIS = "<|channel|>analysis<|message|>Hmm…<|end|><|start|>assistant"
ANSWERS = [
    ("json_tools", "<think>\nHmm…</think>\n\nSay <think> 🙂", ("Hmm…", "Say <think> 🙂", [])),
    (
        "json_tools",
        'See.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n',
        ("", "See.", OSLO),
    ),
    ("json_tools", "    indented <tool", ("", "   indented <tool", [])),
    (
        "qwen3_coder",
        "<think>a<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ("a", "", OSLO),
    ),
    ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}' * 2, ("", "", OSLO * 2)),
    ("pythonic", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>', ("", "", OSLO)),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Rain.", ("Hmm…", "Rain.", [])),
    (
        "harmony",
        f'{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{{"city": "Oslo"}}',
        ("Hmm…", "", OSLO),
    ),
    (
        "harmony",
        "<|channel|>commentary<|message|>See.<|end|><|start|>assistant to=functions.weather<|channel|>commentary json"
        '<|message|>{"city": "Oslo"}',
        ("", "See.", OSLO),
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final", ("Hmm…", "", [])),
    (
        "inkling",
        "<|content_thinking|>a<|end_message|><|message_model|><|content_text|>b<|end_message|>",
        ("a", "b", []),
    ),
    ("muse_spark", " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b", ("a", "b", [])),
]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS, ids=range(len(ANSWERS)))
@settings(derandomize=True, database=None, max_examples=25, deadline=None)
@given(cuts=st.sets(st.integers(0, 200)))
def test_an_answer_reads_the_same_however_its_bytes_are_cut(name, text, expected, cuts):
    data, ends = text.encode(), [0, *sorted(cuts), 1000]
    found = read(layout_of(NAMES[name], TOOLS), [data[start:end] for start, end in itertools.pairwise(ends)])
    assert (found.reasoning, found.text, found.values) == expected


def test_a_marker_inside_a_json_answer_is_part_of_its_string():
    inside = {"city": "<tool_call></tool_call><think>"}
    layout = Layout(markup_of(NAMES["json_tools"]), "opening", TOOLS, json_text=True)
    assert json.loads(read(layout, [json.dumps(inside).encode()]).text) == inside


def test_only_what_may_begin_a_stop_sequence_is_held_back():
    scanner = StopScanner(["aab", "END"])
    assert [scanner.feed(piece) for piece in ("xaaa", "cE", "N", "D and more")] == ["xa", "aac", "", ""]
    assert scanner.matched == "END"


def test_tokens_bytes_join_into_the_text(vocabulary):
    text = " naïve 🙂 東京 \ufffd\n\n , don't<|im_end|>"
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode(text, None, bool))) == text.encode()


def test_an_overlong_text_is_refused_after_no_more_than_would_fit_is_read(vocabulary, monkeypatch):
    read_characters, encode = [], vocabulary.tokenizer.encode

    def counted(text, **settings):
        read_characters.append(len(text))
        return encode(text, **settings)

    monkeypatch.setattr(vocabulary.tokenizer, "encode", counted)
    with pytest.raises(WorkerError) as refusal:
        vocabulary.encode(" word" * 2_000_000, 20_000, bool)
    assert refusal.value.fields["prompt_tokens"] == pytest.approx(2_000_000, rel=0.01)
    assert sum(read_characters) <= 5 * 20_000 + PIECE_CHARACTERS
    assert len(vocabulary.encode(" word" * 19_999, 20_000, bool)) == 19_999
