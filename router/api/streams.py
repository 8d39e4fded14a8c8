"""What the router itself may write into a stream: a sign of life, and an error, each in the form of its protocol."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol

from router.calls.call import Call
from router.calls.json_body import encode_json
from router.calls.request import Request
from router.dialects.errors import error_body
from router.errors import ApiError

EVENTS = "text/event-stream"
LINES = "application/x-ndjson"
_TRANSCRIPTS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_TRANSCRIPTS_AS_EVENTS = (None, "json", "text", "diarized_json")
# Each answers `stream: true` with server-sent events.
_EVENT_ROUTES = frozenset(
    {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/completion", "/infill"}
    | {"/v1/images/generations", "/v1/images/edits", *_TRANSCRIPTS}
)


class Stream(Protocol):
    @property
    def content_type(self) -> str: ...

    def begin(self) -> bytes:
        """What follows the head at once, where the router sends that."""

    def sign_of_life(self) -> bytes:
        """It adds nothing to the answer, and restarts the client's idle clock."""

    def fail(self, error: ApiError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class RelayedEvents:
    """Server-sent events that a worker writes itself."""

    path: str
    content_type = EVENTS

    def begin(self) -> bytes:
        return b""

    def sign_of_life(self) -> bytes:
        # Not an event of Responses, each of which has an id or a number that only the worker knows.
        return _event({"type": "ping"}) if self.path == "/v1/messages" else b": waiting\n\n"

    def fail(self, error: ApiError) -> bytes:
        body = error_body(self.path, error)
        event = _event({"type": "error", **body})
        if self.path != "/v1/responses":
            return event
        # OpenAI's SDKs raise at the first of these two, while Codex acts on the second.
        failed = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "status": "failed", "output": [], **body}
        return event + _event({"type": "response.failed", "response": failed})


@dataclass(frozen=True, slots=True)
class RelayedLines:
    """Ollama's lines of JSON, where a worker writes them itself."""

    path: str
    model: str
    content_type = LINES

    def begin(self) -> bytes:
        return b""

    def sign_of_life(self) -> bytes:
        """A blank line would break the Python client."""
        said = {"message": {"role": "assistant", "content": ""}} if self.path == "/api/chat" else {"response": ""}
        return (
            encode_json({"model": self.model, "created_at": datetime.now(UTC).isoformat(), **said, "done": False})
            + b"\n"
        )

    def fail(self, error: ApiError) -> bytes:
        return encode_json(error_body(self.path, error)) + b"\n"


def expected_stream(request: Request, call: Call) -> Stream | None:
    """The stream that a request asks for, where that is certain before the worker has answered."""
    if request.fields is None:
        return None
    path, asked = request.path, request.fields.values
    if call.target.defaults:
        asked = call.target.defaults | asked
    stream = asked.get("stream")
    if path in ("/api/chat", "/api/generate"):
        return None if stream is False else RelayedLines(path, call.name)
    if path == "/v1/audio/speech":  # where `stream` alone means raw audio
        is_events = asked.get("stream_format") == "sse" and (stream is not False or call.target.model.builtin)
        return RelayedEvents(path) if is_events else None
    if stream not in (True, "true", "True", "1") or path not in _EVENT_ROUTES:
        return None
    has_other_form = path in _TRANSCRIPTS and asked.get("response_format") not in _TRANSCRIPTS_AS_EVENTS
    return None if has_other_form else RelayedEvents(path)


def ends_event(stream: Stream, data: bytes) -> bool:
    return data.endswith((b"\n\n", b"\r\n\r\n") if stream.content_type == EVENTS else b"\n")


def _event(data: dict[str, Any]) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (data["type"].encode(), encode_json(data))
