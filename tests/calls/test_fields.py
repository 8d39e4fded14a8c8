"""Finding `model` and splicing fields in, checked against parsers that share no code with the router's."""

import asyncio
import json
from urllib.parse import parse_qsl, urlencode

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from python_multipart import FormParser

from router.calls import json_body
from router.calls.body import BLOCK_BYTES, Body, Spool, apply_splices
from router.calls.fields import MOST_PARTS, MultipartFields, UrlEncodedFields
from router.calls.json_body import read_json
from router.errors import ApiError

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

NAMES = st.sampled_from(["model", "voice", "speed", "Model", "models", "é", "file"])
TEXT = st.text(st.sampled_from('ab "\\{}[],:&=+%\r\n-é日😀'), max_size=12)
WORD = TEXT.filter(bool)
DEFAULTS = st.dictionaries(st.sampled_from(["voice", "speed", "é", "new"]), WORD | st.none(), max_size=3)
OVERRIDES = st.just({}) | st.fixed_dictionaries({"model": WORD})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | TEXT, inner, max_size=3),
    max_leaves=6,
)


def through(raw, read, overrides, defaults, on_disk):
    """The model that the router finds in a body, and the bytes that it would send on."""

    async def run():
        spool = Spool()
        body = Body(spool, 10**9)
        body.append(raw)
        try:
            if on_disk:
                await body.flush()
            fields = await read(body)
            data, size = body.payload(fields.splices(overrides, defaults))
            sent = data if isinstance(data, bytes) else b"".join([block async for block in data])
        finally:
            body.close()
        assert (size, spool.memory_bytes, spool.disk_bytes) == (len(sent), 0, 0)
        return fields.values.get("model"), sent

    return asyncio.run(run())


def fields_of(raw):
    return asyncio.run(read_json(in_memory(raw))).spans()


def in_memory(raw):
    body = Body(Spool(), 10**9)
    body.append(raw)
    return body


def edited(pairs, overrides, defaults, blank):
    """The pairs that a worker should see: those sent, in their order, and those added."""
    filled = {name for name, value in pairs if value != blank}
    changes = {name: value for name, value in defaults.items() if name not in filled and value is not None}
    changes |= overrides
    kept = [(name, changes.get(name, value)) for name, value in pairs]
    return kept, [(name, value) for name, value in changes.items() if name not in dict(pairs)]


@st.composite
def json_objects(draw):
    def space():
        return draw(st.text(" \t\r\n", max_size=2))

    members = []
    for name, value in draw(st.lists(st.tuples(NAMES | TEXT, VALUES), max_size=6)):
        key = json.dumps(name, ensure_ascii=draw(st.booleans()))
        if name.isalpha() and draw(st.booleans()):
            key = '"' + "".join(f"\\u{ord(letter):04x}" for letter in name) + '"'
        text = json.dumps(value, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from([None, 1])))
        members.append(f"{space()}{key}{space()}:{space()}{text}{space()}")
    return f"{space()}{{{','.join(members) or space()}}}{space()}".encode()


def named(raw):
    model = json.loads(raw).get("model")
    return None if model == "" else model


def json_pairs(raw):
    return json.loads(raw, object_pairs_hook=list)


@settings(seeded, max_examples=100)
@given(json_objects(), OVERRIDES, DEFAULTS, st.booleans())
def test_json_keeps_every_field_but_the_name_and_the_defaults(raw, overrides, defaults, on_disk):
    model, sent = through(raw, read_json, overrides, defaults, on_disk)
    kept, added = edited(json_pairs(raw), overrides, defaults, blank=None)
    assert model == named(raw)
    assert json_pairs(sent) == kept + added
    if kept + added == json_pairs(raw):
        assert sent == raw or overrides


@settings(seeded, max_examples=8)
@given(json_objects(), OVERRIDES, DEFAULTS)
def test_a_large_json_body_is_edited_just_as_a_small_one(raw, overrides, defaults):
    padding = json.dumps("é" * BLOCK_BYTES, ensure_ascii=False).encode() + (b"," if json.loads(raw) else b"")
    raw = raw.replace(b"{", b'{"padding":' + padding, 1)
    model, sent = through(raw, read_json, overrides, defaults, on_disk=True)
    kept, added = edited(json_pairs(raw), overrides, defaults, blank=None)
    assert model == named(raw)
    assert json_pairs(sent) == kept + added


def test_numbers_and_escapes_around_an_edit_keep_their_spelling():
    raw = b'{ "seed":123456789012345678901234567890,"t":1.10E0, "model" : "a" ,"cut":"\\ud83d\\/"}\n'
    assert through(raw, read_json, {"model": "b"}, {}, False) == ("a", raw.replace(b'"a"', b'"b"'))


