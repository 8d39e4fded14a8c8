"""Where sentences end, in text that is to be spoken. In doubt two stay joined, which does no harm to how they sound."""

import re
from collections.abc import Iterator

_CLOSERS = r"""["'”’»)\]*」』）]*+"""  # noqa: RUF001
# Chinese and Japanese have no space after a sentence. Nothing here backtracks, so a long run of dots costs no time.
_END = re.compile(rf"\n\s*+|[.!?…।؟]{_CLOSERS}[^\S\n]++(?=\S)|[。！？]{_CLOSERS}\s*+(?=[^。！？])")  # noqa: RUF001
# An initial, a title and an ordinal such as German's "3." end in a full stop too.
_SHORT_FORM = re.compile(r"(?<![\w'\u2019])(?:\w|\d\d|[A-Z][a-z]|Mrs|Sra|Prof|vs|ca|bzw)\Z")
_LONGEST_SHORT_FORM = 4


def sentence_ends(text: str) -> Iterator[int]:
    """Where each next sentence begins. But for a line's end, that is certain only once its first character is there."""
    for match in _END.finditer(text):
        start, end = match.span()
        mark, following = text[start], text[end : end + 1]
        if mark == "." and (following.isdigit() or _SHORT_FORM.search(text, start - _LONGEST_SHORT_FORM, start)):
            continue
        if mark not in ".!?…" or not following.islower():
            yield end


def has_words(text: str) -> bool:
    """A line such as "---" has nothing to say. Some models fail on it, and others babble."""
    return any(map(str.isalnum, text))
