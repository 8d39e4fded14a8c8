"""Tool calls in each format: the client gets what the model wrote, with the types that its schema declares."""

import importlib.metadata
import json
import pkgutil
import random
import re
import sys
from pathlib import Path

import pytest

from tests.test_imports import imports_in
from tests.workers.text.reading import CALLING, FAMILY_OF, cut_up, layout_of, read, rendered, source, tool, written
from workers.runtime.errors import WorkerError
from workers.text.chat import formats
from workers.text.chat.formats import NAMES, cursor
from workers.text.chat.markup import Markup
from workers.text.chat.reader import Reader

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {"n": INTEGER, "a/b": {"$ref": "#/$defs/n"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]}}
each_format = pytest.mark.parametrize("name", sorted(NAMES))


def answer(name, text, schema=STRING, function="f"):
    """It is read whole and a byte at a time, which must agree."""
    parameters = {"type": "object", "properties": {} if schema is None else {"v": schema}, "$defs": DEFINITIONS}
    layout, data = layout_of(NAMES[name], [tool(function, parameters)]), text.encode()
    whole = read(layout, [data])
    assert read(layout, [data[at : at + 1] for at in range(len(data))]) == whole
    return whole


def one_call(text, function="f"):
    return "", "", [(function, json.dumps({"v": text}, ensure_ascii=False))]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "longcat", "minimax_m2", "minimax_m3", "atem", "minicpm5"])
@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("20", {"anyOf": [INTEGER, NULL]}, "20"),
        ("null", {"anyOf": [INTEGER, NULL]}, "null"),
        ("3.10", {"type": ["string", "null"]}, '"3.10"'),
        ("null", {"type": ["string", "null"]}, "null"),
        ("null", {"type": "string", "nullable": True}, "null"),
        ("null", STRING, '"null"'),
        ('{"a": 1}', STRING, r'"{\"a\": 1}"'),
        ('"a"', STRING, r'"\"a\""'),
        ("3.10", {"type": "number"}, "3.10"),
        ("1e400", {"type": "number"}, "1e400"),
        (" +.50 ", {"type": "number"}, "0.50"),
        ("12345678901234567890123", INTEGER, "12345678901234567890123"),
        ("20", {"type": "int64"}, "20"),
        ("twenty", INTEGER, '"twenty"'),
        ("20", {"$ref": "#/$defs/a~1b"}, "20"),
        ("20", {"$ref": "#/$defs/loop"}, "20"),
        ("20", {"$ref": "#/nowhere"}, '"20"'),
        ("20", {"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "20"),
        ("20", {"oneOf": [STRING, INTEGER]}, "20"),
        ("007", {"oneOf": [STRING, INTEGER]}, '"007"'),
        ("3.10", {"oneOf": [STRING, INTEGER]}, '"3.10"'),
        ("1", {"enum": ["1", 2]}, '"1"'),
        ("2", {"enum": ["1", 2]}, "2"),
        ("True", {"type": "boolean"}, "true"),
        ("maybe", {"type": "boolean"}, '"maybe"'),
        ('["a"]', {"type": ["string", "array"]}, '["a"]'),
        ("[a]", {"type": ["string", "array"]}, '"[a]"'),
        ("{'a': [1.10, None]}", {"type": "object"}, '{"a": [1.10, null]}'),
        ('[{"n": "1", "s": 3.10}]', {"items": {"properties": {"n": INTEGER, "s": STRING}}}, '[{"n": 1, "s": "3.10"}]'),
        ("3.10", None, '"3.10"'),
        ("[1]", None, '"[1]"'),
        ("true", {}, '"true"'),
        ("[1]", {}, "[1]"),
    ],
)
def test_text_between_tags_gets_its_type_from_the_schema(name, text, schema, expected):
    assert answer(name, written(name, text), schema) == ("", "", [("f", f'{{"v": {expected}}}')])


def test_only_a_format_that_writes_none_for_null_is_read_so():
    found = [answer(name, written(name, "None"), {"type": ["string", "null"]}) for name in ("qwen3_coder", "glm47")]
    assert [each.values[0][1]["v"] for each in found] == [None, "None"]


def test_a_unions_constant_says_which_of_its_objects_gives_the_types():
    def shape(kind, value):
        return {"type": "object", "properties": {"kind": {"const": kind}, "v": value}}

    layout = layout_of(NAMES["glm47"], [tool("f", {"oneOf": [shape("count", INTEGER), shape("label", STRING)]})])
    for kind, expected in ("count", 20), ("label", "20"):
        text = written("glm47", "20").replace("f<", f"f<arg_key>kind</arg_key><arg_value>{kind}</arg_value><", 1)
        assert read(layout, [text.encode()]).values == [("f", {"kind": kind, "v": expected})]


