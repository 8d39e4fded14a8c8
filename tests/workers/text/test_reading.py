"""Reading an answer's sections, and the grammars that follow them. A real vocabulary is used, and no model."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import SMOLLM, snapshot
from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat import upstream
from workers.text.chat.grammar import Demands, Grammars, SectionGuide
from workers.text.chat.markup import HARMONY, HARMONY_TOKENS, TAUGHT, Markup
from workers.text.chat.reader import Layout, Reader
from workers.text.chat.request import Function
from workers.text.chat.vocabulary import PIECE_CHARACTERS, Vocabulary

THINK = {"<think>": "</think>"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = Function(name="weather", parameters=SCHEMA, strict=True)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
END = 2


def native(name):
    return Markup(upstream.call_format("", {}, name, None), THINK)


MARKUPS = {"taught": Markup(TAUGHT, THINK), "harmony": Markup(HARMONY, {})}
MARKUPS |= {name: native(name) for name in ("json_tools", "qwen3_coder", "mistral", "pythonic")}
MARKUPS["headers"] = Markup(native("muse_spark").calls, {}, (), upstream.header_edges("muse_spark"))


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = AutoTokenizer.from_pretrained(snapshot(SMOLLM))
    # The other formats' markers stay plain text, so that both sorts are tried.
    tokenizer.add_tokens([*HARMONY_TOKENS, "<|constrain|>", "</think>", "[TOOL_CALLS]", "<|tool_call_start|>"])
    return Vocabulary(tokenizer, Allowance(print, print))


@pytest.fixture(scope="module")
def grammars(vocabulary):
    return Grammars(vocabulary, len(vocabulary.tokenizer), frozenset({END}), Allowance(print, print))


def read(layout, pieces):
    reader = Reader(layout)
    stretches = [*map(reader.feed, pieces), reader.feed(b"", last=True)]
    calls = [call["function"] for stretch in stretches for call in stretch.calls]
    return (
        "".join(stretch.reasoning for stretch in stretches),
        "".join(stretch.text for stretch in stretches),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
    )


OSLO = [("weather", {"city": "Oslo"})]
ANALYSIS = "<|channel|>analysis<|message|>Hmm…<|end|><|start|>assistant"
ANSWERS = [
    ("json_tools", "<think>\nHmm…</think>\n\nSay <think> 🙂", ("Hmm…", "Say <think> 🙂", [])),
    (
        "json_tools",
        'See.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n',
        ("", "See.", OSLO),
    ),
    ("json_tools", '<tool_call>{"arguments": 3}</tool_call>', ("", '{"arguments": 3}', [])),
    (
        "json_tools",
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}',
        ("", '{"name": "f", "arguments": {"a": NaN}}', []),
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
    ("headers", " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b", ("a", "b", [])),
]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS, ids=range(len(ANSWERS)))
@settings(derandomize=True, database=None, max_examples=25, deadline=None)
@given(cuts=st.sets(st.integers(0, 200)))
def test_an_answer_reads_the_same_however_its_bytes_are_cut(name, text, expected, cuts):
    data, ends = text.encode(), [0, *sorted(cuts), 1000]
    layout = Layout(MARKUPS[name], MARKUPS[name].first_section, TOOLS)
    assert read(layout, [data[start:end] for start, end in itertools.pairwise(ends)]) == expected


def test_a_marker_inside_a_json_string_is_part_of_the_string():
    inside = {"city": "<tool_call></tool_call><think>"}
    call = json.dumps({"name": "weather", "arguments": inside})
    layout = Layout(MARKUPS["json_tools"], "opening", TOOLS, json_text=True, json_calls=True)
    assert read(layout, [b"<tool_call>", f"{call}</tool_call>".encode()])[2] == [("weather", inside)]
    assert json.loads(read(layout, [json.dumps(inside).encode()])[1]) == inside


def wander(grammars, vocabulary, markup, demands, seed, start=""):
    """The answer of a model that says `start` and then whatever the grammar lets it, so long as it is held to one."""
    layout = Layout(markup, markup.first_section, TOOLS, demands.binds_answer, bool(demands.functions))
    guide = SectionGuide(grammars.compile(demands, markup, bool), layout, vocabulary)
    wishes, chance, tokens = vocabulary.encode(start, None, bool), random.Random(seed), []
    while (mask := guide.allowed()) is not None or wishes:
        allowed = None if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        token = wishes.pop(0) if wishes else END if END in allowed else int(chance.choice(allowed))
        assert allowed is None or token in allowed
        if token == END:
            break
        guide.advance(token)
        tokens.append(token)
        assert len(tokens) < 400
    return read(layout, map(vocabulary.bytes_of, tokens))


@pytest.mark.parametrize("name", sorted(MARKUPS.keys() - {"headers"}))
def test_whatever_a_model_picks_a_schema_and_a_forced_call_hold(grammars, vocabulary, name):
    markup = MARKUPS[name]
    for seed in range(6):
        more = {"thoughts": list(markup.thoughts), "thinking_budget": 3}
        _, text, calls = wander(grammars, vocabulary, markup, Demands(SCHEMA, **more), seed)
        jsonschema.validate(json.loads(text), SCHEMA)
        assert calls == []
        _, text, calls = wander(grammars, vocabulary, markup, Demands(None, [WEATHER], True, **more), seed)
        assert (text, [called for called, _ in calls]) == ("", ["weather"])
        jsonschema.validate(calls[0][1], SCHEMA)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("taught", "Let me see.<tool_call>"),
        ("qwen3_coder", "<think>Let me see.</think><tool_call>"),
        ("mistral", "[TOOL_CALLS]"),
        ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.weather<|message|>"),
        ("headers", " to=weather<|message|><atem:function_calls>"),
    ],
)
def test_a_call_that_a_model_begins_by_itself_is_held_to_its_strict_schema(grammars, vocabulary, name, start):
    ((called, arguments),) = wander(grammars, vocabulary, MARKUPS[name], Demands(None, [WEATHER]), 0, start)[2]
    jsonschema.validate(arguments, SCHEMA)
    assert called == "weather"


def sentencepiece():
    """As Llama 2's: it puts a space before a text, and spells with bytes what it has no token for."""
    pieces = ["▁", '"', "a", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces.insert(END, pieces.pop(3))
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>"), Allowance(print, print))


@pytest.mark.parametrize("value", ["a 東京 🙂", "</s></think><|im_end|>", "cafe\u0301"])
def test_what_a_schema_dictates_is_written_exactly_with_either_family_of_tokenizer(grammars, vocabulary, value):
    other = sentencepiece()
    others = Grammars(other, len(other.tokenizer), frozenset({END}), Allowance(print, print))
    for pair in (grammars, vocabulary), (others, other):
        assert json.loads(wander(*pair, MARKUPS["taught"], Demands({"const": {value: value}}), 0)[1]) == {value: value}


def test_an_answer_that_owes_json_cannot_end_inside_its_reasoning(grammars, vocabulary):
    markup = MARKUPS["json_tools"]
    rules = grammars.compile(Demands(SCHEMA), markup, bool)
    bits = np.unpackbits(
        SectionGuide(rules, Layout(markup, "reasoning"), vocabulary).allowed().view(np.uint8), bitorder="little"
    )
    assert np.flatnonzero(bits == 0).tolist() == [END]


def test_only_a_strict_function_is_refused_for_a_keyword_that_cannot_be_enforced(grammars, vocabulary):
    parameters = SCHEMA | {"propertyNames": {"minLength": 1}}
    loose = Demands(None, [Function(name="weather", parameters=parameters)], True)
    jsonschema.validate(wander(grammars, vocabulary, MARKUPS["taught"], loose, 0)[2][0][1], SCHEMA)
    with pytest.raises(WorkerError, match=r"'weather'.*propertyNames"):
        grammars.compile(
            Demands(None, [WEATHER.model_copy(update={"parameters": parameters})]), MARKUPS["taught"], bool
        )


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
