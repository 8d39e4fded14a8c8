"""The grammars that hold an answer to a schema or a call. Models are played by scripts and by chance."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import SMOLLM, snapshot
from tests.workers.text.reading import CALLING, FAMILY_OF, markup_of, read, rendered, source, tool, written
from workers.runtime.allowance import Abandoned, Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat import formats, grammar
from workers.text.chat.formats import NAMES, TAUGHT
from workers.text.chat.formats.lark import MAX_CONTAINERS, MAX_OPTIONAL, subschemas
from workers.text.chat.grammar import Demands, Grammars, SectionGuide
from workers.text.chat.reader import Layout
from workers.text.chat.request import Function
from workers.text.chat.vocabulary import Vocabulary

END = 2
STRING = {"type": "string"}
ALL = [each for each in formats.FORMATS if each is not formats.mistral.LISTING_MISTRAL]
MARKERS = sorted(
    {marker for name in NAMES for marker in re.findall(r"<[^<> =]*>", written(name, ""))}
    | {"<|end|>", "<|start|>", "<|eom|>", "<|end_message|>", "<|message_model|>", "<|content_text|>", "</think>"}
    | {"[TOOL_CALLS]", "[ARGS]", "\uff5cDSML\uff5c", "]<]minimax[>["}
)


def shape(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WEATHER = shape(city={"type": "string", "maxLength": 12}, days={"enum": [1, 2]}) | {"required": ["city"]}
PLACE = shape(city=STRING, near={"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 1})
RICH = shape(
    code=STRING,
    count={"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
    day={"type": "string", "format": "date"},
    exact={"type": "boolean"},
    label={"type": ["string", "null"], "minLength": 6, "maxLength": 9},
    mode={"enum": ["fast", "faster", 7]},
    place={"$ref": "#/$defs/place"},
    ratio={"type": "number", "minimum": 0, "maximum": 9},
    tags={"type": "array", "items": {"type": "string", "pattern": "^[a-c]{2}\\d$"}, "minItems": 1, "maxItems": 3},
    user={"type": "string", "pattern": "^@[a-z]{1,4}$"},
) | {"$defs": {"place": PLACE}, "required": ["code", "count", "label", "place", "user"]}
ARGUMENTS = {
    "code": "    if a < b:\n        return '</parameter>'\n",
    "count": 20,
    "day": "2024-02-29",
    "exact": True,
    "label": None,
    "mode": "faster",
    "place": {"city": "Oslo", "near": [{"city": "Ås", "near": []}]},
    "ratio": 3.5,
    "tags": ["ab1", "cc2"],
    "user": "@ann",
}


class Model:
    def __init__(self, tokenizer):
        self.vocabulary = Vocabulary(tokenizer, Allowance(print, print))
        self.grammars = Grammars(self.vocabulary, len(tokenizer), frozenset({END}), Allowance(print, print))

    def answers(self, calls, demands, script="", seeds=(0,), is_whole=False):
        """It says `script`, and then whatever the grammar lets it, so long as it is held to one."""
        markup = markup_of(calls)
        tools = [tool(function.name, function.parameters) for function in demands.functions]
        layout = Layout(markup, markup.first_section, tools, demands.binds_answer)
        rules = self.grammars.compile(demands, markup, bool)
        # A grammar that ends with a marker allows no token that goes on beyond it.
        parts = re.split(f"({re.escape(calls.start or '<|message|>')})", script) if demands.must_call else [script]
        for seed in seeds:
            guide, chance, tokens = SectionGuide(rules, layout, self.vocabulary), random.Random(seed), []
            wishes, urge = [token for part in parts for token in self._encode(part)] + [END] * is_whole, []
            while (mask := guide.allowed()) is not None or wishes:
                allowed = (
                    None if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
                )
                token = wishes.pop(0) if wishes else self._pick(allowed, chance, calls, urge)
                assert allowed is None or token in allowed, b"|".join(map(self.vocabulary.bytes_of, [*tokens, token]))
                if token == END:
                    break
                guide.advance(token)
                tokens.append(token)
                assert len(tokens) < 3000, b"".join(map(self.vocabulary.bytes_of, tokens))
            yield read(layout, map(self.vocabulary.bytes_of, tokens))

    def answer(self, *arguments, **more):
        return next(self.answers(*arguments, **more))

    def _encode(self, text):
        return self.vocabulary.encode(text, None, bool)

    def _pick(self, allowed, chance, calls, urge):
        """Inside a string it soon feels the urge to end it, and follows that for as long as it may."""
        if END in allowed:
            return END
        if not urge and len(allowed) > 100 and chance.random() < 0.3:
            tail = written(calls.name, "|x|").partition("|x|")[2]
            urge += self._encode(chance.choice([tail, tail.removeprefix("]]>"), '"', "'"]))
        if urge and urge[0] in allowed:
            return urge.pop(0)
        urge.clear()
        return int(chance.choice(allowed))


@cache
def small(has_marker_tokens):
    """Its tokens are bytes, and the markers either as special tokens or as ordinary ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spell.pre_tokenize_str(word)[0][0] for word in ['",', *MARKERS]]
    pieces = dict.fromkeys(
        ["<a>", "<b>", "</s>", *alphabet, *(word for word in words if not has_marker_tokens or word not in MARKERS)]
    )
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    if has_marker_tokens:
        fast.add_tokens([marker for marker in MARKERS if "param" not in marker], special_tokens=True)
    return Model(fast)