def test_a_schema_whose_unions_multiply_without_end_still_gives_a_call():
    schema = {"allOf": [{"anyOf": [{"minLength": at}, {"maxLength": at}]} for at in range(60)]}
    assert answer("glm47", written("glm47", "20"), schema) == one_call("20")


@each_format
def test_a_string_reaches_the_client_byte_for_byte(name):
    for text in "    return x\n", "\n\na\n\n", "", " ", "3.10", "null", "\\n \\d &amp; ' \" 🙂\r\n\t", "[1]":
        assert answer(name, written(name, text)) == one_call(text)


@each_format
def test_a_marker_inside_a_value_is_text(name):
    markers = set(re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\]\]>", written(name, "x"))) | {
        "<think>",
        "<|end|>",
        NAMES[name].end,
    }
    for marker in sorted(markers):
        for text in f"END = {marker}", f"{marker} and so on":
            assert answer(name, written(name, text)) == one_call(text)


@pytest.mark.parametrize("name", sorted(NAMES.keys() - {"gemma4", "function_gemma", "minimax_m3", "minicpm5"}))
def test_a_whole_call_inside_a_value_is_text(name):
    text = f"For example:\n{written(name, 'inner')}\nand so on."
    assert answer(name, written(name, text)) == one_call(text)


@pytest.mark.parametrize("name", sorted(name for name in NAMES if not NAMES[name].headers))
def test_a_marker_in_prose_is_text_and_a_call_after_it_is_still_a_call(name):
    start, end = NAMES[name].start, NAMES[name].end
    for prose in f"Calls open with `{start}` here.", f"{start} opens a call, and {end} closes it.", f"It is {start}":
        assert answer(name, prose) == ("", prose, [])
        assert answer(name, f"{prose}\n{written(name, 'x')}") == ("", f"{prose}\n", one_call("x")[2])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minimax_m2", "minicpm5"])
@pytest.mark.parametrize("types", ["array", ["string", "array"]])
def test_even_the_end_of_a_call_is_text_inside_a_json_string(name, types):
    value = [written(name, "|").partition("|")[2]]
    assert answer(name, written(name, json.dumps(value)), {"type": types}).values == [("f", {"v": value})]


def test_prose_with_a_marker_is_passed_on_as_it_comes():
    reader = Reader(layout_of(NAMES["qwen3_coder"], [tool("f", {})]))
    assert [reader.feed(piece).text for piece in (b"`<tool_call>", b"`", b" here")] == ["`", "<tool_call>`", " here"]


@each_format
def test_any_declared_name_can_be_called(name):
    for function in (
        "docs:get",
        "a.b-c/d",
        "get weather",
        "天気",
        "f(x)",
        "a<b>",
        'say "x"',
        "a{b}",
        "a[0]",
        "a&b",
        "a:1",
    ):
        assert answer(name, written(name, "x", function), function=function) == one_call("x", function)


@each_format
def test_a_call_to_an_undeclared_function_is_passed_on_for_the_client_to_refuse(name):
    assert answer(name, written(name, "3.10", "g")) == one_call("3.10", "g")


