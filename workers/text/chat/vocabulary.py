"""A model's tokenizer: text into tokens at a bounded cost, and each token's own bytes."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from workers.runtime.allowance import Abandoned, Allowance
from workers.text.chat.refusals import too_long

# Tokenizing takes hundreds of bytes for each byte of text, so a longer text is first counted a piece at a time.
PIECE_CHARACTERS = 32_768
WORK_BYTES_PER_BYTE = 300
CHARACTERS_PER_TOKEN = 6  # more than in any usual text
# A cut between two pieces can add a few tokens that the whole text doesn't have.
TOKENS_PER_CUT = 8

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level tokenizers write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}

Cancelled = Callable[[], bool]


def tokenizing_bytes(characters: int, context_tokens: int | None) -> int:
    """About what tokenizing takes, for a text that `check_fits` is yet to see."""
    fitting = min(characters, (context_tokens or characters) * CHARACTERS_PER_TOKEN)
    return fitting * WORK_BYTES_PER_BYTE if characters > PIECE_CHARACTERS else 0


class Vocabulary:
    def __init__(self, tokenizer: Any, memory: Allowance) -> None:
        self.tokenizer = tokenizer
        self._memory = memory
        # A call may change the tokenizer's padding, which fails while another thread is tokenizing.
        self.lock = threading.Lock()
        self._bytes: dict[int, bytes] = {}
        # Some decoders drop the space that starts a text, so a token is decoded behind another.
        self._anchor = self._encode("a", False)[-1:]
        self._anchor_text = self.decode(self._anchor)

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that stand for markers, by their text."""
        return dict(self.tokenizer.get_added_vocab())

    @cached_property
    def markers(self) -> frozenset[int]:
        """The tokens that no text around them can change. Some tokenizers also add runs of blanks, which can grow."""
        return frozenset(token for text, token in self.added.items() if text.strip(" \t\r\n▁"))

    @cached_property
    def _tells_ends(self) -> bool:
        """One from a model's own files may have no offsets, or may change the text in an `encode` of its own."""
        is_own = not self.tokenizer.encode.__module__.startswith("transformers.")
        return bool(getattr(self.tokenizer, "is_fast", False)) and not is_own

    def bytes_of(self, token: int) -> bytes:
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self.look_up(token)
        return known

    def encode(self, text: str, context_tokens: int | None, cancelled: Cancelled, special: bool = False) -> list[int]:
        self.check_fits(text, context_tokens, cancelled)
        with self._room_for(text, cancelled):
            return self._encode(text, special)

    def encode_with_ends(
        self, text: str, context_tokens: int | None, cancelled: Cancelled, special: bool
    ) -> tuple[list[int], list[int] | None]:
        """The tokens, and where in the text each ends, if the tokenizer can tell."""
        if not self._tells_ends:
            return self.encode(text, context_tokens, cancelled, special), None
        self.check_fits(text, context_tokens, cancelled)
        with self._room_for(text, cancelled), self.lock:
            encoded = self.tokenizer(text, add_special_tokens=special, verbose=False, return_offsets_mapping=True)
            # A token that the tokenizer adds by itself has no place in the text.
            return list(encoded["input_ids"]), list(accumulate((end for _, end in encoded["offset_mapping"]), max))

    def encode_in_pieces(self, text: str, cuts: Sequence[int], cancelled: Cancelled) -> tuple[list[int], list[int]]:
        """For any other tokenizer: the tokens between each two cuts, and for each token the cut that follows it."""
        tokens, ends = [], []
        for start, end in pairwise([0, *cuts, len(text)]):
            piece = self.encode(text[start:end], None, cancelled)
            tokens += piece
            ends += [end] * len(piece)
        return tokens, ends

    def check_fits(self, text: str, context_tokens: int | None, cancelled: Cancelled) -> None:
        """Refuses a long text that can't fit the context, having read no more of it than would fit."""
        if len(text) <= PIECE_CHARACTERS or context_tokens is None or len(text.encode()) < context_tokens:
            return
        count = 0
        for pieces, tokens in enumerate(self._counts(text, cancelled), 1):
            count += tokens
            if count - pieces * TOKENS_PER_CUT >= context_tokens:
                share = min(1.0, pieces * PIECE_CHARACTERS / len(text))
                raise too_long(round(count / share), context_tokens, estimated=True)

    def _room_for(self, text: str, cancelled: Cancelled) -> AbstractContextManager[object]:
        if len(text) <= PIECE_CHARACTERS:
            return nullcontext()
        return self._memory.hold(len(text.encode()) * WORK_BYTES_PER_BYTE, cancelled)

    def _counts(self, text: str, cancelled: Cancelled) -> Iterator[int]:
        for start in range(0, len(text), PIECE_CHARACTERS):
            if cancelled():
                raise Abandoned
            yield len(self._encode(text[start : start + PIECE_CHARACTERS], False))

    def _encode(self, text: str, special: bool) -> list[int]:
        with self.lock:
            return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def look_up(self, token: int) -> bytes:
        """Like `bytes_of`, but it keeps nothing."""
        try:
            piece = self.tokenizer.convert_ids_to_tokens(token)
        except LookupError:
            piece = None
        if piece is None:  # many models have more outputs than tokens
            return b""
        text = self.decode([*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" in text and isinstance(piece, str):  # the token holds part of a character
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()