@pytest.fixture(scope="module")
def real():
    return Model(AutoTokenizer.from_pretrained(snapshot(SMOLLM)))


def forced(parameters, strict=True, **more):
    return Demands(None, [Function(name="f", parameters=parameters, strict=strict)], True, **more)


each_format = pytest.mark.parametrize("calls", ALL, ids=lambda calls: calls.name)
each_vocabulary = pytest.mark.parametrize("has_marker_tokens", [True, False])


@each_format
@each_vocabulary
def test_whatever_a_model_picks_a_schema_and_a_forced_call_hold(calls, has_marker_tokens):
    model, more = small(has_marker_tokens), {"thoughts": list(markup_of(calls).thoughts), "thinking_budget": 3}
    for found in model.answers(calls, Demands(WEATHER, **more), seeds=range(2)):
        jsonschema.validate(json.loads(found.text), WEATHER)
        assert found.calls == []
    for found in model.answers(calls, forced(RICH, one_call=True, **more), seeds=range(4)):
        ((name, arguments),) = found.values
        assert (found.text, name) == ("", "f")
        jsonschema.validate(arguments, RICH, format_checker=jsonschema.FormatChecker())


# The rest differ from these in nothing, or write a value as no grammar should: unescaped, or as Python's `repr`.
OWN = ["qwen3", "qwen3_coder", "qwen3_6", "nemotron_3_nano", "glm4moe", "glm4_7", "gemma4_v10", "lfm2_2_5_v4"]
OWN += ["mistral_medium_3_5", "gptoss", "inkling", "muse_spark", "deepseekv4_1_flash"]


@pytest.mark.parametrize("template", OWN)
@each_vocabulary
def test_a_forced_call_may_be_written_just_as_the_real_template_writes_it(template, has_marker_tokens):
    assert {FAMILY_OF[each] for each in OWN} == {FAMILY_OF[each] for each in CALLING}
    made = [("f", ARGUMENTS)] * (1 if template == "gptoss" else 2)
    script = rendered(template, made).removeprefix("<|content_text|><|end_message|><|message_model|>")
    calls = formats.detect(source(template))
    assert small(has_marker_tokens).answer(calls, forced(RICH), script, is_whole=True).values == made


@each_format
def test_a_forced_call_is_in_the_models_own_format_with_a_real_vocabulary(real, calls):
    text = "    return 3.10 < x\n"
    script = written(calls.name, text)
    assert real.answer(calls, forced(shape(v=STRING)), script, is_whole=True).values == [("f", {"v": text})]


