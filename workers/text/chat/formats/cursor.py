"""Parsing text that is still being written.

A parser is a generator over a `Cursor`. It yields when it needs more text, and goes on from the same place once that
has come. So each character is read a bounded number of times, and the result doesn't depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
Parser = Generator[None, None, T]

BLANKS = re.compile(r"[ \t\r\n]*")
MAX_LOOKAHEAD = 2048

_PLAIN_NAME = re.compile(r"[\w.-]+")


class Mismatch(Exception):
    """The text isn't what the parser expects."""


class Cursor:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._text, self._at = "", 0  # all that is unread, behind a little that has been read
        self._is_peeking = self._is_whole = False

    def add(self, piece: str, last: bool = False) -> None:
        self._pieces.append(piece)
        if not self._is_peeking:
            self._text, self._at = self._text[self._at :], 0
        self._text += piece
        self._is_whole = last

    def split(self) -> tuple[str, str]:
        """What has been read, and what hasn't."""
        text, unread = "".join(self._pieces), self._text[self._at :]
        return text[: len(text) - len(unread)], unread

    def take(self, *words: str) -> Parser[str | None]:
        """Read the first of the words that stands here, if one does."""
        for word in words:
            while self._may_become(word) and not self._is_whole:
                yield
            if self._text.startswith(word, self._at):
                self._at += len(word)
                return word
        return None

    def run(self, characters: re.Pattern[str]) -> Parser[str]:
        """Read as far as a pattern of the form `[...]*` goes."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            parts.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self._is_whole:
                return "".join(parts)
            yield

    def accept(self, *words: str) -> Parser[str | None]:
        """Like `take`, after any blanks."""
        yield from self.run(BLANKS)
        return (yield from self.take(*words))

    def expect(self, *words: str) -> Parser[str]:
        if (word := (yield from self.accept(*words))) is None:
            raise Mismatch
        return word

    def expect_all(self, *words: str) -> Parser[None]:
        for word in words:
            yield from self.expect(word)

    def close(self, marker: str) -> Parser[None]:
        """Read the marker that ends a call. A call that is whole may do without it at the end of the answer."""
        if (yield from self.accept(marker)) is None:
            if not self._may_become(marker):
                raise Mismatch
            self._at = len(self._text)

    def until(self, marker: str, then: Callable[[], Parser[object]] | None = None) -> Parser[str]:
        """The text before the next marker, which is read too. A marker is text unless `then` can read on from it."""
        parts = []
        while True:
            if (found := self._text.find(marker, self._at)) >= 0:
                parts.append(self._text[self._at : found])
                self._at = found + len(marker)
                if then is None or (yield from self.peek(then())):
                    return "".join(parts)
                parts.append(marker)
            elif self._is_whole:
                self._at = len(self._text)
                raise Mismatch
            else:
                end = max(self._at, len(self._text) - len(marker) + 1)
                parts.append(self._text[self._at : end])
                self._at = end
                yield

    def peek(self, parser: Parser[object]) -> Parser[bool]:
        """Whether `parser` can read what follows, within `MAX_LOOKAHEAD` characters. It stays unread."""
        start, was_peeking = self._at, self._is_peeking
        self._is_peeking = True
        try:
            for _ in parser:
                if self._at - start > MAX_LOOKAHEAD:
                    return False
                yield
            return self._at - start <= MAX_LOOKAHEAD
        except Mismatch:
            return False
        finally:
            self._at, self._is_peeking = start, was_peeking

    def skim(self, parser: Parser[object]) -> Parser[str]:
        """The text that `parser` reads, until it is done or fails."""
        before, pieces = self._text[self._at :], len(self._pieces)
        with suppress(Mismatch):
            yield from parser
        text = before + "".join(self._pieces[pieces:])
        return text[: len(text) - len(self._text) + self._at]

    def name(self, odd: Collection[str], characters: re.Pattern[str], *closers: str) -> Parser[str]:
        """One of the `odd` names if a closer follows it, or else a run of `characters`. The closer stays unread."""
        yield from self.run(BLANKS)
        for name in odd:
            if (yield from self.peek(self._closed(name.lstrip(" \t\r\n"), closers))):
                yield from self.take(name.lstrip(" \t\r\n"))
                return name
        if not (name := (yield from self.run(characters)).strip()):
            raise Mismatch
        return name

    def _closed(self, name: str, closers: Iterable[str]) -> Parser[None]:
        if (yield from self.take(name)) is None:
            raise Mismatch
        yield from self.expect(*closers)

    def _may_become(self, word: str) -> bool:
        return len(self._text) - self._at < len(word) and word.startswith(self._text[self._at :])


def odd_names(names: Iterable[str]) -> list[str]:
    """Those that a format could take for its own punctuation, the longest first."""
    return sorted((name for name in names if not _PLAIN_NAME.fullmatch(name)), key=len, reverse=True)
