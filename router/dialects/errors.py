"""Each protocol's shape for an error."""

import re

from router.dialects.documents import Json
from router.errors import ApiError

_OLLAMA_PATH = re.compile(
    r"/api/(chat|generate|embed|embeddings|tags|show|ps|version|pull|create|copy|push|delete|blobs/.*)"
)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(path: str, error: ApiError) -> Json:
    if path.startswith("/v1/messages"):
        return anthropic_error(error)
    if _OLLAMA_PATH.fullmatch(path):
        return ollama_error(error)
    return error.body()


def anthropic_error(error: ApiError) -> Json:
    fallback = "api_error" if error.status >= 500 else "invalid_request_error"
    said = error.body()["error"] | {"type": _ANTHROPIC_TYPES.get(error.status, fallback)}
    return {"type": "error", "error": said, **error.named_request()}


def ollama_error(error: ApiError) -> Json:
    return {"error": error.body()["error"]["message"], **error.named_request()}
