"""Cutting text into passages that a model can speak at one go."""

import bisect
import itertools
import re
import unicodedata

from workers.contract.sentences import sentence_ends

# Ordinary English is spoken at about this pace.
CHARACTERS_PER_SECOND = 15

_CLAUSE_END = re.compile(r"[,;:.!?\u060c]\s+|[\u2014\u3001\uff0c\uff1b\uff1a]\s*")
_WORD_END = re.compile(r"\s+")
# How models for dialogue mark who speaks: Dia and MOSS, VibeVoice, and Fish.
_SPEAKER = re.compile(r"\[S\d\]|\bSpeaker \d+:|<\|speaker:\d+\|>")


def spoken_length(text: str) -> int:
    """In characters of English that take as long to say."""
    return sum(map(_weight, text))


def cut(text: str, most: float) -> tuple[str, str]:
    """The longest start of `text` within this spoken length, and the rest.

    The cut falls at the end of a sentence. Failing that, it falls after a clause, a word, or at last a character.
    """
    lengths = list(itertools.accumulate(map(_weight, text[: int(most) + 1])))
    limit = max(bisect.bisect_right(lengths, most), 1)
    if limit >= len(text):
        return text, ""
    # Two characters more, to see the space at the limit and whether a sentence starts after it.
    head = text[: limit + 2]
    clause_ends, word_ends = ([match.end() for match in each.finditer(head)] for each in (_CLAUSE_END, _WORD_END))
    for ends, earliest in ((sentence_ends(head), 1), (clause_ends, limit // 3), (word_ends, 1)):
        if end := max((end for end in ends if earliest <= end <= limit + 1), default=0):
            return text[:end].rstrip(), text[end:].lstrip()
    return text[:limit], text[limit:]


def with_speaker(passage: str, earlier: str) -> str:
    """`passage`, starting with the mark of whoever was speaking at the end of the `earlier` one, if that has marks."""
    marks = _SPEAKER.findall(earlier)
    return f"{marks[-1]} {passage}" if marks and not _SPEAKER.match(passage) else passage


def _weight(character: str) -> int:
    # A digit is a whole word, and a Chinese, Japanese or Korean character a whole syllable.
    return 5 if character.isdigit() else 3 if unicodedata.east_asian_width(character) == "W" else 1
