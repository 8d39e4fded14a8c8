"""Ollama's two routes for embeddings, to and from OpenAI's."""

import math
from dataclasses import dataclass

from router.dialects.chat_request import Destination, Plan
from router.dialects.documents import Json, JsonObject, dump, without_nulls
from router.errors import ApiError

EMBEDDINGS_PATH = "/v1/embeddings"


@dataclass(frozen=True)
class EmbedPlan(Plan):
    is_old_form: bool = False
    is_empty: bool = False  # it asks only for the model to be loaded or unloaded


def translate(document: Json, destination: Destination, is_old_form: bool) -> tuple[bytes, EmbedPlan]:
    request = JsonObject(document)
    texts = [request.get("prompt", str) or ""] if is_old_form else request.strings("input") or [""]
    fields = {
        "model": destination.name,
        "input": texts,
        "encoding_format": "float",
        "dimensions": request.integer("dimensions", 0) or None,
        "truncate": False if request.get("truncate", bool) is False else None,
    }
    plan = EmbedPlan(destination.name, False, EMBEDDINGS_PATH, is_old_form, is_empty=texts == [""])
    return dump(without_nulls(fields)), plan


def translate_answer(answer: Json, plan: EmbedPlan, total_ns: int, waited_ns: int) -> tuple[bytes, None]:
    try:
        vectors = [item["embedding"] for item in sorted(answer["data"], key=lambda item: item.get("index", 0))]
        if plan.is_old_form:
            return dump({"embedding": vectors[0] if vectors else []}), None
        figures = {
            "total_duration": total_ns,
            "load_duration": waited_ns,
            "prompt_eval_count": (answer.get("usage") or {}).get("prompt_tokens", 0),
        }
        return dump({"model": plan.model, "embeddings": list(map(_unit_length, vectors)), **figures}), None
    except (KeyError, TypeError, AttributeError) as error:
        raise ApiError(502, "worker_failed", "The model's server sent no list of embeddings.") from error


def _unit_length(vector: list[float]) -> list[float]:
    """Ollama's newer route promises it, and its clients take a dot product for the cosine."""
    length = math.hypot(*vector)
    return vector if length == 0 or abs(length - 1) < 1e-5 else [value / length for value in vector]
