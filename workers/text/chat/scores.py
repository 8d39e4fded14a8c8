"""An answer's log probabilities, in the shapes that clients read.

With 20 alternatives they take over a kilobyte for each token, and an answer that isn't streamed keeps them to its end.
So each is written as JSON at once, and all but the latest wait in a file that has no name.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from workers.runtime.payloads import to_json
from workers.text.chat.request import ChatRequest, Generation, TextRequest
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Token

# OpenAI's stand-in for minus infinity, which JSON can't carry.
LEAST_LOGPROB = -9999.0
PIECE_BYTES = 16 * 2**10

_COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def spool_in(folder: Path) -> IO[bytes]:
    """The file for one answer's scores. A short answer never leaves memory."""
    return tempfile.SpooledTemporaryFile(16 * PIECE_BYTES, dir=str(folder))


class Column:
    """A JSON array that only grows."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._latest = bytearray()
        self._extents: list[tuple[int, int]] = []

    def add(self, value: object) -> None:
        self._latest += b"," * bool(self._latest or self._extents) + to_json(value)
        if len(self._latest) >= PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._latest:
            self._extents.append((self._spool.seek(0, 2), self._spool.write(self._latest)))
            self._latest = bytearray()

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        for start, size in self._extents:
            self._spool.seek(start)
            yield self._spool.read(size)
        yield bytes(self._latest) + b"]"


def json_pieces(value: object) -> Iterator[bytes]:
    """The JSON of a value that has columns or iterators in it."""
    if isinstance(value, Column):
        yield from value.pieces()
    elif isinstance(value, dict) and value:
        for at, (name, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + to_json(name) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for at, item in enumerate(value):
            yield b"," * bool(at)
            yield from json_pieces(item)
        yield b"]"
    else:
        yield to_json(value)


class Scores:
    """Those of one choice."""

    def __init__(
        self, request: Generation, prompt: Sequence[int], echo: str, vocabulary: Vocabulary, spool: IO[bytes]
    ) -> None:
        self._request, self._vocabulary, self._spool = request, vocabulary, spool
        self._prompt_alternatives = request.prompt_logprobs if isinstance(request, TextRequest) else None
        self._columns: dict[str, Column] = {}
        self._offset = 0
        if request.echoes_scores:
            # A start token, or the space that some tokenizers put first, stands before the text.
            self._offset = len(echo) - sum(_characters(vocabulary.bytes_of(token)) for token in prompt)
            self._add_row(prompt[0], None, None)  # nothing predicts the first token
        if self._prompt_alternatives is not None:
            self._column("prompt_logprobs").add(None)

    def add_prompt(self, token: Token) -> None:
        if self._request.echoes_scores:
            self.add(token)
        if self._prompt_alternatives is not None:
            ranks = {other: rank for rank, (other, _) in enumerate(token.alternatives, 1)}
            listed = {token.id: token.logprob} | dict(token.alternatives[: self._prompt_alternatives])
            self._column("prompt_logprobs").add(
                {
                    str(each): {"logprob": _finite(logprob), "rank": ranks.get(each), "decoded_token": self._text(each)}
                    for each, logprob in listed.items()
                }
            )

    def add(self, token: Token) -> None:
        if self._request.alternatives is None:
            return
        alternatives = token.alternatives[: self._request.alternatives]
        if isinstance(self._request, ChatRequest):
            top = [self._entry(*alternative) for alternative in alternatives]
            self._column("content").add(self._entry(token.id, token.logprob) | {"top_logprobs": top})
            return
        by_text: dict[str, float] = {}
        for each, logprob in (*alternatives, (token.id, token.logprob)):
            by_text.setdefault(self._text(each), _finite(logprob))  # of two tokens with one text, the likelier stays
        self._add_row(token.id, _finite(token.logprob), by_text)

    def flush(self) -> None:
        for column in self._columns.values():
            column.flush()

    def take(self) -> dict[str, Any]:
        """The choice's fields for the scores that have not been sent yet."""
        fields: dict[str, Any] = {}
        if isinstance(self._request, ChatRequest):
            fields["logprobs"] = {"content": self._column("content"), "refusal": None}
        elif self._request.alternatives is not None:
            fields["logprobs"] = {name: self._column(name) for name in _COMPLETION_COLUMNS}
        if "prompt_logprobs" in self._columns:
            fields["prompt_logprobs"] = self._columns["prompt_logprobs"]
        self._columns = {}
        return fields

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = Column(self._spool)
        return self._columns[name]

    def _add_row(self, token: int, logprob: float | None, top: dict[str, float] | None) -> None:
        row = self._text(token), logprob, top, max(0, self._offset)
        for name, value in zip(_COMPLETION_COLUMNS, row, strict=True):
            self._column(name).add(value)
        self._offset += _characters(self._vocabulary.bytes_of(token))

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.bytes_of(token))
        return {"token": self._text(token), "logprob": _finite(logprob), "bytes": data}

    def _text(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")  # it may hold part of a character


def _finite(logprob: float) -> float:
    return max(LEAST_LOGPROB, logprob)


def _characters(data: bytes) -> int:
    """A character counts at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
