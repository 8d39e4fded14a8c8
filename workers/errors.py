"""Failures, as a client sees them."""

import errno
import traceback
from typing import Any

from workers.contract.access import Forbidden

_TYPES = {403: "permission_error", 404: "not_found_error"}


class ApiError(Exception):
    def __init__(self, message: str, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status

    def body(self, path: str = "") -> dict[str, Any]:
        """OpenAI's shape. The one extra key on Anthropic's routes makes it theirs too."""
        anthropic = path.startswith("/v1/messages")
        ours = "api_error" if anthropic else "server_error"
        kind = ours if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        error = {"error": {"message": str(self), "type": kind, "code": self.code}}
        return {"type": "error", **error} if anthropic else error


def explain(error: BaseException) -> ApiError:
    """What to tell the client about `error`. An unexpected one is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Forbidden):
        return ApiError(str(error), "forbidden", 403)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The server's disk has no room for this request's media. Free some space, then retry."
        return ApiError(message, "disk_full", 507)
    traceback.print_exception(error)
    message = f"The worker failed with {type(error).__name__}: {str(error)[:500]}. The model's log has the traceback."
    return ApiError(message, "inference_failed", 500)