QWEN_G = "<function=g>\n<parameter=v>\nb\n</parameter>\n</function>\n"
A, BOTH = [("f", '{"v": "a"}')], [("f", '{"v": "a"}'), ("g", '{"v": "b"}')]
JSON_A, JSON_B = '{"name": "f", "arguments": {"v": "a"}}', '{"name": "g", "arguments": {"v": "b"}}'


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen3_coder", written("qwen3_coder", "a").replace("</tool_call>", f"{QWEN_G}</tool_call>"), BOTH),
        ("qwen3_coder", written("qwen3_coder", "a").removesuffix("</tool_call>"), A),
        ("qwen3_coder", "<tool_call><function=f\n<parameter=v>a</parameter></function></tool_call>", A),
        ("qwen3_coder", f"<tool_call>{JSON_A}</tool_call>", A),
        ("json_tools", f"<tool_call>{JSON_A}\n{JSON_B}</tool_call>", BOTH),
        ("json_tools", f"<tool_call>[{JSON_A}, {JSON_B}]</tool_call>", BOTH),
        ("json_tools", f'<tool_call>{{"type": "function", "function": {JSON_A}}}</tool_call>', A),
        ("json_tools", r'<tool_call>{"name": "f", "arguments": "{\"v\": \"a\"}"}', A),
        ("json_tools", '<tool_call>{"name": "f"}</tool_call>', [("f", "{}")]),
        ("json_tools", '<tool_call>{"name": "f", "arguments": {"v": "a", "v": "b"}}', [("f", '{"v": "a", "v": "b"}')]),
        ("json_tools", '<tool_call>{"name": "f", "arguments": {"v": "\\d\n"}}', [("f", r'{"v": "\\d\n"}')]),
        ("json_tools", r'<tool_call>{"name": "f", "arguments": {"v": "\ud83d"}}', [("f", r'{"v": "\ud83d"}')]),
        ("mistral", f"[TOOL_CALLS] [{JSON_A}, {JSON_B}]", BOTH),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"v": "a"}[TOOL_CALLS]g[ARGS]{"v": "b"}', BOTH),
        ("gemma4", '<|tool_call>call:f{v:<|"|>a<|"|>}call:g{"v": "b"}<tool_call|>', BOTH),
        ("gemma4", "<|tool_call>f{v:a}<tool_call|>", A),
        ("glm47", '<tool_call>f\n{"v": "a"}</tool_call>', A),
        ("glm47", '<tool_call>f v="a"</tool_call>', A),
        ("pythonic", "<|tool_call_start|>[f(v='''a''',), g(v=r'b')]<|tool_call_end|>", BOTH),
        ("pythonic", "<|tool_call_start|>[f(v='it's')]<|tool_call_end|>", [("f", '{"v": "it\'s"}')]),
        ("minimax_m2", written("minimax_m2", "a").replace('"f"', "f").replace('"v"', "'v'"), A),
        ("minicpm5", '<function name="f">\n<param name="v">a</param>\n</function>', A),
        (
            "minimax_m3",
            written("minimax_m3", "~<n>~<item>a~</item>~<item>b~</item>~</n>".replace("~", "]<]minimax[>[")),
            [("f", '{"v": {"n": ["a", "b"]}}')],
        ),
        (
            "kimi_k3",
            '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|><|open|>json type="object"<|sep|>{"v": "a"}'
            "<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
            A,
        ),
    ],
)
def test_the_other_ways_in_which_models_write_calls_are_read(name, text, calls):
    assert answer(name, text) == ("", "", calls)


@pytest.mark.parametrize(
    "number", ["3.10", "0.1000000000000000055511151231257827", "-0", "1E+400", "9" * 5000], ids=len
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json_tools", '<tool_call>{"name": "f", "arguments": {"v": [N]}}</tool_call>'),
        ("harmony", '<|channel|>commentary to=functions.f<|message|>{"v": [N]}'),
        ("pythonic", "<|tool_call_start|>[f(v=[N])]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:f{v:[N]}<tool_call|>"),
        ("qwen3_coder", written("qwen3_coder", "[N]")),
        ("deepseek_v4", written("deepseek_v4", "[N]").replace("true", "false")),
    ],
    ids=lambda text: text[:12],
)
def test_a_number_loses_no_digit(name, text, number):
    assert answer(name, text.replace("[N]", f"[{number}]"), {"type": "array"}).calls == [("f", f'{{"v": [{number}]}}')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json_tools", '<tool_call>{"arguments": 3}</tool_call>'),
        ("json_tools", '<tool_call>{"name": "f", "v": "outside its arguments"}</tool_call>'),
        ("json_tools", '<tool_call>{"name": "f", "arguments": {"v": NaN}}</tool_call>'),
        ("json_tools", f"<tool_call>{JSON_A} and more</tool_call>"),
        ("json_tools", '<tool_call>{"name": "f", "arguments": {"v": ' + "[" * 2000),
        ("qwen3_coder", written("qwen3_coder", "a").replace("</function>", "") + written("qwen3_coder", "b")),
        ("qwen3_coder", written("qwen3_coder", written("qwen3_coder", "cut short") + "|").split("|")[0]),
        ("glm47", written("glm47", "there may be more arguments").removesuffix("</tool_call>")),
        ("glm47", "<tool_call>name</tool_call>"),
        ("pythonic", "<|tool_call_start|>[f('by position')]<|tool_call_end|>"),
        ("harmony", '<|channel|>commentary to=functions.f<|message|>{"v": "cut sh'),
        ("harmony", "No header at all."),
    ],
    ids=lambda text: text[:40],
)
def test_what_cannot_be_parsed_comes_back_whole_as_text(name, text):
    assert answer(name, text) == ("", text, [])


