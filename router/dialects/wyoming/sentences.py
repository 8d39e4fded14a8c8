"""Finding whole sentences in text that arrives in fragments."""

from workers.contract.sentences import has_words, sentence_ends

LONGEST_SENTENCE = 1000


class Sentences:
    def __init__(self) -> None:
        self._rest = ""

    def feed(self, fragment: str) -> list[str]:
        text, found, start = self._rest + fragment, [], 0
        for end in sentence_ends(text):
            found += _within_limit(text[start:end])
            start = end
        *whole, self._rest = _within_limit(text[start:])
        return _spoken(found + whole)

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
    return [sentence.strip() for sentence in sentences if has_words(sentence)]
