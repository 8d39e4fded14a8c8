import random

import pytest

from router.dialects.wyoming.sentences import LONGEST_SENTENCE, Sentences
from router.dialects.wyoming.session import LONGEST_TEXT

TEXTS = [
    ["It is 21.5 degrees.", "Dr. Who is at the door!", "Shall I open it?"],
    ['She said "no."', "Then J. R. left, e.g. by bus.", "Done"],
    [
        "Heute ist der 3. Oktober, ca. 20 Grad.",
        "Sra. García kommt am 24. Mai.",
        "See Fig. 3, or don't.",
        "Привет.",
        "Пока",
    ],
    ["今天天气很好。", "「要出门吗？」", "好"],  # noqa: RUF001
]


def split(fragments):
    sentences = Sentences()
    return [each for fragment in fragments for each in sentences.feed(fragment)] + sentences.finish()


@pytest.mark.parametrize("expected", TEXTS)
def test_the_same_sentences_come_out_however_the_text_is_cut(expected):
    text, chance = (" " if expected[0].isascii() else "").join(expected), random.Random(1)
    for _ in range(200):
        cuts = sorted(chance.sample(range(len(text)), chance.randint(0, len(text))))
        assert split(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)) == expected


def test_a_list_is_read_line_by_line_without_its_rules():
    assert split(["To do:\n\n1. Milk\n2. Eggs\n---\n"]) == ["To do:", "1. Milk", "2. Eggs"]


@pytest.mark.parametrize("word", ["word ", "x"])
def test_text_with_no_stop_is_cut_to_the_limit_and_none_is_lost(word):
    parts = split([word * 3000])
    assert max(map(len, parts)) <= LONGEST_SENTENCE
    assert "".join(parts).replace(" ", "") == word.strip() * 3000


@pytest.mark.timeout(10)  # a search that backtracks takes minutes, in which the router would answer nobody
@pytest.mark.parametrize("mark", [".", "。", '."', " ", "\n"])
def test_the_longest_text_of_nothing_but_marks_is_soon_found_to_say_nothing(mark):
    assert split(["." + mark * (LONGEST_TEXT // len(mark) - 1)]) == []
