import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.contract.options import CHAT_FIELDS, COMPLETION_FIELDS, ChatOptions
from workers.runtime.errors import WorkerError
from workers.text.chat.reader import StopScanner
from workers.text.chat.request import ChatRequest, TextRequest, read_chat
from workers.text.checkpoint import context_tokens


@settings(derandomize=True, database=None)
@given(st.lists(st.text("ab", max_size=4)), st.text("ab", min_size=1, max_size=4))
def test_text_is_cut_at_the_stop_sequence_however_it_arrives(pieces, stop):
    scanner = StopScanner([stop])
    assert "".join(map(scanner.feed, pieces)) + scanner.flush() == "".join(pieces).partition(stop)[0]
    assert (scanner.matched == stop) == (stop in "".join(pieces))


def test_position_scaling_lengthens_the_context_once():
    yarn = {"factor": 4.0, "original_max_position_embeddings": 32768}
    assert context_tokens({"max_position_embeddings": 32768, "rope_scaling": yarn}) == 131072
    assert context_tokens({"max_position_embeddings": 131072, "rope_scaling": yarn}) == 131072
    assert context_tokens({"model_type": "mamba"}) is None


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("messages", {"messages": [{"role": "user"}] * 50_001}),
        ("content", {"messages": [{"role": "user", "content": [{"type": "text"}] * 1000}] * 101}),
        ("documents", {"chat_template_kwargs": {"documents": [{}] * 1025}}),
    ],
    ids=["messages", "content", "documents"],
)
def test_too_many_items_are_refused_by_their_count(name, fields):
    with pytest.raises(WorkerError, match=f"items of `{name}`"):
        read_chat({"messages": [{"role": "user"}], **fields})


def test_the_fields_that_the_router_is_told_of_are_those_that_the_worker_reads():
    assert ChatRequest.model_fields.keys() == CHAT_FIELDS
    assert TextRequest.model_fields.keys() | {"top_logprobs"} == COMPLETION_FIELDS


@pytest.mark.parametrize(("given", "size"), [("auto", None), ("Auto", None), (None, None), ("2MB", 2_000_000), (0, 0)])
def test_the_prompt_cache_has_a_size_or_takes_what_is_free(given, size):
    assert ChatOptions.read({"prompt_cache_bytes": given}, "chat").prompt_cache_bytes == size
