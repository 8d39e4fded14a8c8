import json
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.runtime.errors import WorkerError
from workers.runtime.payloads import Body, parse_object


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\U0001f600", "\\", "ud83d", "é", '"'])).map("".join))
def test_half_a_surrogate_pair_becomes_the_replacement_character_and_nothing_else_changes(text):
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(bytearray(json.dumps({"text": text}).encode())) == {"text": mended}


@pytest.mark.parametrize("raw", [b"", b"[]", b'{"a": NaN}', b'{"a": "\xff"}', b'{"a": "\\ud83d"'])
def test_anything_but_an_object_is_refused(raw):
    with pytest.raises(WorkerError, match="Send a JSON object"):
        parse_object(bytearray(raw))


def received(folder, raw, size):
    with closing(Body(folder)) as body:
        for start in range(0, len(raw), size):
            body.add(raw[start : start + size])
    return body


@settings(derandomize=True, database=None)
@given(st.lists(st.text('{}[],:"\\a')), st.integers(1, 9))
def test_marks_inside_strings_cost_no_more_than_letters_however_the_body_is_cut(texts, size):
    raw = json.dumps({"texts": texts}).encode()
    plain = json.dumps({"texts": ["a" * (len(json.dumps(text)) - 2) for text in texts]}).encode()
    assert received("", raw, size).parsing_bytes == received("", plain, len(plain)).parsing_bytes


@pytest.mark.parametrize(
    "item", ["{}", "[]", "[[0]]", '{"a":{}}', "1000", "0.5", '"ab"', '"\U0001f600' + "a" * 99 + '"']
)
def test_the_estimate_covers_the_objects_that_a_body_becomes(tmp_path, item):
    raw = ('{"items":[' + ",".join([item] * 10_000) + "]}").encode()
    tracemalloc.start()
    parsed = parse_object(bytearray(raw))
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(parsed["items"]) == 10_000
    assert kept_bytes + 2 * len(raw) < received(tmp_path, raw, 4096).parsing_bytes < 6 * kept_bytes
