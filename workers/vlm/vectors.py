"""Embeddings and reranking.

mlx-vlm's own routes run a whole request as one step on any thread. Here requests take turns on the thread that loaded
the model, a batch at a time, which bounds memory, reports progress and ends the work of a client that has left.
"""

import asyncio
import base64
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import mlx.core as mx
import numpy as np
from pydantic import Field

from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host
from workers.precision import widen
from workers.text.fields import REFUSED, Fields, Options, Positive, Refusals, read_options, refuse_unsupported
from workers.text.old_refusals import unsupported
from workers.text.server import Answer, Call
from workers.vlm import media, upstream

MAX_INPUTS = 2048
# Models read 8,192 tokens at most. Tokenizing megabytes only to drop them would hold up every other request.
MAX_CHARACTERS = 200_000

_REFUSED: Refusals = {
    **REFUSED,
    "max_tokens_per_doc": ((), "Shorten the documents."),
    "rank_fields": ((["text"],), "Put what is to be ranked in each document's `text`."),
}

Item = str | dict[str, Any]
T = TypeVar("T")


class VectorOptions(Options):
    batch_size: Positive = 16


class EmbeddingRequest(Fields):
    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None


class RerankRequest(Fields):
    query: Item
    documents: Annotated[list[Item], Field(min_length=1, max_length=MAX_INPUTS)]
    instruction: str | None = None
    top_n: Positive | None = None
    return_documents: bool = False


class VectorApi:
    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self._spec, self._host = spec, host
        self._batch_size = read_options(VectorOptions, spec.options, spec.kind).batch_size
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="inference")
        self._model, self._processor, self._config = self._thread.submit(self._load).result()
        self._busy = threading.Lock()
        host.on_stop(lambda: self._busy.acquire(timeout=1))  # lets the batch under way end, and no other begin

    def _load(self) -> tuple[Any, Any, Any]:
        model, processor, config = upstream.load(self._spec)
        if self._spec.float32:
            widen(model)
        mx.eval(model.parameters())
        return model, processor, config

    async def answer(self, call: Call) -> Answer:
        refuse_unsupported(call.body, _REFUSED)
        try:
            answer, tokens = await (
                self._embed(call.body) if self._spec.kind == "embedding" else self._rerank(call.body)
            )
        except ValueError as error:  # how mlx-vlm reports input that the model can't take
            raise ApiError(f"Correct the request. {error}") from None
        return {**answer, "model": call.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    async def _infer(self, function: Callable[..., T], *args: Any) -> T:
        def step() -> T:
            with self._busy:
                return function(self._model, self._processor, *args)

        result = await asyncio.get_running_loop().run_in_executor(self._thread, step)
        self._host.progress()
        return result

    async def _embed(self, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
        given = body.get("input")
        if isinstance(given, list) and any(isinstance(item, int | list) for item in given):
            # They come from OpenAI's tokenizer, and would mean other words to this model.
            raise unsupported("token ids as `input`", "Send text. In LangChain, set check_embedding_ctx_length=False.")
        request = EmbeddingRequest.read(body | {"input": [given]} if isinstance(given, str | dict) else body)
        items = upstream.embedding_items(request.input)
        vectors: dict[int, Any] = {}
        tokens = 0
        for index, (kind, source) in enumerate(items):
            if kind == "image":
                image = await asyncio.to_thread(media.image, source, self._spec)
                (vector,), count = await self._infer(upstream.embed_images, [image])
                vectors[index], tokens = _encoded(vector, request), tokens + count
        # Texts of like length share a batch, so that little of it is padding.
        texts = sorted((index for index in range(len(items)) if index not in vectors), key=lambda at: len(items[at][1]))
        for batch in self._batches(texts):
            found, count = await self._infer(upstream.embed_texts, [items[at][1][:MAX_CHARACTERS] for at in batch])
            vectors.update(zip(batch, (_encoded(vector, request) for vector in found), strict=True))
            tokens += count
        data = [{"object": "embedding", "index": index, "embedding": vectors[index]} for index in range(len(items))]
        return {"object": "list", "data": data}, tokens

    async def _rerank(self, body: dict[str, Any]) -> tuple[dict[str, Any], int]:
        request = RerankRequest.read(body)
        documents = [upstream.rerank_item(item, f"documents[{at}]") for at, item in enumerate(request.documents)]
        scores: list[float] = []
        tokens = 0
        with media.scratch(self._spec) as folder:
            opened = partial(self._opened, folder=folder)
            (query,) = await asyncio.to_thread(opened, [upstream.rerank_item(request.query, "query")])
            for batch in self._batches(documents):
                items = await asyncio.to_thread(opened, batch)
                instruction = request.instruction or None
                found, count = await self._infer(upstream.score_documents, self._config, query, items, instruction)
                scores, tokens = scores + found, tokens + count
        results = []
        for index in sorted(range(len(scores)), key=lambda at: -scores[at])[: request.top_n]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if request.return_documents:
                document = request.documents[index]
                result["document"] = {"text": document} if isinstance(document, str) else document
            results.append(result)
        return {"results": results}, tokens

    def _opened(self, items: list[Any], folder: str) -> list[Any]:
        return [
            dataclasses.replace(
                item,
                text=item.text and item.text[:MAX_CHARACTERS],
                image=item.image and media.image(item.image, self._spec),
                video=item.video and media.video(item.video, self._spec, folder),
            )
            for item in items
        ]

    def _batches(self, items: list[T]) -> list[list[T]]:
        return [items[start : start + self._batch_size] for start in range(0, len(items), self._batch_size)]


def _encoded(values: list[float], request: EmbeddingRequest) -> Any:
    vector = np.asarray(values, dtype="<f4")
    size = vector.shape[-1]
    if request.dimensions is not None and request.dimensions != size:
        if request.dimensions > size:
            raise ApiError(f"Set `dimensions` to {size} or less, which is all that this model has.")
        vector = vector[..., : request.dimensions]
        vector = vector / np.maximum(np.linalg.norm(vector, axis=-1, keepdims=True), np.float32(1e-12))
    return base64.b64encode(vector.tobytes()).decode() if request.encoding_format == "base64" else vector.tolist()
