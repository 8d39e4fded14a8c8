"""Failures, as a client sees them."""

import errno
import traceback
from typing import Any

from workers.access import Forbidden

_TYPES = {400: "invalid_request_error", 403: "permission_error"}


class ApiError(Exception):
    def __init__(self, message: str, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400] if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "code": self.code}}


def explain(error: BaseException) -> ApiError:
    """What to tell the client about `error`. An unexpected one is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Forbidden):
        return ApiError(str(error), "forbidden", 403)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ApiError("The server's disk has no room for this audio. Free some space, then retry.", "disk_full", 507)
    traceback.print_exception(error)
    message = f"The worker failed with {type(error).__name__}: {str(error)[:500]}. The model's log has the traceback."
    return ApiError(message, "inference_failed", 500)
