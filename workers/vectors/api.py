"""The routes of the `embedding` and `rerank` workers."""

import asyncio
import base64
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from aiohttp import web
from pydantic import Field

from workers import media
from workers.contract.options import Positive, VectorOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError, unsupported
from workers.runtime.estimates import Correction
from workers.runtime.fields import ANOTHER_MODEL, JsonFields, Refusals, refuse_unsupported
from workers.runtime.host import Host
from workers.runtime.payloads import to_json
from workers.runtime.server import Answer, Routes, Streamed, WorkerRequest
from workers.runtime.tasks import Tasks
from workers.vectors.models import Embedder, Item, Reranker, input_bytes

MAX_INPUTS = 2048
MOST_OVERTAKEN_SECONDS = 2.0
MARGIN = 1.2
CHUNK_BYTES = 2**18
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
        self._tasks = Tasks(host, MOST_OVERTAKEN_SECONDS)
        self._model = self._tasks.load(lambda: (Embedder if spec.kind == "embedding" else Reranker)(spec, options))
        self._correction = Correction(MARGIN)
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
        request.report_usage(prompt_tokens=usage["total_tokens"])
        head = {"object": "list", "model": request.model, "usage": usage}
        return _listing(head, "data", _listed(vectors, fields.encoding_format))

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
        request.report_usage(prompt_tokens=usage["total_tokens"])
        results = []
        for index in sorted(range(len(scores)), key=lambda at: -scores[at])[: fields.top_n]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if fields.return_documents:
                document = fields.documents[index]
                result["document"] = {"text": document} if isinstance(document, str) else document
            results.append(result)
        return _listing({"model": request.model, "usage": usage}, "results", results)

    async def _shortened(self, items: list[Item], request: WorkerRequest) -> tuple[list[Item], list[int]]:
        """The items with no more text than is needed, and their counts of tokens."""

        def shorten(batch: list[Item]) -> list[tuple[str, int]]:
            read = partial(self._model.shortened, cover=self._cover)
            return [read(item.text) if item.text or not item.has_media else ("", 0) for item in batch]

        found: list[tuple[str, int]] = []
        for start in range(0, len(items), self._batch_size):
            found += await self._tasks.call(partial(shorten, items[start : start + self._batch_size]), request.rank)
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
                    found, tokens = await self._tasks.call(partial(self._with_media, work, pair), request.rank)
            else:
                batch = [items[at] for at in waiting[: self._batch_size]]
                step = partial(self._with_texts, work, query, batch, lengths[waiting[0]])
                found, tokens = await self._tasks.call(step, request.rank)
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

    def _with_texts(self, work: Work, query: Item, batch: list[Item], tokens: int) -> tuple[list[Any], int]:
        """For as many of the batch as there is room for, at least one. Each is padded to `tokens`."""
        each_bytes, correction = input_bytes(self._model.shape, tokens), self._correction
        lowest_bytes = correction.corrected(each_bytes) / MARGIN
        count = int(
            self._tasks.fit(lambda size: correction.corrected(int(size) * each_bytes), len(batch), 1, lowest_bytes)
        )
        with correction.measuring(count * each_bytes):
            return work(query, batch[:count])

    def _with_media(self, work: Work, pair: list[Item]) -> tuple[list[Any], int]:
        pictures = [each.image for each in pair if each.image]
        size_bytes = self._correction.corrected(input_bytes(self._model.shape, MEDIA_TOKENS)) + media.decoding_bytes(
            pictures
        )
        size_bytes += sum(picture.width * picture.height for picture in pictures) * PROCESSOR_BYTES_PER_PIXEL
        size_bytes += sum(media.VIDEO_BYTES for each in pair if each.video)
        self._cover(size_bytes)
        query, item = (replace(each, image=each.image and media.decode_image(each.image)) for each in pair)
        return work(query, [item])

    def _cover(self, size_bytes: float) -> None:
        """For work that can't be made smaller."""
        self._tasks.fit(lambda _: size_bytes, 1, 1, size_bytes)


def _url(given: dict[str, Any], *names: str) -> object:
    source = next((given[name] for name in names if given.get(name)), None)
    return source.get("url") if isinstance(source, dict) else source


def _input(given: Given) -> Item:
    if isinstance(given, str):
        return Item(image=given) if media.is_image_data_url(given) else Item(given)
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


def _listed(vectors: list[Any], encoding: str) -> Iterator[dict[str, Any]]:
    for index, vector in enumerate(vectors):
        embedding = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector
        yield {"object": "embedding", "index": index, "embedding": embedding}


def _listing(head: dict[str, Any], name: str, items: Iterable[dict[str, Any]]) -> Answer:
    """As JSON, vectors take five times their size. So a large answer is made as the client reads it."""

    def chunks() -> Iterator[bytes]:
        chunk = bytearray(to_json(head | {name: []}).removesuffix(b"]}"))
        for index, item in enumerate(items):
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
            chunk += b"," * (index > 0) + to_json(item)
        yield bytes(chunk + b"]}")

    async def stream(*start: bytes) -> AsyncGenerator[bytes, None]:
        for chunk in itertools.chain(start, rest):
            yield chunk

    first = next(rest := chunks())
    if second := next(rest, None):
        return Streamed(stream(first, second), "application/json")
    return web.Response(body=first, content_type="application/json")
