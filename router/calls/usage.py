"""Reading `usage` from an answer that passes as bytes. Every protocol has it near the start or the end."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from router.calls.decoding import Decoder
from router.errors import ApiError
from router.journal import Usage

END_BYTES = 16 * 1024
LARGEST_COMPRESSED_BYTES = 2**20
_LARGEST_DECODED_BYTES = 16 * 2**20
_LARGEST_COUNT = 10**12
# Inside a string the quotes would be escaped, so these match only an answer's own fields.
_OBJECT = re.compile(r'"(usage|timings|error)"\s*:\s*(?=\{)')
_NUMBER = re.compile(r'"(prompt_eval_count|prompt_eval_cached_count|eval_count|duration)"\s*:\s*(?=\d)')
_CODE = re.compile(r"[\w.-]{1,64}", re.ASCII)
_JSON = json.JSONDecoder()


class AnswerEnds:
    def __init__(self, encoding: str = "") -> None:
        self._encoding = "" if encoding == "identity" else encoding
        self._most_bytes = LARGEST_COMPRESSED_BYTES if self._encoding else 4 * END_BYTES
        self._start, self._end = b"", bytearray()

    def add(self, piece: bytes) -> None:
        self._end += piece
        if len(self._end) > self._most_bytes:
            self._start = self._start or bytes(self._end[:END_BYTES])
            del self._end[:-END_BYTES]

    def read(self) -> tuple[Usage | None, str | None]:
        """What it used, and the code of its error, if it has either."""
        found: dict[str, Any] = {"usage": {}, "timings": {}, "error": None}
        for text in self._texts():
            for match in (*_OBJECT.finditer(text), *_NUMBER.finditer(text)):
                with contextlib.suppress(ValueError, RecursionError):
                    value = _JSON.raw_decode(text, match.end())[0]
                    # Anthropic's stream gives the prompt's tokens at its start, and the answer's at its end.
                    found[match[1]] = found["usage"] | value if match[1] == "usage" else value
        error = found["error"] if found["error"] and "message" in found["error"] else {}
        codes = (str(error[name]) for name in ("code", "type") if isinstance(error.get(name), str))
        return _usage(found), next(filter(_CODE.fullmatch, codes), "worker_error" if error else None)

    def _texts(self) -> Iterator[str]:
        if not self._encoding:
            yield from (part.decode(errors="replace") for part in (self._start, self._end) if part)
        elif not self._start:
            plain, size_bytes = AnswerEnds(), 0
            with contextlib.suppress(ApiError):
                for block in Decoder(self._encoding).feed(bytes(self._end)):
                    plain.add(block)
                    if (size_bytes := size_bytes + len(block)) > _LARGEST_DECODED_BYTES:
                        break
            yield from plain._texts()


def _usage(found: dict[str, Any]) -> Usage | None:
    usage, timings = found["usage"], found["timings"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    reread = _count(usage, "cache_read_input_tokens")  # Anthropic leaves these out of `input_tokens`
    prompt = _count(usage, "prompt_tokens", "input_tokens") + reread + _count(usage, "cache_creation_input_tokens")
    generated, cached = _count(usage, "completion_tokens", "output_tokens"), _count(details, "cached_tokens") or reread
    if usage and not (prompt or generated):
        prompt = _count(usage, "total_tokens")
    elif not usage:  # llama-server's stream that wasn't asked for `usage`, or Ollama's own API
        cached = _count(timings, "cache_n") or _count(found, "prompt_eval_cached_count")
        prompt = _count(timings, "prompt_n") + _count(timings, "cache_n") or _count(found, "prompt_eval_count")
        generated = _count(timings, "predicted_n") or _count(found, "eval_count")
    audio_seconds = _count(usage, "seconds") or (0 if prompt else _count(found, "duration"))
    if not (prompt or generated or audio_seconds):
        return None
    return Usage(int(prompt), int(cached), int(generated), _count(timings, "predicted_ms") / 1000, audio_seconds)


def _count(fields: object, *names: str) -> float:
    values: list[Any] = [fields.get(name) for name in names] if isinstance(fields, dict) else []
    return next((each for each in values if type(each) in (int, float) and 0 <= each < _LARGEST_COUNT), 0)
