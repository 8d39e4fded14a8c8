"""A model's tokenizer: text into tokens at a bounded cost, and each token's own bytes."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from workers.runtime.allowance import Abandoned, Allowance
from workers.text.chat.refusals import too_long

# Tokenizing takes hundreds of bytes for each byte of text, so a longer text is first counted a piece at a time.
PIECE_CHARACTERS = 32_768
WORK_BYTES_PER_BYTE = 300
# A cut between two pieces can add a few tokens that the whole text doesn't have.
TOKENS_PER_CUT = 8

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level tokenizers write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}

Cancelled = Callable[[], bool]


class Vocabulary:
    def __init__(self, tokenizer: Any, memory: Allowance) -> None:
        self.tokenizer = tokenizer
        self._memory = memory
        # A call may change the tokenizer's padding, which fails while another thread is tokenizing.
        self.lock = threading.Lock()
        self._bytes: dict[int, bytes] = {}
        # Some decoders drop the space that starts a text, so a token is decoded behind another.
        self._anchor = self._encode("a", False)[-1:]
        self._anchor_text = self._decode(self._anchor)

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that stand for markers, by their text."""
        return dict(self.tokenizer.get_added_vocab())

    def bytes_of(self, token: int) -> bytes:
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self.look_up(token)
        return known

    def encode(self, text: str, context_tokens: int | None, cancelled: Cancelled, special: bool = False) -> list[int]:
        """Refuses a long text that can't fit the context, having read no more of it than would fit."""
        size_bytes = len(text.encode())
        is_long = len(text) > PIECE_CHARACTERS
        if is_long and context_tokens is not None and size_bytes >= context_tokens:
            count = 0
            for pieces, tokens in enumerate(self._counts(text, cancelled), 1):
                count += tokens
                if count - pieces * TOKENS_PER_CUT >= context_tokens:
                    share = min(1.0, pieces * PIECE_CHARACTERS / len(text))
                    raise too_long(round(count / share), context_tokens, estimated=True)
        with self._memory.hold(size_bytes * WORK_BYTES_PER_BYTE, cancelled) if is_long else nullcontext():
            return self._encode(text, special)

    def _counts(self, text: str, cancelled: Cancelled) -> Iterator[int]:
        for start in range(0, len(text), PIECE_CHARACTERS):
            if cancelled():
                raise Abandoned
            yield len(self._encode(text[start : start + PIECE_CHARACTERS], False))

    def _encode(self, text: str, special: bool) -> list[int]:
        with self.lock:
            return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def look_up(self, token: int) -> bytes:
        """Like `bytes_of`, but it keeps nothing."""
        try:
            piece = self.tokenizer.convert_ids_to_tokens(token)
        except LookupError:
            piece = None
        if piece is None:  # many models have more outputs than tokens
            return b""
        text = self._decode([*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" in text and isinstance(piece, str):  # the token holds part of a character
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()
