"""Answers to /v1/chat/completions and /v1/completions, in OpenAI's shapes."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from workers.chat.reading import Delta, chat_deltas, text_deltas
from workers.chat.request import ChatRequest, TextRequest, read_chat, read_text
from workers.chat.upstream import Engine, Token
from workers.payloads import event
from workers.text.old_refusals import refuse_absurd_prompt
from workers.text.server import Answer, Call, Events

# While a long prompt is read or a tool call is written, a comment keeps clients and proxies from timing out.
QUIET_SECONDS = 5

# OpenAI's stand-in for minus infinity, which JSON can't carry.
LEAST_LOGPROB = -9999.0


class ChatApi:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def answer(self, call: Call) -> Answer:
        request = read_chat(call.body) if call.path == "/v1/chat/completions" else read_text(call.body)
        refuse_absurd_prompt(call.size_bytes, self._engine.context_tokens)
        completion = _Completion(self._engine, request, call.model)
        return completion.events() if request.stream else await completion.whole()


class _Completion:
    def __init__(self, engine: Engine, request: ChatRequest | TextRequest, model: str) -> None:
        self._engine = engine
        self._request = request
        self._chat = isinstance(request, ChatRequest)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._usage: dict[str, Any] = {}
        self._role_sent = False
        self._calls_sent = 0
        self._text_offset = 0

    async def whole(self) -> dict[str, Any]:
        answer = Delta()
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                answer.extend(delta)
        return {**self._head, "choices": [self._choice(answer)], "usage": self._usage}

    async def events(self) -> Events:
        written_at = time.monotonic()
        unsent = Delta()
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                unsent.extend(delta)
                if unsent.text or unsent.reasoning or unsent.calls or unsent.finish_reason:
                    yield event({**self._head, "choices": [self._choice(unsent)]})
                    unsent = Delta()
                elif time.monotonic() - written_at >= QUIET_SECONDS:
                    yield b": working\n\n"
                else:
                    continue
                written_at = time.monotonic()
        if self._request.stream_options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    async def _deltas(self) -> AsyncGenerator[Delta, None]:
        request = self._request
        job = self._engine.submit(request)
        answer_tokens = 0
        try:
            await job.start()
            decode = self._engine.tokenizer.decode
            source = (
                chat_deltas(job, request) if isinstance(request, ChatRequest) else text_deltas(job, request, decode)
            )
            async for delta in source:
                answer_tokens += len(delta.tokens)
                yield delta
        finally:
            job.cancelled = True
        prompt_tokens = len(job.prompt)
        self._usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": answer_tokens,
            "total_tokens": prompt_tokens + answer_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "finish_reason": delta.finish_reason, "logprobs": None}
        if self._request.alternatives is not None:
            choice["logprobs"] = self._chat_logprobs(delta.tokens) if self._chat else self._text_logprobs(delta.tokens)
        if not self._chat:
            return {**choice, "text": delta.text}
        return {**choice, "delta" if self._request.stream else "message": self._message(delta)}

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"content": delta.text or (None if delta.calls else "")}
        if not self._role_sent:
            message["role"], self._role_sent = "assistant", True
        if delta.reasoning:  # clients are split between the two names
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls and self._request.stream:
            message["tool_calls"] = [{**call, "index": at} for at, call in enumerate(delta.calls, self._calls_sent)]
            self._calls_sent += len(delta.calls)
        elif delta.calls:
            message["tool_calls"] = delta.calls
        return message

    def _scored(self, token_id: int, logprob: float) -> dict[str, Any]:
        text = self._engine.tokenizer.decode([token_id])
        whole = "\ufffd" not in text  # a token may hold part of a character
        return {"token": text, "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(text.encode()) if whole else None}

    def _chat_logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        content = [
            {
                **self._scored(token.id, token.logprob),
                "top_logprobs": [self._scored(*top) for top in token.alternatives],
            }
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        scores = self._chat_logprobs(tokens)["content"]
        offsets = []
        for score in scores:
            offsets.append(self._text_offset)
            self._text_offset += len(score["token"])
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [{top["token"]: top["logprob"] for top in score["top_logprobs"]} for score in scores],
            "text_offset": offsets,
        }
