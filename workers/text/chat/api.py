"""The routes of a text worker."""

import asyncio
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from workers.contract.options import ChatOptions, VlmOptions
from workers.contract.protocol import PROMPT_TOKENS_HEADER, LoadSpec
from workers.runtime.errors import WorkerError
from workers.runtime.host import Host
from workers.runtime.server import Answer, Routes, Streamed, WorkerRequest
from workers.text import engine
from workers.text.chat.answers import Completion
from workers.text.chat.prompts import Planner, PreparedPrompt
from workers.text.chat.request import read_chat, read_text
from workers.text.chat.vocabulary import Cancelled
from workers.text.engine.interface import EngineSettings

# A request holds a thread while it downloads media or waits for memory, and asyncio's own pool has only a few.
MAX_THREADS = 256

T = TypeVar("T")


class TextApi:
    def __init__(self, spec: LoadSpec, host: Host) -> None:
        options = (VlmOptions if spec.kind == "vlm" else ChatOptions).read(spec.options, spec.kind)
        settings = options.model_dump(include={field.name for field in dataclasses.fields(EngineSettings)})
        if options.prompt_cache_size is None:
            settings["prompt_cache_size"] = 10
        self._host = host
        self._engine = engine.load(spec, host, EngineSettings(**settings))
        self._planner = Planner(self._engine, options, spec, host.memory)
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="request")
        self._answering = 0
        self.routes: Routes = {
            "POST /v1/chat/completions": self._chat,
            "POST /v1/completions": self._text,
            "POST /tokenize": self._tokenize,
        }

    async def _chat(self, request: WorkerRequest) -> Answer:
        body = await request.json()
        return await self._answer(request, await self._apart(lambda left: self._planner.chat(read_chat(body), left)))

    async def _text(self, request: WorkerRequest) -> Answer:
        body = await request.json()
        return await self._answer(request, await self._apart(lambda left: self._planner.text(read_text(body), left)))

    async def _tokenize(self, request: WorkerRequest) -> Answer:
        body = await request.json()
        answer = await self._apart(lambda left: self._count(body, left))
        self._threads.submit(self._rest)
        return answer

    def _count(self, body: dict[str, Any], left: Cancelled) -> dict[str, Any]:
        if "content" in body:  # llama.cpp's form
            body = {"prompt": body["content"], "add_special_tokens": body.get("add_special", False)}
        try:
            if "prompt" in body:
                prompt, _ = self._planner.text_prompt(read_text(body), left)
            else:
                prompt, _ = self._planner.chat_prompt(read_chat(body), left)
        except WorkerError as error:
            if error.code != "context_length_exceeded":
                raise
            return {"count": error.fields["prompt_tokens"], "estimated": True}
        return {"count": len(prompt.tokens), "tokens": list(prompt.tokens)}  # the router reads only the first

    async def _answer(self, request: WorkerRequest, plan: PreparedPrompt) -> Answer:
        completion = Completion(plan, self._planner.vocabulary, request.model)
        self._answering += 1
        request.cleanup.callback(self._end, completion)
        completion.start(self._engine, request.priority, request.key)
        if not plan.request.stream:
            return await completion.whole()
        headers = {PROMPT_TOKENS_HEADER: str(len(plan.orders[0].prompt.tokens))}
        return Streamed(completion.events(self._host), headers=headers)

    def _end(self, completion: Completion) -> None:
        self._answering -= 1
        completion.cancel()

    async def _apart(self, work: Callable[[Cancelled], T]) -> T:
        """Run `work` on a thread, so that it pauses no stream. It is told when its client has left."""
        left = threading.Event()
        future = self._threads.submit(work, left.is_set)
        try:
            return await asyncio.wrap_future(future)
        except BaseException:
            left.set()
            future.add_done_callback(lambda _: self._threads.submit(self._rest))
            raise

    def _rest(self) -> None:
        """The engine gives memory back after its own work, and never hears of a request that ends before it."""
        if not self._answering:
            self._host.memory.rest()
