"""Errors as clients see them."""

from typing import Any

from pydantic import ValidationError

# No text needs this much JSON a token. Tokenizing a prompt beyond it would hold up other requests, only to refuse it.
MAX_BYTES_PER_TOKEN = 256

_TYPES = {403: "permission_error", 404: "not_found_error"}


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self, path: str) -> dict[str, Any]:
        """OpenAI's shape. The one extra key on Anthropic's routes makes it theirs too."""
        anthropic = path.startswith("/v1/messages")
        ours = "api_error" if anthropic else "server_error"
        kind = ours if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        error = {"error": {"message": str(self), "type": kind, "code": self.code}}
        return {"type": "error", **error} if anthropic else error


def unsupported(what: str, advice: str = "Leave it out.") -> ApiError:
    return ApiError(f"This model's worker does not support {what}. {advice}", code="unsupported_parameter")


def _too_long(size: str, context_tokens: int) -> ApiError:
    return ApiError(
        f"The prompt has {size}, and the model's context holds {context_tokens} tokens with the answer. Shorten it.",
        code="context_length_exceeded",
    )


def refuse_absurd_prompt(size_bytes: int, context_tokens: int | None) -> None:
    if context_tokens is not None and size_bytes > 2**20 + context_tokens * MAX_BYTES_PER_TOKEN:
        raise _too_long(f"{size_bytes} bytes", context_tokens)


def check_prompt_length(prompt_tokens: int, context_tokens: int | None) -> None:
    if prompt_tokens == 0:
        raise ApiError("The prompt is empty. Send at least one token.")
    if context_tokens is not None and prompt_tokens >= context_tokens:
        raise _too_long(f"{prompt_tokens} tokens", context_tokens)


def explain(error: ValidationError) -> str:
    """The first few problems, each with its field and without the input, which may be huge."""
    problems = [
        f"`{'.'.join(map(str, problem['loc']))}`: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)[:3]
    ]
    return "; ".join(problems) + "."
