"""An answer under way: its orders in the engine, and its choices as one object or as a stream."""

import asyncio
import dataclasses
import io
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from functools import partial
from typing import IO, Any

from workers.runtime.host import Host
from workers.runtime.payloads import event
from workers.runtime.server import Answer, Streamed, WorkerRequest
from workers.text.chat.orders import Plan
from workers.text.chat.reader import Reader, StopScanner, Stretch
from workers.text.chat.request import ChatRequest
from workers.text.chat.scores import PIECE_BYTES, Scores, json_pieces
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Admitted, Ended, Engine, Event, Failed, Running, Scored, Token

# While a long prompt is read or a tool call is written, a comment keeps clients and proxies from timing out.
QUIET_SECONDS = 5
# The engine takes no steps for an answer while this many tokens wait for its client to read.
MAX_BACKLOG_TOKENS = 256
# Of a request's choices, so many are in the engine at once. Other requests then get their turn between them.
MAX_RUNNING = 32


class Completion:
    def __init__(
        self, plan: Plan, request: WorkerRequest, engine: Engine, vocabulary: Vocabulary, spool: IO[bytes]
    ) -> None:
        self._plan, self._engine, self._vocabulary, self._spool = plan, engine, vocabulary, spool
        self._priority, self._key, self._report = request.priority, request.key, request.report_usage
        self._first_token_at: float | None = None
        self._is_reported = False
        is_chat = isinstance(plan.request, ChatRequest)
        chat_object = "chat.completion.chunk" if plan.request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._has_scores = plan.request.most_alternatives is not None
        self._loop = asyncio.get_running_loop()
        self._choices: list[Choice] = []
        self._running: dict[int, Running] = {}
        self._inbox: asyncio.Queue[tuple[int, Event] | None] = asyncio.Queue()
        self._admitted = self._backlog_tokens = 0
        self._is_paused = False
        self._tick: asyncio.TimerHandle | None = None

    def cancel(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()
        if self._tick is not None:
            self._tick.cancel()
        self._report_usage()

    def _report_usage(self) -> None:
        """Once, with what the client is told, or with what there was when it left."""
        if self._is_reported or not self._admitted:
            return
        self._is_reported, usage = True, self._usage
        self._report(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            generated_tokens=usage["completion_tokens"],
            generation_seconds=time.monotonic() - self._first_token_at if self._first_token_at else 0.0,
        )

    async def whole(self) -> Answer:
        self._submit()
        while self._running:
            await self._receive()
        self._report_usage()
        choices = map(Choice.take_news, self._choices)
        if not self._has_scores and not self._plan.echoes:
            return self._head | {"choices": list(choices), "usage": self._usage}

        async def chunks() -> AsyncGenerator[bytes, None]:  # such an answer can be far larger than its request
            for chunk in _gathered(json_pieces(self._head | {"choices": choices, "usage": self._usage})):
                yield chunk

        return Streamed(chunks(), "application/json")

    async def events(self, host: Host) -> AsyncGenerator[bytes, None]:
        self._submit()
        # Until every choice is admitted, the request can still be refused or handed back, so nothing is sent.
        while self._admitted < self._plan.choices:
            await self._receive()
        written_at, changed = time.monotonic(), self._choices
        self._wake_later()
        while True:
            for chunk in _gathered(self._news(changed)):
                yield chunk
                written_at = time.monotonic()
            if host.progress_at - written_at >= QUIET_SECONDS:  # without progress, the stall clock must run on
                written_at = time.monotonic()
                yield b": working\n\n"
            if not self._running:
                break
            changed = await self._receive()
        self._report_usage()
        options = self._plan.request.stream_options
        if options is not None and options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    def _news(self, choices: Iterable["Choice"]) -> Iterator[bytes]:
        for choice in filter(lambda each: each.has_news, choices):
            chunk = self._head | {"choices": [choice.take_news()]}
            if self._has_scores:
                yield b"data: "
                yield from json_pieces(chunk)
                yield b"\n\n"
            else:
                yield event(chunk)

    def _submit(self) -> None:
        while len(self._running) < MAX_RUNNING and (index := len(self._choices)) < self._plan.choices:
            self._choices.append(Choice(index, self._plan, self._vocabulary, self._spool))
            order = dataclasses.replace(self._plan.order(index), priority=self._priority, key=self._key)
            self._running[index] = self._engine.submit(order, partial(self._deliver, index))
            if self._is_paused:
                self._running[index].pause(True)

    def _deliver(self, index: int, happening: Event) -> None:
        self._loop.call_soon_threadsafe(self._arrive, index, happening)

    def _arrive(self, index: int, happening: Event) -> None:
        self._inbox.put_nowait((index, happening))
        self._count(_tokens_in(happening))

    def _count(self, tokens: int) -> None:
        """Pause when the backlog is too long, and go on once it is gone."""
        self._backlog_tokens += tokens
        if self._is_paused != (self._backlog_tokens > (0 if self._is_paused else MAX_BACKLOG_TOKENS)):
            self._is_paused = not self._is_paused
            for running in self._running.values():
                running.pause(self._is_paused)

    def _wake_later(self) -> None:
        if self._inbox.empty():
            self._inbox.put_nowait(None)
        self._tick = self._loop.call_later(1, self._wake_later)

    async def _receive(self) -> list["Choice"]:
        """Take in the next event. Returns the choice that it changed, if any."""
        if (item := await self._inbox.get()) is None:
            return []
        index, happening = item
        self._count(-_tokens_in(happening))
        if index not in self._running:
            return []
        choice = self._choices[index]
        if isinstance(happening, Token):
            self._first_token_at = self._first_token_at or time.monotonic()
            choice.add(happening)
            if choice.finish_reason is not None:
                self._running[index].cancel()
        elif isinstance(happening, Scored):
            choice.add_prompt(happening)
        elif isinstance(happening, Admitted):
            self._admitted += 1
        elif isinstance(happening, Failed):
            raise happening.error
        else:
            choice.end(happening)
        if choice.finish_reason is not None:
            del self._running[index]
            self._submit()
        return [choice]

    @property
    def _usage(self) -> dict[str, Any]:
        choices, n = self._choices, self._plan.request.n
        prompt_tokens, answer_tokens = self._plan.prompt_tokens, sum(choice.tokens for choice in choices)
        cached_tokens = sum(
            min(each.cached_tokens for each in choices[at : at + n]) for at in range(0, len(choices), n)
        )
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": answer_tokens,
            "total_tokens": prompt_tokens + answer_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in choices)},
        }


