"""Failures, as a client sees them."""

import errno
import traceback
from collections.abc import Mapping
from typing import Any

from workers.contract.access import Forbidden
from workers.contract.protocol import HANDED_BACK_HEADER
from workers.runtime.allowance import HandedBack, NeverFits

_TYPES = {403: "permission_error", 404: "not_found_error"}


class WorkerError(Exception):
    """`fields` go into the error object beside its message, and `headers` into the response's head."""

    def __init__(
        self,
        message: str,
        code: str = "invalid_value",
        status: int = 400,
        *,
        fields: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.fields = fields or {}
        self.headers = headers or {}

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "code": self.code, **self.fields}}


def unsupported(what: str, advice: str = "Leave it out.") -> WorkerError:
    return WorkerError(f"This model's worker does not support {what}. {advice}", "unsupported_parameter")


def explain(error: BaseException) -> WorkerError:
    """What to tell the client about `error`. An unexpected one is also logged.

    The result has no traceback and no cause, whose frames would keep the request and the model's arrays alive.
    """
    failure = _as_worker_error(error).with_traceback(None)
    failure.__cause__ = failure.__context__ = None
    return failure


def _as_worker_error(error: BaseException) -> WorkerError:
    if isinstance(error, WorkerError):
        return error
    if isinstance(error, Forbidden):
        return WorkerError(str(error), "forbidden", 403)
    if isinstance(error, HandedBack):
        message = "The worker is making way for another model, and has not begun this request. Retry it."
        return WorkerError(message, "handed_back", 503, headers={HANDED_BACK_HEADER: "1"})
    if isinstance(error, NeverFits):
        return WorkerError(str(error), "insufficient_memory", 507)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The server's disk has no room for this request's media. Free some space, then retry."
        return WorkerError(message, "disk_full", 507)
    traceback.print_exception(error)
    message = f"The worker failed with {type(error).__name__}: {str(error)[:500]}. The model's log has the traceback."
    return WorkerError(message, "inference_failed", 500)
