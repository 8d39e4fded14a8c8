"""Reading a stream of chat completions: bytes in, however they are cut, and pieces of the answer out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from router.dialects.documents import Json, load
from router.errors import ApiError

LARGEST_EVENT_BYTES = 16 * 2**20
LARGEST_STREAM_BYTES = 256 * 2**20  # about a million tokens; a writer holds the answer until its end
OVERFLOW = "context_length_exceeded"
_LLAMA_SERVER_OVERFLOW = "exceed_context_size_error"


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    logprobs: list[Json] | None = None


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. Its arguments are a JSON object."""

    id: str
    name: str
    arguments: str

    def as_written(self) -> orjson.Fragment:
        """The arguments, to stand in an answer as an object. JSON has line breaks only between its values."""
        return orjson.Fragment(self.arguments.replace("\n", " ").replace("\r", " "))


@dataclass(frozen=True, slots=True)
class TokenCounts:
    prompt: int = 0  # with the cached ones
    cached: int = 0
    generated: int = 0  # with those of reasoning
    reasoning: int = 0


@dataclass(frozen=True, slots=True)
class Ending:
    cut_short: bool
    stop_sequence: str | None
    tokens: TokenCounts


Piece = Text | Thought | ToolCall | Ending


class Refusal(ApiError):
    """A server answered with an error's status, for a cause other than the prompt's length."""


class Overflow(ApiError):
    """The prompt doesn't fit the context. Agents look for particular words or codes, and then compact."""

    def __init__(self, message: str, prompt_tokens: Any, context_length: Any) -> None:
        counts = f": {prompt_tokens} tokens > {context_length} maximum" if prompt_tokens and context_length else ""
        super().__init__(400, OVERFLOW, f"prompt is too long{counts}. It exceeds the context window. {message}")
        self.prompt_tokens = prompt_tokens if isinstance(prompt_tokens, int) else None


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ChatReader:
    """Raises ApiError for an error in the stream, and for a stream that is broken or ends early."""

    def __init__(self, answer_id: str) -> None:
        self._answer_id = answer_id  # to name the calls of a server that doesn't
        self._unfinished_line = bytearray()
        self._read_bytes = 0
        self._calls: list[_PartialCall] = []
        self._latest_calls: dict[Any, _PartialCall] = {}  # by the server's index
        self._finish_reason: str | None = None
        self._stop_sequence: str | None = None
        self._tokens = TokenCounts()

    def feed(self, data: bytes) -> Iterator[Piece]:
        self._read_bytes += len(data)
        if self._read_bytes > LARGEST_STREAM_BYTES:
            raise _broken(f"a stream of over {LARGEST_STREAM_BYTES // 2**20} MiB")
        *lines, rest = data.split(b"\n")
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    yield from self._read(orjson.loads(payload))
                except (ValueError, TypeError, AttributeError, KeyError) as error:
                    raise _broken(f"an event that is no chat completion: {payload[:200]!r}") from error
        if len(self._unfinished_line) > LARGEST_EVENT_BYTES:
            raise _broken(f"an event of over {LARGEST_EVENT_BYTES // 2**20} MiB")

    def close(self) -> Iterator[Piece]:
        """Calls come last and whole, since their fragments may be interleaved, and two dialects want an object."""
        yield from self.feed(b"\n")
        if self._finish_reason is None:
            raise _broken("no stream of chat completions, or one that ended before its `finish_reason`")
        if self._finish_reason in ("error", "abort"):
            raise _broken(f"an answer that ended with {self._finish_reason!r}")
        cut_short = self._finish_reason == "length"
        for number, call in enumerate(self._calls):
            arguments = "".join(call.arguments).strip()
            if call.name and _is_object(arguments or ("" if cut_short else "{}")):
                yield ToolCall(call.id or f"call_{self._answer_id}{number}", call.name, arguments or "{}")
            elif not cut_short:
                yield Text(f"{call.name}({arguments})")
        yield Ending(cut_short, self._stop_sequence, self._tokens)

    def _read(self, chunk: Json) -> Iterator[Piece]:
        if error := chunk.get("error"):  # clients repeat a request after a 500, which is in vain if it is at fault
            is_refusal = isinstance(error, dict) and error.get("type") == "invalid_request_error"
            raise _error_in(chunk, 400 if is_refusal else 500, ApiError)
        if usage := chunk.get("usage"):
            self._tokens = _token_counts(usage)
        for choice in (chunk.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                yield Thought(_string(thought))
            text, logprobs = delta.get("content") or choice.get("text"), _logprobs(choice.get("logprobs") or {})
            if text or logprobs:
                yield Text(_string(text or ""), logprobs)
            for fragment in delta.get("tool_calls") or ():
                self._add_to_call(fragment)
            if reason := choice.get("finish_reason"):
                matched = choice.get("stop_reason")  # vLLM also puts a token's id there
                self._finish_reason, self._stop_sequence = reason, matched if isinstance(matched, str) else None

    def _add_to_call(self, fragment: Json) -> None:
        """Some servers give every call the same index, or none. A name with another id then starts the next."""
        function, call = fragment.get("function") or {}, self._latest_calls.get(fragment.get("index"))
        call_id, name = _string(fragment.get("id") or ""), _string(function.get("name") or "")
        if call is None or (name and call.name and call_id not in ("", call.id)):
            self._latest_calls[fragment.get("index")] = call = _PartialCall()
            self._calls.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments.append(_string(function.get("arguments") or ""))


def worker_error(status: int, body: bytes) -> ApiError:
    """A worker's refusal, which may be in OpenAI's shape, in another server's, or not JSON at all."""
    status = status if status >= 400 else 502
    try:
        return _error_in(orjson.loads(body), status, Refusal)
    except (ValueError, AttributeError):
        return Refusal(status, "worker_error", f"The model's server said: {body[:500].decode(errors='replace')}")


def _error_in(document: Json, status: int, general: type[ApiError]) -> ApiError:
    error = document.get("error") or document.get("detail") or document
    details = error if isinstance(error, dict) else {}
    message, code = str(details.get("message") or error)[:2000], details.get("code")
    if code == OVERFLOW:
        return Overflow(message, details.get("prompt_tokens"), details.get("context_length"))
    if details.get("type") == _LLAMA_SERVER_OVERFLOW:
        return Overflow(message, details.get("n_prompt_tokens"), details.get("n_ctx"))
    return general(status, code if isinstance(code, str) else "worker_error", message)


def _logprobs(given: Json) -> list[Json] | None:
    """In chat's form, also where they came in that of /v1/completions."""
    if "tokens" not in given:
        return given.get("content")
    likely = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": other, "logprob": value} for other, value in (others or {}).items()],
        }
        for token, logprob, others in zip(given["tokens"], given["token_logprobs"], likely, strict=True)
    ]


def _token_counts(usage: Json) -> TokenCounts:
    return TokenCounts(
        prompt=int(usage.get("prompt_tokens") or 0),
        cached=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        generated=int(usage.get("completion_tokens") or 0),
        reasoning=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
    )


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _is_object(text: str) -> bool:
    try:
        return isinstance(load(text), dict)
    except ValueError:
        return False


def _broken(what: str) -> ApiError:
    return ApiError(502, "worker_failed", f"The model's server sent {what}.")
