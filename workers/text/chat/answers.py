"""An answer under way: its orders in the engine, and its choices as one object or as a stream."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from workers.runtime.host import Host
from workers.runtime.payloads import event
from workers.text.chat.choices import Choice
from workers.text.chat.prompts import PreparedPrompt
from workers.text.chat.request import ChatRequest
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Admitted, Engine, Event, Failed, Running, Token

# While a long prompt is read or a tool call is written, a comment keeps clients and proxies from timing out.
QUIET_SECONDS = 5


class Completion:
    def __init__(self, plan: PreparedPrompt, vocabulary: Vocabulary, model: str) -> None:
        self._plan = plan
        is_chat = isinstance(plan.request, ChatRequest)
        chat_object = "chat.completion.chunk" if plan.request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = [Choice(index, plan, vocabulary) for index in range(len(plan.orders))]
        self._running: list[Running] = []
        self._inbox: asyncio.Queue[tuple[int, Event] | None] = asyncio.Queue()
        self._admitted = 0
        self._tick: asyncio.TimerHandle | None = None

    def start(self, engine: Engine, priority: str, key: str) -> None:
        loop = asyncio.get_running_loop()

        def deliver(index: int, happening: Event) -> None:
            loop.call_soon_threadsafe(self._inbox.put_nowait, (index, happening))

        for index, order in enumerate(self._plan.orders):
            placed = dataclasses.replace(order, priority=priority, key=key)
            self._running.append(engine.submit(placed, partial(deliver, index)))

    def cancel(self) -> None:
        for running in self._running:
            running.cancel()
        if self._tick is not None:
            self._tick.cancel()

    async def whole(self) -> dict[str, Any]:
        while not self._is_done:
            await self._receive()
        return self._head | {"choices": [choice.take_news() for choice in self._choices], "usage": self._usage}

    async def events(self, host: Host) -> AsyncGenerator[bytes, None]:
        # Until every choice is admitted, the request can still be refused or handed back, so nothing is sent.
        while self._admitted < len(self._choices):
            await self._receive()
        written_at = time.monotonic()
        self._wake_later()
        while True:
            if news := [choice.take_news() for choice in self._choices if choice.has_news]:
                written_at = time.monotonic()
                yield b"".join(event(self._head | {"choices": [choice]}) for choice in news)
            elif host.progress_at - written_at >= QUIET_SECONDS:  # without progress, the stall clock must run on
                written_at = time.monotonic()
                yield b": working\n\n"
            if self._is_done:
                break
            await self._receive()
        options = self._plan.request.stream_options
        if options is not None and options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    def _wake_later(self) -> None:
        self._inbox.put_nowait(None)
        self._tick = asyncio.get_running_loop().call_later(1, self._wake_later)

    async def _receive(self) -> None:
        if (item := await self._inbox.get()) is None:
            return
        index, happening = item
        choice = self._choices[index]
        if choice.finish_reason is not None:
            return
        if isinstance(happening, Token):
            choice.add(happening)
            if choice.finish_reason is not None:
                self._running[index].cancel()
        elif isinstance(happening, Admitted):
            self._admitted += 1
        elif isinstance(happening, Failed):
            raise happening.error
        else:
            choice.end(happening)

    @property
    def _is_done(self) -> bool:
        return all(choice.finish_reason is not None for choice in self._choices)

    @property
    def _usage(self) -> dict[str, Any]:
        prompt_tokens = len(self._plan.orders[0].prompt.tokens)
        answer_tokens = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": answer_tokens,
            "total_tokens": prompt_tokens + answer_tokens,
            "prompt_tokens_details": {"cached_tokens": min(choice.cached_tokens for choice in self._choices)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in self._choices)},
        }