def test_an_older_mistral_is_held_to_its_list():
    script = '[TOOL_CALLS] [{"name": "f", "arguments": {"v": "a"}}]'
    found = small(True).answer(formats.detect("[TOOL_CALLS]"), forced(shape(v=STRING)), script, is_whole=True)
    assert found.values == [("f", {"v": "a"})]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "pythonic", "minimax_m3", "deepseek_v4"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "properties": {}},
        {"type": "object", "additionalProperties": {"enum": [1, "a"]}},
        {"anyOf": [shape(kind={"const": "n"}, v={"type": "integer"}), shape(kind={"const": "s"}, v={"const": "20"})]},
        {"allOf": [{"properties": {"v": {"minLength": 2}}}, shape(v={"type": "string", "maxLength": 3})]},
        shape(v={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500, "maximum": 600}]}),
        shape(v={"type": ["string", "array"], "items": {"type": "boolean"}, "maxItems": 2}),
        shape(v={"type": "array", "prefixItems": [{"const": 1}, {"const": "1"}], "items": False}),
        shape(v={"type": "string", "format": "duration"}),
        shape(**{"a b": {"const": "x"}, "c:d=e>": {"const": 2}}),
    ],
    ids=range(9),
)
def test_odd_schemas_hold_too_if_need_be_as_json(name, parameters):
    for found in small(True).answers(NAMES[name], forced(parameters), seeds=range(3)):
        assert found.text == ""
        jsonschema.validate(found.values[0][1], parameters)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("taught", "Let me see.<tool_call>"),
        ("json_tools", 'Let me see.<tool_call>{"'),
        ("qwen3_coder", "<think>Let me see.</think><tool_call>\n"),
        ("mistral", "[TOOL_CALLS]"),
        ("harmony", "<|channel|>commentary to=functions.f<|message|>"),
        ("muse_spark", " to=f<|message|><atem:function_calls>"),
    ],
)
def test_a_call_that_a_model_begins_by_itself_is_held_to_its_strict_schema(real, name, start):
    demands = Demands(None, forced(WEATHER).functions, one_call=True)
    ((called, arguments),) = real.answer(NAMES[name], demands, start).values
    jsonschema.validate(arguments, WEATHER)
    assert called == "f"


