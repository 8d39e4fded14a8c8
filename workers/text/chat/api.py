"""The routes of a text worker."""

import asyncio
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import unquote

from workers import media
from workers.contract.options import ChatOptions, VlmOptions
from workers.contract.protocol import ADAPTER_HEADER, PROMPT_TOKENS_HEADER, LoadSpec
from workers.runtime.errors import WorkerError
from workers.runtime.host import Host
from workers.runtime.server import Answer, Routes, Streamed, WorkerRequest
from workers.text import engine
from workers.text.chat.answers import Completion
from workers.text.chat.orders import Plan, Planner
from workers.text.chat.request import read_chat, read_text
from workers.text.chat.scores import spool_in
from workers.text.chat.vocabulary import Cancelled
from workers.text.engine.interface import EngineSettings

# A request holds a thread while it downloads media or waits for memory, and asyncio's own pool has only a few.
MAX_THREADS = 256

T = TypeVar("T")


class TextApi:
    def __init__(self, spec: LoadSpec, host: Host) -> None:
        options = (VlmOptions if spec.kind == "vlm" else ChatOptions).read(spec.options, spec.kind)
        settings = options.model_dump(include={field.name for field in dataclasses.fields(EngineSettings)})
        self._engine = engine.load(spec, host, EngineSettings(**settings))
        self._planner = Planner(self._engine, options, spec, host.memory)
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="request")
        self.routes: Routes = {
            "POST /v1/chat/completions": self._chat,
            "POST /v1/completions": self._text,
            "POST /tokenize": self._tokenize,
        }

    async def _chat(self, request: WorkerRequest) -> Answer:
        return await self._answer(request, lambda body, left: self._planner.chat(read_chat(body), request.key, left))

    async def _text(self, request: WorkerRequest) -> Answer:
        return await self._answer(request, lambda body, left: self._planner.text(read_text(body), left))

    async def _tokenize(self, request: WorkerRequest) -> Answer:
        return await self._apart(request, lambda body, left: self._count(body, request.key, left))

    def _count(self, body: dict[str, Any], key: str, left: Cancelled) -> dict[str, Any]:
        if "content" in body:  # llama.cpp's form
            body = {"prompt": body["content"], "add_special_tokens": body.get("add_special", False)}
        try:
            if "prompt" not in body:
                tokens = self._planner.prompts.chat(read_chat(body), key, left).prompt.tokens
            elif len((request := read_text(body)).prompt) == 1:
                tokens = self._planner.prompts.text(request.prompt[0], request, left)
            else:
                raise WorkerError("Send one prompt at a time to /tokenize.")
        except WorkerError as error:
            if error.code != "context_length_exceeded":
                raise
            return {"count": error.fields["prompt_tokens"], "estimated": True}
        return {"count": len(tokens), "tokens": list(tokens)}  # the router reads only the first

    async def _answer(self, request: WorkerRequest, make_plan: Callable[[dict[str, Any], Cancelled], Plan]) -> Answer:
        def prepare(body: dict[str, Any], left: Cancelled) -> Plan:
            plan = make_plan(body, left)
            adapter = self._engine.adapter(unquote(request.http.headers.get(ADAPTER_HEADER, "")), left)
            return dataclasses.replace(
                plan, order=lambda index: dataclasses.replace(plan.order(index), adapter=adapter)
            )

        plan = await self._apart(request, prepare)
        spool = request.cleanup.enter_context(spool_in(media.scratch_folder(request.spec)))
        completion = Completion(plan, request, self._engine, self._planner.vocabulary, spool)
        request.cleanup.callback(completion.cancel)
        if not plan.request.stream:
            return await completion.whole()
        return Streamed(completion.events(request.host), headers={PROMPT_TOKENS_HEADER: str(plan.prompt_tokens)})

    async def _apart(self, request: WorkerRequest, work: Callable[[dict[str, Any], Cancelled], T]) -> T:
        """Run `work` on the body, on a thread, so that it pauses no stream. It is told when its client has left."""
        left = threading.Event()
        future = self._threads.submit(work, await request.json(), left.is_set)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            left.set()
            # The server has the worker rest when a request ends, and this work may go on for longer.
            future.add_done_callback(lambda _: request.host.post(lambda: None))
            raise
        finally:
            del future  # it holds an error, whose traceback holds this frame
