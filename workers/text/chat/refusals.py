"""Prompts that a text worker refuses for their length."""

from workers.runtime.errors import WorkerError


def too_long(prompt_tokens: int, context_tokens: int, *, estimated: bool = False) -> WorkerError:
    return WorkerError(
        f"The prompt has {'about ' * estimated}{prompt_tokens} tokens, and the model's context holds {context_tokens} "
        "tokens with the answer. Shorten it.",
        "context_length_exceeded",
        fields={"prompt_tokens": prompt_tokens, "context_length": context_tokens},
    )


def check_prompt_length(prompt_tokens: int, context_tokens: int | None) -> None:
    if prompt_tokens == 0:
        raise WorkerError("The prompt is empty. Send at least one token.")
    if context_tokens is not None and prompt_tokens >= context_tokens:
        raise too_long(prompt_tokens, context_tokens)
