"""What a cache has read, and how much of it another prompt can use."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PromptKey:
    """A token that stands for a piece of an image or a sound is negative here, and `digests` say which media."""

    tokens: NDArray[np.int32]
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, tokens: Sequence[int], digests: tuple[str, ...] = (), placeholders: Collection[int] = ()) -> Self:
        ids = np.array(tokens, np.int32)
        return cls(np.where(np.isin(ids, list(placeholders)), -1 - ids, ids) if digests else ids, digests)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def media_span(self) -> range:
        places = np.flatnonzero(self.tokens < 0)
        return range(int(places[0]), int(places[-1]) + 1) if len(places) else range(0)

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(repr(self.digests).encode() + self.tokens.tobytes()).hexdigest()[:32]

    def shared_tokens(self, other: "PromptKey") -> int:
        """The length of the start that the two have in common, media included."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        shared = int(differences[0]) if len(differences) else length
        fewer, more = sorted((self, other), key=lambda key: len(key.digests))
        # Which tokens belong to which image isn't known, so one side's media match all together or not at all.
        if more.digests[: len(fewer.digests)] == fewer.digests and shared >= fewer.media_span.stop:
            return shared
        return min(shared, fewer.media_span.start)

    def at(self, length: int, tokens: Sequence[int] = ()) -> "PromptKey | None":
        """The key after `length` tokens, of which those past the prompt come from `tokens`. None amid the media."""
        if length <= self.media_span.start:
            return PromptKey(self.tokens[:length])
        if length < self.media_span.stop:
            return None
        more = np.array(tokens[len(self) : length], np.int32)
        return PromptKey(np.concatenate([self.tokens[:length], more]), self.digests)


@dataclass(eq=False)
class KeptPrompt:
    """A cache that was kept, in memory or on disk."""

    key: PromptKey
    can_cut: bool
    size_bytes: int

    def usable_tokens(self, prompt: PromptKey) -> int:
        # The last token is always read, since a cache doesn't hold the logits that follow it.
        shared = min(self.key.shared_tokens(prompt), len(prompt) - 1)
        return shared if self.can_cut or shared == len(self.key) else 0

    def covers(self, other: PromptKey) -> bool:
        """Whether a cache for `other` would add nothing to this one."""
        return (self.can_cut or len(other) == len(self.key)) and self.key.shared_tokens(other) == len(other)
