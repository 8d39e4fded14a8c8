"""Where long text and long recordings are cut."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.audio.clients import RATE
from workers.audio import recordings
from workers.audio.tts.passages import cut, spoken_length, with_speaker


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("It rains. We stay in. Then we all go out for a walk.", "It rains. We stay in."),
        ("It rains. Dr. J. Smith pays $2. 50 is a lot more than that.", "It rains."),
        ('He said, "Stop." Then he went out for a very long walk.', 'He said, "Stop."'),
        ("One line\r\nand then another line that goes on and on", "One line"),
        ("When the rain has stopped, we will all go out for a walk", "When the rain has stopped,"),
        ("no stops at all in this very long run of plain words", "no stops at all in this very long run of"),
        ("今天天气很好。我们一起去公园散步吧。", "今天天气很好。"),
        ("x" * 50, "x" * 40),
    ],
)
def test_text_is_cut_at_a_sentence_or_else_the_best_place_there_is(text, start):
    assert cut(text, 40)[0] == start


@settings(derandomize=True, database=None)
@given(st.text(st.sampled_from('aB1 .,!\n好。"')).map(str.strip), st.integers(5, 40))
def test_passages_keep_to_their_length_and_lose_nothing(text, most):
    spoken, rest = "", text
    while rest:
        start, rest = cut(rest, most)
        assert 0 < spoken_length(start) <= most + 3
        spoken += start
    assert "".join(spoken.split()) == "".join(text.split())


def test_a_passage_of_a_dialogue_starts_with_whoever_was_speaking():
    assert with_speaker("And more.", "[S1] Hello. [S2] Hi.") == "[S2] And more."
    assert with_speaker("[S1] Yes.", "[S2] Hi.") == "[S1] Yes."
    assert with_speaker("And more.", "Hello.") == "And more."


def test_a_recording_is_cut_in_a_pause_and_leaves_no_scrap(tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, int(30.1 * RATE), "<i2")
    samples[27 * RATE : int(27.4 * RATE)] = samples[int(29.5 * RATE) :] = 0
    with recordings.recorded(samples.tobytes(), RATE, tmp_path) as recording:
        first = recording.piece(0, 30)
        assert 27 < len(first) / RATE < 27.4
        assert len(first) + len(recording.piece(len(first), 30)) == len(samples)
