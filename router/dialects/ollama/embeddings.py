"""Ollama's two routes for embeddings, to and from OpenAI's."""

import math
import re
from dataclasses import dataclass

import orjson

from router.dialects.chat_request import AnswerPlan, Destination
from router.dialects.chat_stream import LARGEST_EVENT_BYTES
from router.dialects.documents import LARGEST_COUNT, Json, JsonObject, dump, without_nulls
from router.errors import ApiError

EMBEDDINGS_PATH = "/v1/embeddings"
_VECTOR = re.compile(rb'"embedding"\s*:\s*(\[[^\]]*+\])')


@dataclass(frozen=True)
class EmbedPlan(AnswerPlan):
    is_old_form: bool = False
    input_count: int = 0  # with none, it asks only for the model to be loaded or unloaded


def translate(document: Json, destination: Destination, is_old_form: bool) -> tuple[bytes, EmbedPlan]:
    request = JsonObject(document)
    name = "prompt" if is_old_form else "input"
    given = [request.get(name, str)] if is_old_form else request.strings(name)
    texts = given if given and request.fields.get(name) else []  # an empty string is no input, unless it is in a list
    fields = {
        "model": destination.name,
        "input": texts,
        "encoding_format": "float",
        "dimensions": max(0, request.integer("dimensions", -LARGEST_COUNT) or 0) or None,
        "truncate": False if request.get("truncate", bool) is False else None,
    }
    plan = EmbedPlan(destination.name, False, EMBEDDINGS_PATH, is_old_form, len(texts))
    return dump(without_nulls(fields)), plan


class EmbeddingsWriter:
    """Bytes in and bytes out, a vector at a time, since a whole answer may be hundreds of megabytes."""

    def __init__(self, plan: EmbedPlan) -> None:
        self._plan = plan
        self._unread = b""
        self._outline = bytearray()  # the answer so far, without its vectors
        self._count = 0

    def begin(self) -> bytes:
        return b'{"embedding":' if self._plan.is_old_form else b'{"embeddings":['

    def feed(self, data: bytes) -> bytes:
        *finished, self._unread = _VECTOR.split(self._unread + data)
        self._outline += b"".join(between + b'"embedding":0' for between in finished[::2])
        if len(self._unread) + len(self._outline) > LARGEST_EVENT_BYTES:
            raise _no_embeddings()
        return b"".join(map(self._vector, finished[1::2]))

    def end(self, total_ns: int, waited_ns: int) -> bytes:
        try:
            answer = orjson.loads(self._outline + self._unread)
            order = [item.get("index", index) for index, item in enumerate(answer["data"])]
            tokens = (answer.get("usage") or {}).get("prompt_tokens", 0)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _no_embeddings() from error
        if order != list(range(self._count)) or self._count != self._plan.input_count:
            raise _no_embeddings()
        figures = {"total_duration": total_ns, "load_duration": waited_ns, "prompt_eval_count": tokens}
        return b"}" if self._plan.is_old_form else b"]," + dump({"model": self._plan.model, **figures})[1:]

    def _vector(self, text: bytes) -> bytes:
        try:
            vector = orjson.loads(text)
            length = math.hypot(*vector)
        except (ValueError, TypeError) as error:
            raise _no_embeddings() from error
        # The newer route promises length 1, and its clients take a dot product for the cosine.
        if not self._plan.is_old_form and length and abs(length - 1) > 1e-5:
            text = dump([value / length for value in vector])
        self._count += 1
        return text if self._count == 1 else b"," + text


def empty_answer(plan: EmbedPlan) -> Json:
    return {"embedding": []} if plan.is_old_form else {"model": plan.model, "embeddings": []}


def _no_embeddings() -> ApiError:
    return ApiError(502, "worker_failed", "The model's server did not send one embedding for each input, in order.")
