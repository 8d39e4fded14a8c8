"""One choice of an answer: from the engine's tokens to what the client is told, and why it ended."""

from dataclasses import dataclass, field
from typing import Any

from workers.text.chat.prompts import PreparedPrompt
from workers.text.chat.reader import Reader, Stretch
from workers.text.chat.request import ChatRequest
from workers.text.chat.stops import StopScanner
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Ended, Token

# OpenAI's stand-in for minus infinity, which JSON can't carry.
LEAST_LOGPROB = -9999.0


@dataclass
class _Unsent:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)


class Choice:
    def __init__(self, index: int, plan: PreparedPrompt, vocabulary: Vocabulary) -> None:
        self._index, self._request, self._vocabulary = index, plan.request, vocabulary
        self._is_chat = isinstance(plan.request, ChatRequest)
        self._one_call = isinstance(plan.request, ChatRequest) and plan.request.one_call
        self._reader, self._stops = Reader(plan.layout), StopScanner(plan.request.stop)
        self._unsent = _Unsent(text=[plan.echo] if plan.echo else [])
        self._calls = self._text_offset = 0
        self._role_sent = self._end_sent = False
        self.finish_reason: str | None = None
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    @property
    def has_news(self) -> bool:
        unsent = self._unsent
        return bool(unsent.text or unsent.reasoning or unsent.calls or (self.finish_reason and not self._end_sent))

    def add(self, token: Token) -> None:
        self.tokens, self.cached_tokens = self.tokens + 1, token.cached_tokens
        if self._request.alternatives is not None:
            self._unsent.tokens.append(token)
        was_reasoning = self._reader.section == "reasoning"
        self._take(self._reader.feed(self._vocabulary.bytes_of(token.id)))
        self.reasoning_tokens += was_reasoning or self._reader.section == "reasoning"
        if self._stops.matched is not None or (self._calls and self._one_call):
            self._finish("stop")

    def end(self, ended: Ended) -> None:
        self.tokens, self.cached_tokens = self.tokens + (ended.end_token is not None), ended.cached_tokens
        self._take(self._reader.feed(b"", last=True))
        self._finish(ended.reason if self._stops.matched is None else "stop")

    def take_news(self) -> dict[str, Any]:
        """What has not been sent yet, in OpenAI's shape for a choice."""
        unsent, self._unsent = self._unsent, _Unsent()
        self._end_sent = self.finish_reason is not None
        choice: dict[str, Any] = {"index": self._index, "finish_reason": self.finish_reason, "logprobs": None}
        if self._end_sent:
            choice["stop_reason"] = self._stops.matched
        if self._request.alternatives is not None:
            scores = [self._scored(token) for token in unsent.tokens]
            choice["logprobs"] = {"content": scores, "refusal": None} if self._is_chat else self._as_columns(scores)
        if not self._is_chat:
            return choice | {"text": "".join(unsent.text)}
        return choice | {"delta" if self._request.stream else "message": self._message(unsent)}

    def _take(self, stretch: Stretch) -> None:
        if stretch.text and (text := self._stops.feed(stretch.text)):
            self._unsent.text.append(text)
        if stretch.reasoning:
            self._unsent.reasoning.append(stretch.reasoning)
        for call in stretch.calls[: 1 if self._one_call else None]:
            self._unsent.calls.append(call | {"index": self._calls} if self._request.stream else call)
            self._calls += 1

    def _finish(self, reason: str) -> None:
        if held := self._stops.flush():
            self._unsent.text.append(held)
        self.finish_reason = "tool_calls" if self._calls and reason == "stop" else reason

    def _message(self, unsent: _Unsent) -> dict[str, Any]:
        message: dict[str, Any] = {"content": "".join(unsent.text) or (None if unsent.calls else "")}
        if not self._role_sent:  # clients join the strings of successive deltas, the role included
            message["role"], self._role_sent = "assistant", True
        if unsent.reasoning:  # clients are split between the two names
            message["reasoning"] = message["reasoning_content"] = "".join(unsent.reasoning)
        if unsent.calls:
            message["tool_calls"] = unsent.calls
        return message

    def _scored(self, token: Token) -> dict[str, Any]:
        alternatives = [self._score(*alternative) for alternative in token.alternatives]
        return self._score(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _score(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._vocabulary.bytes_of(token)
        text = data.decode(errors="backslashreplace")  # a token may hold part of a character
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}

    def _as_columns(self, scores: list[dict[str, Any]]) -> dict[str, Any]:
        offsets = []
        for score in scores:
            offsets.append(self._text_offset)
            # A character counts at its first byte.
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in score["bytes"])
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [{top["token"]: top["logprob"] for top in score["top_logprobs"]} for score in scores],
            "text_offset": offsets,
        }
