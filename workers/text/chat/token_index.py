"""A vocabulary as llguidance needs it, in order to find the tokens that a grammar allows.

llguidance can read a tokenizer's JSON, but it holds the GIL meanwhile, which pauses every stream for a second or more.
Given the tokens' bytes, it needs a small part of that time and memory.
"""

from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from workers.runtime.errors import unsupported
from workers.text.chat.vocabulary import Vocabulary

INDEX_BYTES_PER_TOKEN = 400

# Some tokenizers put a space before a text, so a text is tokenized behind this character, which joins no other.
_ANCHOR = "\x02"


def build_index(vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> LLTokenizer:
    if not hasattr(vocabulary.tokenizer, "backend_tokenizer") or not end_tokens:
        advice = "They need a tokenizer.json and a token that ends an answer. Use another model."
        raise unsupported("schemas, forced calls or a reasoning budget", advice)
    # Slices would double the pause, to save a fraction of a millisecond on a token.
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary, size, end_tokens)), eos_token=sorted(end_tokens), slices=[])


class _Tokens:
    """What a `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        tokenizer = vocabulary.tokenizer
        self.tokens = [vocabulary.look_up(token) for token in range(max(size, len(tokenizer)))]
        self.eos_token_id, self.bos_token_id = min(end_tokens), None
        # A grammar's text never matches these. Markers such as <tool_call> are seldom declared special.
        markers = {
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        }
        self._special = frozenset({*markers, *end_tokens})
        self.special_token_ids = sorted(self._special)
        # This runs on the inference thread, which must not wait for the vocabulary's lock.
        self._backend = tokenizer.backend_tokenizer
        self._anchor_tokens = len(self._backend.encode(_ANCHOR, add_special_tokens=False))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for a stretch that a grammar dictates."""
        tokens = self._encode(text.decode())
        if self._special.isdisjoint(tokens) and b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        # It looks like a marker, or the tokenizer has normalized it.
        return [token for character in text.decode() for token in self._encode(character)]

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(_ANCHOR + text, add_special_tokens=False).ids[self._anchor_tokens :])
