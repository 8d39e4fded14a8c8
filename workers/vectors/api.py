"""The routes of the `embedding` and `rerank` workers."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from workers import media
from workers.contract.options import Positive, VectorOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError, unsupported
from workers.runtime.fields import JsonFields
from workers.runtime.host import Host
from workers.runtime.payloads import to_json
from workers.runtime.server import Answer, Routes, Streamed, WorkerRequest
from workers.text.chat import attachments
from workers.text.chat.request import ANOTHER_MODEL, Refusals, refuse_unsupported
from workers.vectors.models import Embedder, Item, Reranker
from workers.vectors.steps import Batches, Cancelled, Steps

MAX_INPUTS = 2048
VECTORS_PER_CHUNK = 32
# How many tokens an image or a video is taken to become, for the estimate of its step.
MEDIA_TOKENS = 1024
PROCESSOR_BYTES_PER_PIXEL = 16

_REFUSED: Refusals = {
    **ANOTHER_MODEL,
    "max_tokens_per_doc": ((), "Shorten the documents, or set the model's option `max_length`."),
    "rank_fields": ((["text"],), "Put what is to be ranked in each document's `text`."),
}

Given = str | dict[str, Any]
# Takes the query, if there is one, and a batch. Gives a result for each of the batch, and a count of tokens.
Work = Callable[[Item, Sequence[Item]], tuple[list[Any], int]]


class EmbeddingRequest(JsonFields):
    input: Annotated[list[Given], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: Any = True  # only `false` counts: Cohere's and NVIDIA's clients send words here, such as "END"


class RerankRequest(JsonFields):
    query: Given
    documents: Annotated[list[Given], Field(min_length=1, max_length=MAX_INPUTS)]
    instruction: str | None = None
    top_n: Positive | None = None
    return_documents: bool = False


def warm() -> None:
    for fields in (EmbeddingRequest, RerankRequest):
        fields.model_rebuild(force=True)


class VectorApi:
    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self._spec = spec
        options = VectorOptions.read(spec.options, spec.kind)
        self._batch_size = options.batch_size
        self._steps = Steps(host)
        self._model = self._steps.load(lambda: (Embedder if spec.kind == "embedding" else Reranker)(spec, options))
        self._batches = Batches(self._model.config, host)
        self.routes: Routes
        if isinstance(self._model, Embedder):
            self.routes = {"POST /v1/embeddings": partial(self._embed, self._model)}
        elif isinstance(self._model, Reranker):
            self.routes = {"POST /v1/rerank": partial(self._rerank, self._model)}

    async def _embed(self, model: Embedder, request: WorkerRequest) -> Answer:
        body = await request.json()
        refuse_unsupported(body, _REFUSED)
        given = body.get("input")
        if isinstance(given, list) and any(isinstance(item, int | list) for item in given):
            # They come from OpenAI's tokenizer, and would mean other words to this model.
            raise unsupported("token ids as `input`", "Send text. In LangChain, set check_embedding_ctx_length=False.")
        fields = EmbeddingRequest.read(body | {"input": [given]} if isinstance(given, str | dict) else body)
        items, lengths = await self._shortened([_input(each) for each in fields.input], request)
        if fields.truncate is False and (over := [at for at, size in enumerate(lengths) if size > model.max_tokens]):
            message = f"Input {over[0]} is longer than the {model.max_tokens} tokens that the model reads. Shorten it."
            raise WorkerError(message, "context_length_exceeded", fields={"context_length": model.max_tokens})

        def work(_: Item, batch: Sequence[Item]) -> tuple[list[Any], int]:
            vectors, tokens = model.embed(batch)
            return [_resized(vector, fields.dimensions) for vector in vectors], tokens

        vectors, usage = await self._in_batches(work, Item(), items, lengths, request)
        request.cleanup.callback(self._steps.rest_soon)
        head = {"object": "list", "model": request.model, "usage": usage}
        if len(vectors) <= VECTORS_PER_CHUNK:
            return head | {"data": _listed(vectors, 0, fields.encoding_format)}
        return Streamed(_in_chunks(head, vectors, fields.encoding_format), "application/json")

    async def _rerank(self, model: Reranker, request: WorkerRequest) -> Answer:
        body = await request.json()
        refuse_unsupported(body, _REFUSED)
        fields = RerankRequest.read(body)
        query = _ranked(fields.query, "query")
        if query == Item():
            raise WorkerError("Send a `query` that isn't empty.")
        given = [query, *(_ranked(each, f"documents[{at}]") for at, each in enumerate(fields.documents))]
        (query, *documents), (query_length, *lengths) = await self._shortened(given, request)
        work = partial(model.score, instruction=(fields.instruction or "").strip() or None)
        pair_lengths = [query_length + length for length in lengths]
        scores, usage = await self._in_batches(work, query, documents, pair_lengths, request)
        results = []
        for index in sorted(range(len(scores)), key=lambda at: -scores[at])[: fields.top_n]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if fields.return_documents:
                document = fields.documents[index]
                result["document"] = {"text": document} if isinstance(document, str) else document
            results.append(result)
        return {"results": results, "model": request.model, "usage": usage}

    async def _shortened(self, items: list[Item], request: WorkerRequest) -> tuple[list[Item], list[int]]:
        """The items with no more text than is needed, and their counts of tokens."""

        def shorten(batch: list[Item], _: Cancelled) -> list[tuple[str, int]]:
            return [self._model.shortened(item.text) if item.text or not item.has_media else ("", 0) for item in batch]

        found: list[tuple[str, int]] = []
        for start in range(0, len(items), self._batch_size):
            found += await self._steps.run(partial(shorten, items[start : start + self._batch_size]), request.rank)
        return [replace(item, text=text) for item, (text, _) in zip(items, found, strict=True)], [n for _, n in found]

    async def _in_batches(
        self, work: Work, query: Item, items: list[Item], lengths: list[int], request: WorkerRequest
    ) -> tuple[list[Any], dict[str, int]]:
        """Texts of like length share a batch, so that little of it is padding. An item with media has its own."""
        lengths = [min(length, self._model.max_tokens) for length in lengths]
        waiting = sorted(range(len(items)), key=lambda at: (not items[at].has_media, -lengths[at]))
        results: dict[int, Any] = {}
        total = 0
        while waiting:
            if query.has_media or items[waiting[0]].has_media:
                with ExitStack() as files:
                    pair = [await asyncio.to_thread(self._opened, each, files) for each in (query, items[waiting[0]])]
                    found, tokens = await self._steps.run(partial(self._with_media, work, pair), request.rank)
            else:
                batch = [items[at] for at in waiting[: self._batch_size]]
                sizes = [lengths[at] for at in waiting[: self._batch_size]]
                step = partial(self._batches.run, sizes, partial(_first, work, query, batch))
                found, tokens = await self._steps.run(step, request.rank)
            results.update(zip(waiting, found, strict=False))
            waiting, total = waiting[len(found) :], total + tokens
        return [results[at] for at in range(len(items))], {"prompt_tokens": total, "total_tokens": total}

    def _opened(self, item: Item, files: ExitStack) -> Item:
        if item.image is not None:
            item = replace(item, image=files.enter_context(media.open_image(item.image, self._spec)))
        if item.video is not None:
            folder = files.enter_context(media.scratch(self._spec))
            item = replace(item, video=media.video(item.video, self._spec, folder))
        return item

    def _with_media(self, work: Work, pair: list[Item], cancelled: Cancelled) -> tuple[list[Any], int]:
        def decode_and_work(_: int) -> tuple[list[Any], int]:
            query, item = (replace(each, image=each.image and media.decode_image(each.image)) for each in pair)
            return work(query, [item])

        pictures = [each.image for each in pair if each.image]
        extra_bytes = attachments.decoding_bytes(pictures)
        extra_bytes += sum(picture.width * picture.height for picture in pictures) * PROCESSOR_BYTES_PER_PIXEL
        extra_bytes += sum(attachments.VIDEO_BYTES for each in pair if each.video)
        return self._batches.run([MEDIA_TOKENS], decode_and_work, cancelled, extra_bytes)


def _first(work: Work, query: Item, batch: list[Item], count: int) -> tuple[list[Any], int]:
    return work(query, batch[:count])


def _url(given: dict[str, Any], *names: str) -> object:
    source = next((given[name] for name in names if given.get(name)), None)
    return source.get("url") if isinstance(source, dict) else source


def _input(given: Given) -> Item:
    if isinstance(given, str):
        return Item(image=given) if given.startswith("data:image/") else Item(given)
    if (image := _url(given, "image_url", "image", "url")) is None:
        raise WorkerError("Give `input` as strings, or as image objects with a URL.")
    return Item(image=image)


def _ranked(given: Given, name: str) -> Item:
    if isinstance(given, str):
        return Item(given.strip())
    text = given.get("text")
    item = Item(text.strip() if isinstance(text, str) else "", _url(given, "image", "image_url"))
    item = replace(item, video=_url(given, "video", "video_url"))
    if not (isinstance(text, str) or item.has_media):
        raise WorkerError(f"Give `{name}` as a string, or as an object with `text`, `image` or `video`.")
    return item


def _resized(vector: Any, dimensions: int | None) -> Any:
    size = vector.shape[-1]
    if dimensions is None or dimensions == size:
        return vector
    if dimensions > size:
        raise WorkerError(f"Set `dimensions` to {size} or less, which is all that this model has.")
    start = vector[..., :dimensions]
    return start / np.maximum(np.linalg.norm(start, axis=-1, keepdims=True), np.float32(1e-12))


def _listed(vectors: list[Any], start: int, encoding: str) -> list[dict[str, Any]]:
    chunk = vectors[start : start + VECTORS_PER_CHUNK]
    if encoding == "base64":
        chunk = [base64.b64encode(vector.tobytes()).decode() for vector in chunk]
    return [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(chunk, start)]


async def _in_chunks(head: dict[str, Any], vectors: list[Any], encoding: str) -> AsyncGenerator[bytes, None]:
    """As JSON, vectors take five times their size, so a large answer is never in memory whole."""
    yield to_json(head).removesuffix(b"}") + b',"data":['
    for start in range(0, len(vectors), VECTORS_PER_CHUNK):
        yield b"," * (start > 0) + to_json(_listed(vectors, start, encoding))[1:-1]
    yield b"]}"