@settings(seeded, max_examples=100)
@given(json_objects(), st.data())
def test_damaged_json_is_refused_exactly_when_python_refuses_it(raw, data):
    at = data.draw(st.integers(raw.index(b"{") + 1, len(raw)))
    raw = raw[:at] + data.draw(st.sampled_from([b"", b'"', b"}", b",", b"\\", b"\xff", b"\0"])) + raw[at + 1 :]
    try:
        expected = json.loads(raw.decode())
    except ValueError:
        with pytest.raises(ApiError, match="not usable JSON"):
            fields_of(raw)
    else:
        assert {span.name for span in fields_of(raw)} == expected.keys()


@settings(seeded, max_examples=200)
@given(json_objects(), st.integers(1, 9), st.booleans(), st.data())
def test_an_object_read_in_pieces_has_the_outline_of_the_whole_or_is_refused_like_it(raw, step, damaged, data):
    if damaged:
        at = data.draw(st.integers(raw.index(b"{") + 1, len(raw)))
        noise = data.draw(st.sampled_from([b"", b'"', b"}", b"]", b"[", b",", b"[,", b":", b"\\", b"\xff", b"},{"]))
        raw = raw[:at] + noise + raw[at + data.draw(st.integers(0, 1)) :]
    try:
        json.loads(raw.decode())
    except ValueError:
        with pytest.raises(ValueError, match="byte"):
            in_pieces(raw, step)
    else:
        assert in_pieces(raw, step) == json_body.outline(raw)


def in_pieces(raw, step):
    scan = json_body.Scan()
    for start in range(0, len(raw), step):
        scan.feed(raw[start : start + step])
    scan.finish()
    return scan.spans


@pytest.mark.parametrize("unit", ["é", "😀", '"', "\\", '\\"', ",", "}]", "\n", "\ud83d"], ids=ascii)
@pytest.mark.parametrize("shift", range(7))
def test_a_long_string_may_be_cut_in_any_character_or_escape(unit, shift):
    text = json.dumps("x" * shift + unit * 40_000, ensure_ascii=shift % 2 == 0 or unit == "\ud83d")
    raw = f'{{"a": [{{"b": {text}}}], "c": {text}, "model": null}}'.encode()
    assert in_pieces(raw, 33_001) == json_body.outline(raw)


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)


@settings(seeded, max_examples=100)
@given(st.integers(json_body.DEEPEST - 6, json_body.DEEPEST + 2), VALUES, TEXT, st.randoms(use_true_random=True))
def test_depth_counts_brackets_outside_strings_only(levels, value, noise, random):
    for _ in range(levels):
        value = random.choice([[noise, value, []], {noise: value}, [value, noise + "[["]])
    document = {"deep": value}
    raw = json.dumps(document).encode()
    if depth_of(document) > json_body.DEEPEST:
        with pytest.raises(ApiError, match="levels deep"):
            fields_of(raw)
    else:
        assert [span.name for span in fields_of(raw)] == ["deep"]


BOUNDARY = "xYz-1"
NEAR_BOUNDARIES = [b"\r\n", b"--", b"\r\n--xYz", b"\r\n--xYz-1x", b"x--xYz-1\r\n", b"\r\n\r\n", b"\0\xff"]
FILES = st.lists(st.sampled_from([*NEAR_BOUNDARIES, b'Content-Disposition: form-data; name="model"']), max_size=6)
PARTS = st.lists(st.tuples(NAMES, TEXT.map(str.encode)) | st.tuples(st.just("upload"), FILES.map(b"".join)), max_size=6)
DISPOSITIONS = [
    'Content-Disposition: form-data; name="{}"',
    "content-disposition:form-data;name={}",
    'Content-Type: text/plain\r\nContent-Disposition: form-data; name="{}"',
]
FILE_DISPOSITION = 'Content-Disposition: form-data; filename="a; name=model"; name="{}"'


def multipart(parts, disposition=DISPOSITIONS[0]):
    heads = [(FILE_DISPOSITION if name == "upload" else disposition).format(name) for name, _ in parts]
    blocks = [
        f"--{BOUNDARY}\r\n{head}\r\n\r\n".encode() + data + b"\r\n"
        for head, (_, data) in zip(heads, parts, strict=True)
    ]
    return b"".join(blocks) + f"--{BOUNDARY}--\r\n".encode()


async def read_multipart(body):
    return MultipartFields(body, f'multipart/form-data; boundary="{BOUNDARY}"')


