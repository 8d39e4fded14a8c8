"""One order on its way through the engine."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal

from workers.runtime.host import Host
from workers.text.engine import caches
from workers.text.engine.interface import PRIORITIES, Admitted, Ended, Event, Failed, Order, Token
from workers.text.engine.keys import PromptKey
from workers.text.engine.prompts import CachedPrompt
from workers.text.engine.sampling import Chooser, Pick


class Job:
    """It waits, is read, and is answered in a batch. For want of memory it may be set aside, to wait and be read again.

    Only `cancel` may be called from another thread.
    """

    def __init__(
        self,
        order: Order,
        deliver: Callable[[Event], None],
        host: Host,
        end_tokens: frozenset[int],
        context_tokens: int | None,
    ) -> None:
        """`end_tokens` are the model's own, for an order that names none."""
        self.order, self._deliver, self._host = order, deliver, host
        self._end_tokens = end_tokens if order.end_tokens is None else order.end_tokens
        self.key: PromptKey | None = None  # None if its cache is of no use to another prompt
        self.rank = PRIORITIES.index(order.priority)
        self.chooser = Chooser(order, self._end_tokens)
        self.tokens = list(order.prompt.tokens)  # the prompt, then the answer so far
        self.prompt_tokens = len(self.tokens)
        self.most_tokens = min(self.prompt_tokens + (order.max_tokens or math.inf), context_tokens or math.inf)
        self.cached_tokens = 0
        self.arrived_at = self.read_at = time.monotonic()
        self.is_admitted = self.is_cancelled = self.is_over = False
        # In a batch the last digits of the logits depend on the other rows, and a seed must repeat its answer.
        self.is_alone = order.sampler.seed is not None and not self.chooser.is_greedy

        self.layers: caches.Layers = []  # its cache, while that isn't part of a batch's
        self.position = 0  # how many of `tokens` are in the cache
        self.shares: CachedPrompt | None = None  # an entry with the same arrays, which the next step will copy
        self.state: Any = None  # what the backend keeps for it between steps
        self._answering_since: float | None = None

    def cancel(self) -> None:
        self.is_cancelled = True

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def is_sharing(self) -> bool:
        return self.shares is not None and bool(self.shares.layers)

    def stop_sharing(self) -> None:
        """Once the entry that it went on from is dropped, its slices are all that keeps the entry's arrays alive."""
        if self.shares is not None and not self.is_sharing:
            self.layers, self.shares = [caches.detach(layer) for layer in self.layers], None

    def key_at(self, length: int) -> PromptKey | None:
        return None if self.key is None else self.key.at(length, self.tokens)

    def admit(self) -> None:
        if not self.is_admitted:
            self.is_admitted, self.cached_tokens = True, self.position
            self._deliver(Admitted())

    def pick(self, logits: Any) -> Pick | None:
        """None if the answer is over, as it is when its own guide or sampler fails."""
        try:
            return None if self.is_over else self.chooser.pick(logits, self.tokens)
        except Exception as error:
            self.fail(error)
            return None

    def take(self, pick: Pick | None) -> None:
        if pick is None or self.is_over:
            return
        token, logprob, alternatives = pick.read()
        self.tokens.append(token)
        self._answering_since = self._answering_since or time.monotonic()
        if token in self._end_tokens:
            self.end("stop", token)
            return
        self._deliver(Token(token, logprob, alternatives, self.cached_tokens))
        if len(self.tokens) >= self.most_tokens:
            self.end("length")
        elif self.order.guide is not None:
            try:
                self.order.guide.advance(token)
            except Exception as error:
                self.fail(error)

    def end(self, reason: Literal["stop", "length"], end_token: int | None = None) -> None:
        self.close(Ended(reason, self.cached_tokens, end_token))

    def fail(self, error: Exception) -> None:
        self.close(Failed(error))

    def close(self, last: Ended | Failed | None = None) -> None:
        if self.is_over:
            return
        self.is_over = True
        if self.is_admitted:
            self._host.send(
                "usage",
                prompt_tokens=self.prompt_tokens,
                cached_tokens=self.cached_tokens,
                generated_tokens=self.generated_tokens,
                generation_seconds=time.monotonic() - self._answering_since if self._answering_since else 0.0,
            )
        if last is not None:
            self._deliver(last)

    def release(self) -> None:
        """Let go of every array. Whoever submitted the order may hold on to this object."""
        self.layers, self.position, self.shares, self.state = [], 0, None, None
