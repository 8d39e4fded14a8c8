"""One request's way through mlx-vlm, which passes it between tasks and threads with no handle to hold it by."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from workers.contract.access import Forbidden
from workers.errors import ApiError
from workers.text.stops import StopScanner
from workers.vlm.request import Prepared


class Abandoned(Exception):
    """The answer was cut short. mlx-vlm would end it as if it were whole."""


@dataclass
class Turn:
    request: Prepared
    call_end: str | None = None  # the marker that closes a tool call, if the answer is to end at the first
    submitted: bool = False  # the prompt is built, so a failure from here on isn't the request's fault
    admitted: bool = False
    cancelled: bool = False
    refusal: Exception | None = None
    source: Any = None

    @contextmanager
    def keeping_refusal(self) -> Iterator[None]:
        """mlx-vlm turns every exception into a 500 of its own, so the real one waits here."""
        try:
            yield
        except (ApiError, Forbidden) as error:
            self.refusal = error
            raise

    def cancel(self) -> None:
        self.cancelled = True
        if self.source is not None:
            self.source.close()

    def admit(self, source: Any) -> None:
        self.source, self.admitted = source, True
        if self.cancelled:
            source.close()

    def tokens(self, thinking: Any) -> Iterator[Any]:
        """The admitted request's tokens, ended early at a stop sequence outside the model's reasoning."""
        request = self.request
        ends = StopScanner([self.call_end] if self.call_end else [])
        stops = StopScanner(request.stops)
        try:
            for token in self.source:
                thinking.feed(token.text)
                if not thinking.in_thinking:
                    ends.feed(token.text)
                    before_stop = stops.feed(token.text)
                    if not request.keep_stop:
                        token.text = before_stop
                if stops.matched is not None or ends.matched is not None:
                    token.finish_reason = "stop"
                if token.finish_reason and not request.keep_stop:
                    token.text += stops.flush()
                if token.finish_reason:
                    self.source.close()
                yield token
                if token.finish_reason:
                    return
        finally:
            self.source.close()
        raise Abandoned


# Tasks and `asyncio.to_thread` both inherit it.
CURRENT: ContextVar[Turn] = ContextVar("turn")
