"""Cutting text into passages that a model can speak at one go."""

import bisect
import itertools
import re
import unicodedata

# Ordinary English is spoken at about this pace.
CHARACTERS_PER_SECOND = 15

_CLOSERS = "[\"'\u201d\u2019)\\]\u300d\u300f]*"
# A full stop after an initial or a title, or before a small letter or a digit, doesn't end a sentence.
SENTENCE_END = re.compile(
    rf"\n\s*|(?<![A-Z])(?<!\b[A-Z][a-z])(?<!Mrs)(?<!Prof)\.{_CLOSERS}\s+(?![a-z0-9\s])"
    rf"|[!?\u2026\u0964\u061f]{_CLOSERS}\s+(?![a-z\s])|[\u3002\uff01\uff1f]+{_CLOSERS}\s*"
)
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
    for boundary, earliest in ((SENTENCE_END, 1), (_CLAUSE_END, limit // 3), (_WORD_END, 1)):
        # Two characters more, to see the space at the limit and whether a sentence starts after it.
        ends = [match.end() for match in boundary.finditer(text[: limit + 2]) if earliest <= match.end() <= limit + 1]
        if ends:
            return text[: ends[-1]].rstrip(), text[ends[-1] :].lstrip()
    return text[:limit], text[limit:]


def with_speaker(passage: str, earlier: str) -> str:
    """`passage`, starting with the mark of whoever was speaking at the end of the `earlier` one, if that has marks."""
    marks = _SPEAKER.findall(earlier)
    return f"{marks[-1]} {passage}" if marks and not _SPEAKER.match(passage) else passage


def _weight(character: str) -> int:
    # A digit is a whole word, and a Chinese, Japanese or Korean character a whole syllable.
    return 5 if character.isdigit() else 3 if unicodedata.east_asian_width(character) == "W" else 1
