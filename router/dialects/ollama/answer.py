"""From the pieces of a chat answer to Ollama's lines of JSON."""

from datetime import UTC, datetime

from router.dialects.chat_stream import Ending, Piece, Text, Thought, ToolCall
from router.dialects.documents import Json, dump, without_nulls
from router.dialects.errors import ollama_error
from router.dialects.ollama.request import OllamaPlan
from router.dialects.writer import Stamp, Writer
from router.errors import ApiError


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class LinesWriter(Writer):
    content_type = "application/x-ndjson"

    def fail(self, error: ApiError) -> list[Json]:
        return [ollama_error(error)]

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(dump(event) + b"\n" for event in events)


class OllamaWriter(LinesWriter):
    def __init__(self, plan: OllamaPlan, stamp: Stamp) -> None:
        self._plan, self._clock_ns = plan, stamp.clock_ns
        self._head = {"model": plan.model, "created_at": timestamp(stamp.created_at)}
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._outcome: Json = {}
        self._began_ns = self._clock_ns()
        self.context: list[int] | None = None  # for the last line of /api/generate
        self._first_piece_ns: int | None = None

    def begin(self) -> list[Json]:
        return []

    def add(self, piece: Piece) -> list[Json]:
        if self._first_piece_ns is None:
            self._first_piece_ns = self._clock_ns()
        match piece:
            case Text(text, logprobs):
                self._texts.append(text)
                self._logprobs += logprobs or ()
                return [self._line(text, logprobs=logprobs)]
            case Thought(text):
                self._thoughts.append(text)
                return [self._line(thinking=text)]
            case ToolCall(call_id, name):
                function = {"index": len(self._calls), "name": name, "arguments": piece.as_written()}
                self._calls.append({"id": call_id, "function": function})
                return [self._line(calls=self._calls[-1:])]
            case Ending():
                self._outcome = self._figures(piece, self._first_piece_ns) | without_nulls({"context": self.context})
                return [self._line() | self._outcome]

    def sign_of_life(self) -> list[Json]:
        return [self._line()]  # a blank line would break the Python client

    def whole(self) -> Json:
        return self._line("".join(self._texts), "".join(self._thoughts), self._calls, self._logprobs) | self._outcome

    def reply(self) -> Json:
        """The answer as a chat message, for a later request to carry on from."""
        thought = {"reasoning_content": "".join(self._thoughts)} if self._thoughts else {}
        return {"role": "assistant", "content": "".join(self._texts), **thought}

    def without_text(self, reason: str) -> Json:
        """The answer to a request that only loads or unloads."""
        return self._line() | {"done": True, "done_reason": reason}

    def _line(
        self, text: str = "", thinking: str = "", calls: list[Json] | None = None, logprobs: list[Json] | None = None
    ) -> Json:
        extras = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        said: Json = {"response": text, **extras}
        if self._plan.is_chat:
            said = {"message": {"role": "assistant", "content": text, **extras}}
        return {**self._head, **said, **({"logprobs": logprobs} if logprobs else {}), "done": False}

    def _figures(self, ending: Ending, first_piece_ns: int) -> Json:
        now_ns = self._clock_ns()
        return {
            "done": True,
            "done_reason": "length" if ending.cut_short else "stop",
            "total_duration": now_ns - self._began_ns,
            "load_duration": self.waited_ns,
            "prompt_eval_count": ending.tokens.prompt,
            "prompt_eval_cached_count": ending.tokens.cached,
            # Clients divide by these two.
            "prompt_eval_duration": max(1, first_piece_ns - self._began_ns - self.waited_ns),
            "eval_count": ending.tokens.generated,
            "eval_duration": max(1, now_ns - first_piece_ns),
        }
