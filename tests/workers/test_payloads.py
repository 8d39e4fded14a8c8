import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.runtime.errors import WorkerError
from workers.runtime.payloads import parse_object


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\U0001f600", "\\", "ud83d", "é", '"'])).map("".join))
def test_half_a_surrogate_pair_becomes_the_replacement_character_and_nothing_else_changes(text):
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(json.dumps({"text": text})) == {"text": mended}


@pytest.mark.parametrize("raw", [b"", b"[]", b'{"a": NaN}', b'{"a": "\xff"}', b'{"a": "\\ud83d"'])
def test_anything_but_an_object_is_refused(raw):
    with pytest.raises(WorkerError, match="Send a JSON object"):
        parse_object(raw)
