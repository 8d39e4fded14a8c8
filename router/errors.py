"""The error that a client sees."""

import difflib
import heapq
import math
from collections.abc import Iterable
from typing import Any

CLIENT_LEFT = 499
# A message that quotes a worker's output ends with it, after this.
OUTPUT_MARK = " Last output: "
NOT_USED_YET = "is not in the registry, and has not been used yet"  # but a request for it would fetch it
_MOST_COMPARED = 100
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self.server_timing: str | None = None
        self.request_id: str | None = None
        self.was_sent = False  # whether a worker may have begun the request

    def body(self) -> dict[str, Any]:
        fallback = "server_error" if self.status >= 500 else "invalid_request_error"
        # A client's lone surrogate, quoted back in a message, would not encode.
        message = self.message.encode(errors="replace").decode()
        error = {"message": message, "type": _TYPES.get(self.status, fallback), "code": self.code}
        return {"error": error | self.named_request()}

    def named_request(self) -> dict[str, str]:
        return {"request_id": self.request_id} if self.request_id else {}

    def headers(self) -> dict[str, str]:
        headers = {"Server-Timing": self.server_timing} if self.server_timing else {}
        if self.status in (429, 503):
            headers["Retry-After"] = str(max(1, math.ceil(self.retry_after_seconds or 1)))
        elif self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return headers


def without_output(message: str) -> str:
    """For a key that may not read logs, since a worker may print anything, other clients' prompts included."""
    return message.partition(OUTPUT_MARK)[0]


def did_you_mean(name: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence with the nearest known names and a space before it, or nothing."""
    folded = {candidate.casefold(): candidate for candidate in known}
    name = name.casefold()[:200]
    # difflib takes a tenth of a second for a few thousand names, so it gets those that share most with this one.
    parts = [name[start : start + 3] for start in range(0, len(name), 1 + len(name) // 16)]
    likely = heapq.nlargest(_MOST_COMPARED, folded, key=lambda candidate: sum(map(candidate.__contains__, parts)))
    near = difflib.get_close_matches(name, likely, n=most, cutoff=0.55)
    return f" Did you mean {' or '.join(repr(folded[match]) for match in near)}?" if near else ""