def test_a_call_inside_reasoning_counts_unless_the_reasoning_goes_on():
    call = written("qwen3_coder", "a")
    assert answer("qwen3_coder", f"<think>So.{call}\n{call}") == ("So.", "", A * 2)
    assert answer("qwen3_coder", f"<think>So.{call}\n</think>") == ("So.", "", A)
    assert answer("qwen3_coder", f"<think>Say {call}\nYes.</think>{call}") == (f"Say {call}\nYes.", "", A)
    assert answer("qwen3_coder", "<think>Use <tool_call> here.</think>No.") == ("Use <tool_call> here.", "No.", [])


def test_the_id_that_a_model_gives_its_call_is_kept():
    reader = Reader(layout_of(NAMES["kimi_k2"], [tool("f", {})]))
    assert [call["id"] for call in reader.feed(written("kimi_k2", "a").encode()).calls] == ["functions.f:0"]


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder", "glm47", "gemma4", "pythonic", "minimax_m3"])
def test_ten_times_the_text_is_ten_times_the_work(name, monkeypatch):
    """Work is the calls of Python's and C's functions, and the characters that are copied or searched at each step."""
    work, add = [0], cursor.Cursor.add

    def counted_add(self, piece, last=False):
        add(self, piece, last)
        work[0] += len(self._text)

    def count(frame, event, argument):
        work[0] += 1

    def work_for(text):
        data, work[0] = text.encode(), 0
        sys.setprofile(count)
        try:
            read(layout_of(NAMES[name], [tool("f", {})]), [data[at : at + 8] for at in range(0, len(data), 8)])
        finally:
            sys.setprofile(None)
        return work[0]

    monkeypatch.setattr(cursor.Cursor, "add", counted_add)
    head, tail = written(name, "|x|").split("|x|")
    for before, repeated in (head, "some code\n"), (head, tail[:14] + " x"), (head + tail[:14], " " * 30), ("", head):
        small, large = (work_for(before + repeated * (size // len(repeated)) + tail) for size in (4000, 40_000))
        assert large < 11 * small


ESCAPE_NOTHING = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}
BITS = [*" \n\t\"'\\{}[](),:=<>&", "a", "é🙂", "3.10", "007", "null", "None", "true", "\\n", "    ", "\r\n", "&lt;"]


def test_each_real_template_is_known_by_its_format():
    assert {template: formats.detect(source(template)).name for template in FAMILY_OF} == FAMILY_OF
    assert len(CALLING) > 60


@pytest.mark.parametrize(
    ("template", "tokens", "declared", "expected"),
    [
        ("<|START_ACTION|>", (), None, "cohere2_moe"),
        ("<start_function_call>", (), None, "function_gemma"),
        ("<tool_call> tool_call.name", (), "laguna", "glm47"),
        ("<tool_call> tool_call.name", (), "unheard_of", "json_tools"),
        ("", ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"), None, "kimi_k3"),
        ("", ("<|tool_call_start|>", "<|tool_call_end|>"), None, "pythonic"),
        ("", formats.harmony.TOKENS, None, "harmony"),
    ],
)
def test_a_format_is_also_known_by_tokens_or_by_its_declared_name(template, tokens, declared, expected):
    assert formats.detect(template, tokens, declared).name == expected


@pytest.mark.parametrize("folder", ["mlx_lm/tool_parsers", "mlx_vlm/tools/parsers"])
def test_a_request_can_name_each_of_the_libraries_parsers(folder):
    path = importlib.metadata.distribution(folder.split("/")[0]).locate_file(folder)
    names, markup = [module.name for module in pkgutil.iter_modules([str(path)])], Markup.of_model("", ())
    assert len(names) > 10
    for name in names:
        calls = markup.overridden(name, None, None).calls
        assert read(layout_of(calls, [tool("f", {})]), [written(name, "a").encode()]).calls == A
    with pytest.raises(WorkerError, match=r"one of atem, .*qwen3_coder"):
        markup.overridden("os.path", None, None)


def test_the_formats_take_only_the_standard_library():
    imported = {name for file in Path(formats.__file__).parent.glob("*.py") for name in imports_in(file)}
    assert {name.split(".")[0] for name in imported if not name.startswith(formats.__name__)} <= sys.stdlib_module_names


def any_value(chance, bits, depth=0):
    """A value and a schema for it, which may stand behind a union or a reference."""
    kind = chance.choice(["string"] * 4 + ["integer", "number", "boolean", "null"] + ["array", "object"] * (depth < 2))
    schema = {"type": kind}
    if kind == "object":
        value, schema = any_object(chance, bits, depth + 1)
    elif kind == "array":
        items = [any_value(chance, bits, depth + 1) for _ in range(chance.randrange(3))]
        value, schema = [item for item, _ in items], schema | {"prefixItems": [each for _, each in items]}
    else:
        text = "".join(chance.choices(bits, k=chance.randrange(6)))
        numbers = {
            "integer": chance.randint(-(10**25), 10**25),
            "number": chance.random() * 10 ** chance.randint(-9, 20),
        }
        value = {"string": text, "boolean": chance.random() < 0.5, "null": None, **numbers}[kind]
    nullable = [] if value in ("null", "None") else [{"anyOf": [schema, NULL]}]
    referred = [{"$ref": "#/$defs/a~1b"}] * (kind == "integer")
    return value, chance.choice([schema, {"allOf": [schema]}, *nullable, *referred])


def any_object(chance, bits, depth=0):
    keys = chance.sample(["a", "B", "file path", "x-y", "größe", "a:b", "from", "$top"], chance.randrange(4))
    members = {key: any_value(chance, bits, depth) for key in keys}
    schema = {"type": "object", "properties": {key: schema for key, (_, schema) in members.items()}}
    return {key: value for key, (value, _) in members.items()}, schema


def any_turn(template, chance):
    """Calls, their tools, and the text that a model with this template writes for them."""
    name = FAMILY_OF[template]
    # With structure straight after it, a marker in a format that escapes nothing is structure.
    bits = BITS + [f"{marker}." for marker in re.findall(r"<[^<>]*>|\[[A-Z_]+\]", written(name, "x"))]
    if template.startswith("muse_spark"):  # its template spoils the special tokens in a value
        bits = [bit for bit in bits if "<|" not in bit]
    if template in ESCAPE_NOTHING:
        bits = [f".{bit}." if bit in "\"'" else bit for bit in bits if "\\" not in bit]
    functions = chance.sample(
        ["f", "docs:get", "a.b-c", "get weather"], 1 if name == "harmony" else chance.randint(1, 3)
    )
    made = {function: any_object(chance, bits) for function in functions}
    calls = [(function, arguments) for function, (arguments, _) in made.items()]
    tools = [tool(function, schema | {"$defs": DEFINITIONS}) for function, (_, schema) in made.items()]
    return calls, tools, rendered(template, calls)


@pytest.mark.parametrize("template", CALLING)
def test_any_call_that_a_real_template_renders_is_read_back_however_it_is_cut(template):
    chance = random.Random(template)
    for _ in range(25):
        calls, tools, text = any_turn(template, chance)
        found = read(layout_of(NAMES[FAMILY_OF[template]], tools), cut_up(text, chance))
        assert (found.reasoning, found.text) == ("", ""), text
        assert json.dumps(found.values, sort_keys=True) == json.dumps(calls, sort_keys=True), text


def scrambled(text, chance):
    pieces = re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL)
    for _ in range(chance.randrange(4)):
        at, other = chance.randrange(len(pieces)), chance.choice(pieces)
        pieces[at] = chance.choice(["", other, other + pieces[at], pieces[at][:-1], chance.choice(BITS)])
    text = "".join(pieces)
    return text[: chance.choice([len(text), chance.randint(0, len(text))])]


@each_format
def test_a_cut_or_scrambled_call_raises_nothing_and_loses_no_text(name):
    chance, calling = random.Random(name), NAMES[name]
    templates = [template for template in CALLING if FAMILY_OF[template] == name]
    outcomes = set()
    for _ in range(200):
        tools, text = [tool("f", {})], written(name, "".join(chance.choices(BITS, k=4))) * chance.randint(1, 2)
        if templates:
            _, tools, text = any_turn(chance.choice(templates), chance)
        # Words that no format has are put into the values, and each must come out somewhere.
        counter = iter(range(1000))
        text = scrambled(re.sub("é🙂|3.10|007", lambda _, counter=counter: f"ж{next(counter)}ж", text), chance)
        layout = layout_of(calling, tools)
        found = read(layout, cut_up(text, chance))
        assert found == read(layout, [text.encode()]), text
        outcomes.add(bool(found.values))
        if not calling.headers:
            assert found.calls or found.text == text.removeprefix(" "), text
        if not calling.headers or all(
            text.count(end) == written(name, "").count(end) == 1 for end in calling.headers.ends[:1]
        ):
            body = text.split(calling.headers.ends[0])[-1] if calling.headers else text
            assert all(word in str(found) for word in re.findall(r"ж\d+ж", body)), text
    assert outcomes == {True, False}