def multipart_pairs(raw):
    pairs = []
    parser = FormParser(
        "multipart/form-data",
        lambda field: pairs.append((field.field_name.decode(), field.value or b"")),
        lambda file: pairs.append((file.field_name.decode(), file.file_object.getvalue())),
        boundary=BOUNDARY,
        config={"MAX_MEMORY_FILE_SIZE": 10**8},
    )
    parser.write(raw)
    parser.finalize()
    return pairs


def as_bytes(fields):
    return {name: value and value.encode() for name, value in fields.items()}


@settings(seeded, max_examples=100)
@given(PARTS.filter(bool), st.sampled_from(DISPOSITIONS), OVERRIDES, DEFAULTS, st.booleans())
def test_multipart_keeps_every_part_but_the_name_and_the_defaults(parts, disposition, overrides, defaults, on_disk):
    raw = multipart(parts, disposition)
    model, sent = through(raw, read_multipart, overrides, defaults, on_disk)
    kept, added = edited(parts, as_bytes(overrides), as_bytes(defaults), blank=b"")
    assert model == {name: data.decode() for name, data in parts if name == "model" and data}.get("model")
    assert multipart_pairs(sent) == added + kept
    assert sent == raw or overrides or defaults


# Where the search of a file, and the sending of it, go from one block to the next.
@pytest.mark.parametrize("edge", [4096, 5 * 4096, 341 * 4096, BLOCK_BYTES])
def test_a_boundary_is_found_wherever_it_falls_across_a_block_edge(edge):
    for size in range(edge - 16, edge + 4):
        parts = [("upload", b"\r" * size), ("model", b"a")]
        model, sent = through(multipart(parts), read_multipart, {"model": "bb"}, {}, on_disk=True)
        assert (model, sent) == ("a", multipart([parts[0], ("model", b"bb")]))


def test_a_preamble_and_an_epilogue_are_kept():
    raw = b"preamble\r\n" + multipart([("model", b"a")]) + b"epilogue"
    expected = b"preamble\r\n" + multipart([("voice", b"v"), ("model", b"a")]) + b"epilogue"
    assert through(raw, read_multipart, {}, {"voice": "v"}, False) == ("a", expected)


def test_a_default_never_runs_into_the_boundary_after_a_part_with_no_body():
    raw = multipart([("voice", b""), ("model", b"a")]).replace(b"\r\n\r\n\r\n", b"\r\n\r\n")
    _, sent = through(raw, read_multipart, {}, {"voice": "v"}, False)
    assert multipart_pairs(sent) == [("voice", b"v"), ("model", b"a")]


def test_a_list_default_becomes_repeated_fields_unless_the_client_sent_one():
    defaults = {"grain": ["word", "segment"], "stream": True}
    _, sent = through(multipart([("model", b"a")]), read_multipart, {}, defaults, False)
    assert multipart_pairs(sent)[:3] == [("grain[]", b"word"), ("grain[]", b"segment"), ("stream", b"true")]
    raw = multipart([("grain[]", b"word"), ("stream", b"false")])
    assert through(raw, read_multipart, {}, defaults, False) == (None, raw)


@settings(seeded, max_examples=100)
@given(PARTS, st.data())
def test_a_multipart_body_cut_short_is_refused(parts, data):
    raw = multipart(parts)
    with pytest.raises(ApiError, match="form can't be read"):
        through(raw[: data.draw(st.integers(0, len(raw) - 3))], read_multipart, {}, {}, False)


def test_a_form_may_have_as_many_parts_as_the_limit_and_no_more():
    parts = [("model", b"a")] * MOST_PARTS
    assert through(multipart(parts), read_multipart, {}, {}, False)[0] == "a"
    with pytest.raises(ApiError, match="more than 1000 parts"):
        through(multipart([*parts, ("voice", b"v")]), read_multipart, {}, {}, False)


@settings(seeded, max_examples=100)
@given(st.lists(st.tuples(NAMES | WORD, TEXT), max_size=6), st.booleans(), OVERRIDES, DEFAULTS)
def test_a_query_or_url_encoded_form_keeps_every_other_pair(pairs, odd_spelling, overrides, defaults):
    text = urlencode(pairs)
    raw = (text.replace("model", "%6dode%6C").replace("+", "%20").replace("&", "&&") if odd_spelling else text).encode()
    fields = UrlEncodedFields(raw)
    sent = apply_splices(raw, fields.splices(overrides, defaults))
    kept, added = edited(pairs, overrides, defaults, blank="")
    assert fields.values.get("model") == dict(parse_qsl(raw.decode())).get("model")
    assert parse_qsl(sent.decode(), keep_blank_values=True) == kept + added
