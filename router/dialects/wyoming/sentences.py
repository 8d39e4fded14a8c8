"""Finding whole sentences in text that arrives in fragments."""

import re

LONGEST_SENTENCE = 1000

# An end is certain only once the next sentence's first character has come: "3." may go on as "3.5", and "e.g. " as
# "e.g. this". Chinese and Japanese have no space there.
_END = re.compile(r"""[.!?…।؟]+["'”’»)\]*]*\s+(?=\S)|[。！？]+[」』”）]*(?=[^」』”）。！？])|\n""")  # noqa: RUF001
# A title, an initial or a list's number ends in a full stop too.
_NOT_AN_END = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|vs|No|[^\W\d])|^\s*\d{1,2})\.\s+$")


class Sentences:
    def __init__(self) -> None:
        self._rest = ""

    def feed(self, fragment: str) -> list[str]:
        text, found, start = self._rest + fragment, [], 0
        for end in _END.finditer(text):
            sentence = text[max(start, end.start() - 10) : end.end()]
            if end[0][0] == "\n" or not (_NOT_AN_END.search(sentence) or text[end.end()].islower()):
                found.append(text[start : end.end()])
                start = end.end()
        *whole, self._rest = _within_limit(text[start:])
        return _spoken([*(part for sentence in found for part in _within_limit(sentence)), *whole])

    def finish(self) -> list[str]:
        rest, self._rest = self._rest, ""
        return _spoken([rest])


def _within_limit(text: str) -> list[str]:
    parts, start = [], 0
    while len(text) - start > LONGEST_SENTENCE:
        end = text.rfind(" ", start + 1, start + LONGEST_SENTENCE) + 1 or start + LONGEST_SENTENCE
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def _spoken(sentences: list[str]) -> list[str]:
    """A line such as "---" has nothing to say, and some models fail on it."""
    return [sentence.strip() for sentence in sentences if any(map(str.isalnum, sentence))]