@pytest.mark.parametrize("name", ["taught", "qwen3_coder", "glm47", "gemma4", "mistral"])
def test_a_model_that_only_mentions_its_marker_is_not_held_to_a_call(real, name):
    prose = f"Calls open with `{NAMES[name].start}` here."
    for model in real, small(True):
        assert model.answer(NAMES[name], Demands(None, forced(WEATHER).functions), prose) == ("", prose, [])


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
    return Model(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>"))


@pytest.mark.parametrize("value", ["a 東京 🙂", "</s></think><|im_end|>", "cafe\u0301"])
def test_what_a_schema_dictates_is_written_exactly_with_either_family_of_tokenizer(real, value):
    for model in real, sentencepiece():
        assert json.loads(model.answer(TAUGHT, Demands({"const": {value: value}})).text) == {value: value}


def test_an_answer_that_owes_json_cannot_end_inside_its_reasoning(real):
    markup = markup_of(TAUGHT)
    guide = SectionGuide(
        real.grammars.compile(Demands(WEATHER), markup, bool), Layout(markup, "reasoning"), real.vocabulary
    )
    assert np.flatnonzero(np.unpackbits(guide.allowed().view(np.uint8), bitorder="little") == 0).tolist() == [END]


@pytest.mark.parametrize("name", ["taught", "harmony", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}, "look-around"),
        ({"type": "array", "maxItems": 1, "items": {"type": "string", "pattern": r"(a)\1"}}, "backreferences"),
        ({"type": "array", "maxItems": 1, "items": STRING, "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "unsatisfiable"),
        ({"type": "str"}, "str"),
    ],
    ids=range(6),
)
def test_what_cannot_be_enforced_is_let_go_unless_the_function_is_strict(name, odd, reason):
    parameters = shape(code={"enum": ["a1", "b2"]}, odd=odd)
    for found in small(True).answers(NAMES[name], forced(parameters, strict=False, one_call=True), seeds=range(2)):
        ((_, arguments),) = found.values
        assert (list(arguments), arguments["code"] in ("a1", "b2")) == (["code", "odd"], True)
    with pytest.raises(WorkerError, match=f"'f'.*{reason}"):
        small(True).answer(NAMES[name], forced(parameters))


def test_a_good_pattern_still_holds_beside_one_that_is_let_go():
    parameters = shape(a={"type": "string", "pattern": "^(?=a)"}, b={"type": "string", "pattern": "^x{3}$"})
    assert small(True).answer(TAUGHT, forced(parameters, strict=False)).values[0][1]["b"] == "xxx"


def test_a_function_too_large_to_enforce_can_still_be_called_unless_it_is_strict():
    parameters, script = shape(v={"enum": [*map(str, range(11_000))]}), written("taught", "7")
    assert small(True).answer(TAUGHT, forced(parameters, strict=False), script).values == [("f", {"v": "7"})]
    with pytest.raises(WorkerError, match="10,000 values"):
        small(True).answer(TAUGHT, forced(parameters))


def wide(count):
    properties = {f"p{at}": {"type": "integer" if at % 2 else "string"} for at in range(count)}
    return {"type": "object", "properties": properties, "required": ["p1500"], "additionalProperties": False}


@pytest.fixture
def compiled(monkeypatch):
    """Each grammar that llguidance is given."""
    texts, matcher = [], grammar.LLMatcher
    monkeypatch.setattr(
        grammar, "LLMatcher", lambda index, text, **more: texts.append(text) or matcher(index, text, **more)
    )
    return texts


def test_thousands_of_optional_properties_are_followed_and_never_compiled_as_one_object(compiled):
    value = {"rows": [{"p0": "a", "p7": 7, "p1500": "b", "p2999": 1}]}
    schema = shape(rows={"type": "array", "items": {"$ref": "#/$defs/row"}}) | {"$defs": {"row": wide(3000)}}
    assert json.loads(small(True).answer(TAUGHT, Demands(schema), json.dumps(value), is_whole=True).text) == value
    parts = [json.loads(text) for each in compiled for text in re.findall("%json (.*)", each)]
    assert max(len(node.get("properties", ())) for node in subschemas(parts)) <= MAX_OPTIONAL
    for wrong in '{"rows": [{"p0": "a"}', '{"rows": [{"p1": "', '{"rows": [{"p1500": "b", "q':
        with pytest.raises(AssertionError):
            small(True).answer(TAUGHT, Demands(schema), wrong)


def test_a_function_with_thousands_of_properties_is_called_in_its_own_format():
    script = rendered("qwen3_coder", made := [("f", {"p7": 7, "p1500": "b"})])
    assert small(True).answer(NAMES["qwen3_coder"], forced(wide(3000)), script, is_whole=True).values == made


@pytest.mark.slow
def test_functions_too_large_to_enforce_together_can_still_be_called_unless_they_are_strict():
    def demands(strict):
        parameters = {"type": "object", "properties": {f"p{at}": STRING for at in range(3000)}}
        return Demands(None, [Function(name=f"f{at}", parameters=parameters, strict=strict) for at in range(3)], True)

    script = rendered("qwen3", made := [("f2", {"p7": "a"})])
    assert small(True).answer(TAUGHT, demands(False), script, is_whole=True).values == made
    with pytest.raises(WorkerError, match="too large to enforce together"):
        small(True).answer(TAUGHT, demands(True))


def test_the_longest_chain_of_objects_that_gets_rules_of_its_own_compiles():
    def link(at):
        return {
            "type": "object",
            "properties": {f"p{key}": STRING for key in range(30)} | {"z": {"$ref": f"#/$defs/{at}"}},
            "additionalProperties": False,
        }

    links = {str(at): link((at + 1) % (MAX_CONTAINERS - 2)) for at in range(MAX_CONTAINERS - 2)}
    script = "<|tool_call>call:f{z:{z:{}}}<tool_call|>"
    found = small(True).answer(NAMES["gemma4"], forced(link(0) | {"$defs": links}, strict=False), script, is_whole=True)
    assert found.values == [("f", {"z": {"z": {}}})]


def test_compiling_stops_once_the_client_has_left(compiled):
    functions = [Function(name=f"f{at}", parameters=WEATHER) for at in range(50)]
    with pytest.raises(Abandoned):
        small(True).grammars.compile(Demands(None, functions, True), markup_of(TAUGHT), lambda: len(compiled) >= 3)
    assert len(compiled) == 3
