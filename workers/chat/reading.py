"""From a job's tokens to what the client is told: text, reasoning, tool calls and why the answer ended."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from workers.chat.request import ChatRequest, TextRequest
from workers.chat.upstream import Job, Markup, Token
from workers.text.stops import StopScanner

Decode = Callable[[list[int]], str]


@dataclass
class Delta:
    """A stretch of the answer. One without tokens marks a step through the prompt."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.tokens += later.tokens
        self.finish_reason = later.finish_reason


async def chat_deltas(job: Job, request: ChatRequest) -> AsyncGenerator[Delta, None]:
    markup = Markup(job, request.offered_tools)
    stops = StopScanner(request.stop)
    call_text = ""
    called = False
    async for token in job.tokens():
        if token is None:
            yield Delta()
            continue
        delta = Delta(tokens=[token], finish_reason=token.finish_reason)
        last = token.finish_reason is not None
        # The empty section at the end closes a call in a format that has no closing marker.
        for section, text in markup.split(token.text, last) + [("normal", "")] * last:
            if section == "tool":
                call_text += text
                continue
            if call_text:
                calls = markup.calls(call_text)
                delta.calls += calls
                if not calls:  # the client is better off seeing it than getting an empty answer
                    delta.text += stops.feed(call_text)
                call_text = ""
            if section == "reasoning":
                delta.reasoning += text
            else:
                delta.text += stops.feed(text)
        called = called or bool(delta.calls)
        if called and not request.parallel_tool_calls:
            delta.calls, delta.finish_reason = delta.calls[:1], "stop"
        _finish(delta, stops)
        if called and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        yield delta
        if delta.finish_reason:
            return


async def text_deltas(job: Job, request: TextRequest, decode: Decode) -> AsyncGenerator[Delta, None]:
    """The plain continuation, with any markers left in."""
    stops = StopScanner(request.stop)
    if request.echo:
        yield Delta(text=request.prompt if isinstance(request.prompt, str) else decode(request.prompt))
    opening: list[int] | None = job.prompt[-1:]
    async for token in job.tokens():
        if token is None:
            yield Delta()
            continue
        text = token.text
        if opening is not None:
            opening.append(token.id)
            if text:
                # The detokenizer drops a leading space, which suits a chat turn but joins a continuation to its prompt.
                if decode(opening) == f"{decode(opening[:1])} {text}":
                    text = f" {text}"
                opening = None
        delta = Delta(text=stops.feed(text), tokens=[token], finish_reason=token.finish_reason)
        _finish(delta, stops)
        yield delta
        if delta.finish_reason:
            return


def _finish(delta: Delta, stops: StopScanner) -> None:
    if stops.matched is not None:
        delta.finish_reason = "stop"
    elif delta.finish_reason:
        delta.text += stops.flush()
