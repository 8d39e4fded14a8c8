"""What each dialect's answer has in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from router.dialects.chat_stream import Piece
from router.dialects.documents import Json, dump
from router.errors import ApiError
from router.front.protocol import TAG


@dataclass(frozen=True)
class Stamp:
    """Everything in an answer that doesn't follow from the request and the worker's stream."""

    id: str = field(default_factory=lambda: TAG + secrets.token_hex(12))
    created_at: float = field(default_factory=time.time)
    clock_ns: Callable[[], int] = time.monotonic_ns


class Writer(ABC):
    """One answer. A stream is `begin`, then `add` for each piece, up to the ending or a `fail`.

    A stream may begin before the worker has answered. `sign_of_life` and `fail` are valid at any time after that.
    """

    content_type = "text/event-stream"
    waited_ns = 0  # for room and for the model's load, once that is known
    prompt_tokens = 0  # once a worker has said so, which a built-in one does before its first piece

    @abstractmethod
    def begin(self) -> list[Json]: ...

    def add(self, piece: Piece) -> list[Json]:
        """The events for a piece of the model's answer."""
        return []

    @abstractmethod
    def sign_of_life(self) -> list[Json]:
        """Events that add nothing to the answer, and that restart the client's idle clock."""

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The answer for a client that asked for no stream, once its ending has been added."""

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), dump(event)) for event in events)
