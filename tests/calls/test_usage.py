import gzip
import json

import pytest

from router.calls.usage import AnswerEnds
from router.journal import Usage

PAD = "x" * 200_000
CHAT = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 6}}
RESPONSES = {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 6}}
DECOY = 'He wrote "usage": {"prompt_tokens": 1000}'


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


ANSWERS = {
    "chat": json.dumps({"choices": [PAD, DECOY], "usage": CHAT}, indent=1),
    "usage first": json.dumps({"usage": CHAT, "data": [PAD, DECOY]}),
    "chat's stream": stream({"choices": [PAD], "usage": None}, {"usage": CHAT}) + "data: [DONE]\n\n",
    "Responses": stream({"response": {"usage": None, "error": None}}, {"response": {"a": PAD, "usage": RESPONSES}}),
    "Messages": stream(
        {"message": {"usage": {"input_tokens": 3, "cache_read_input_tokens": 6, "output_tokens": 1}}},
        {"delta": PAD},
        {"usage": {"output_tokens": 4}},
    ),
    "llama-server": stream({"choices": [PAD]}, {"timings": {"cache_n": 6, "prompt_n": 3, "predicted_n": 4}}),
    "Ollama": json.dumps({"response": PAD, "prompt_eval_count": 9, "prompt_eval_cached_count": 6, "eval_count": 4}),
}


def read(data, piece_bytes=1000, encoding=""):
    ends = AnswerEnds(encoding)
    for start in range(0, len(data), piece_bytes):
        ends.add(data[start : start + piece_bytes])
    return ends.read()


@pytest.mark.parametrize("name", ANSWERS)
def test_usage_is_found_in_each_protocol_however_the_answer_is_cut_or_packed(name):
    data = ANSWERS[name].encode()
    assert read(data, 7) == read(data, 10**6) == read(gzip.compress(data), encoding="gzip") == (Usage(9, 6, 4), None)


@pytest.mark.parametrize(
    "usage", ['{"prompt_tokens": -1}', '{"prompt_tokens": "9"}', '{"total_tokens": NaN}', "{", "[]"]
)
def test_usage_that_makes_no_sense_counts_nothing(usage):
    assert read(f'{{"usage": {usage}}}'.encode()) == (None, None)


def test_seconds_of_audio_and_an_errors_code_are_found():
    assert read(b'{"text": "", "usage": {"type": "duration", "seconds": 4}}')[0] == Usage(audio_seconds=4)
    assert read(b'{"error": {"message": "", "code": 400, "type": "too_long"}}') == (None, "too_long")
    assert read(b'{"error": {"message": "", "code": "a\\nb"}}') == (None, "worker_error")