class Choice:
    """From the engine's tokens to what the client is told, and why it ended."""

    def __init__(self, index: int, plan: Plan, vocabulary: Vocabulary, spool: IO[bytes]) -> None:
        request = self._request = plan.request
        self._index, self._vocabulary, self._scored_ends = index, vocabulary, plan.scored_ends
        self._one_call = isinstance(request, ChatRequest) and request.one_call
        self._reader, self._stops = Reader(plan.layout), StopScanner(request.stop)
        prompt, echo = plan.prompts[index // request.n], plan.echoes[index // request.n] if plan.echoes else ""
        has_scores = request.most_alternatives is not None
        self._scores = Scores(request, prompt.tokens, echo, vocabulary, spool) if has_scores else None
        # These four hold what has not been sent yet.
        self._echo, self._text, self._reasoning = echo, io.StringIO(), io.StringIO()
        self._calls: list[dict[str, Any]] = []
        self._call_count = 0
        self._role_sent = self._end_sent = False
        self.finish_reason: str | None = None
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    @property
    def has_news(self) -> bool:
        has_ended = self.finish_reason and not self._end_sent
        return bool(self._echo or self._text.tell() or self._reasoning.tell() or self._calls or has_ended)

    def add_prompt(self, stretch: Scored) -> None:
        assert self._scores is not None
        for token in stretch.tokens:
            self._scores.add_prompt(token)

    def add(self, token: Token) -> None:
        if self._scores is not None:
            self._scores.add(token)
        if token.id in self._scored_ends:
            self.end(Ended("stop", token.cached_tokens, token.id))
            return
        self.tokens, self.cached_tokens = self.tokens + 1, token.cached_tokens
        was_reasoning = self._reader.section == "reasoning"
        self._take(self._reader.feed(self._vocabulary.bytes_of(token.id)))
        self.reasoning_tokens += was_reasoning or self._reader.section == "reasoning"
        if self._stops.matched is not None or (self._call_count and self._one_call):
            self._finish("stop")

    def end(self, ended: Ended) -> None:
        self.tokens, self.cached_tokens = self.tokens + (ended.end_token is not None), ended.cached_tokens
        self._take(self._reader.feed(b"", last=True))
        self._finish(ended.reason if self._stops.matched is None else "stop")

    def take_news(self) -> dict[str, Any]:
        """What has not been sent yet, in OpenAI's shape for a choice."""
        text, reasoning, calls = self._echo + self._text.getvalue(), self._reasoning.getvalue(), self._calls
        self._echo, self._text, self._reasoning, self._calls = "", io.StringIO(), io.StringIO(), []
        self._end_sent = self.finish_reason is not None
        choice: dict[str, Any] = {"index": self._index, "finish_reason": self.finish_reason, "logprobs": None}
        if self._end_sent:
            choice["stop_reason"] = self._stops.matched
        if self._scores is not None:
            choice |= self._scores.take()
        if not isinstance(self._request, ChatRequest):
            return choice | {"text": text}
        message: dict[str, Any] = {"content": text or (None if calls else "")}
        if not self._role_sent:  # clients join the strings of successive deltas, the role included
            message["role"], self._role_sent = "assistant", True
        if reasoning:  # clients are split between the two names
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return choice | {"delta" if self._request.stream else "message": message}

    def _take(self, stretch: Stretch) -> None:
        if stretch.text:
            self._text.write(self._stops.feed(stretch.text))
        self._reasoning.write(stretch.reasoning)
        for call in stretch.calls[: 1 if self._one_call else None]:
            self._calls.append(call | {"index": self._call_count} if self._request.stream else call)
            self._call_count += 1

    def _finish(self, reason: str) -> None:
        self._text.write(self._stops.flush())
        self.finish_reason = "tool_calls" if self._call_count and reason == "stop" else reason
        if self._scores is not None:
            self._scores.flush()


def _tokens_in(happening: Event) -> int:
    return len(happening.tokens) if isinstance(happening, Scored) else 1


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Small pieces are sent together, and a long answer is never in memory as a whole."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= 4 * PIECE_BYTES:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)
