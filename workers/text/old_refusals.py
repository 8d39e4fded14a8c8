"""What a text worker refuses, in words that say what to do."""

from pydantic import ValidationError

from workers.errors import ApiError

# No text needs this much JSON a token. Tokenizing a prompt beyond it would hold up other requests, only to refuse it.
MAX_BYTES_PER_TOKEN = 256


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


def invalid(error: ValidationError) -> ApiError:
    return ApiError(f"Correct the request's {describe(error)}")


def describe(error: ValidationError) -> str:
    """The first few problems, each with its field and without the input, which may be huge."""
    problems = [
        f"`{'.'.join(map(str, problem['loc']))}`: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)[:3]
    ]
    return "; ".join(problems) + "."
