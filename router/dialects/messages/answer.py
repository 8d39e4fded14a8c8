"""From the pieces of a chat answer to a message and its events."""

from router.dialects.chat_stream import Ending, Piece, Text, Thought, TokenCounts, ToolCall
from router.dialects.documents import Json
from router.dialects.errors import anthropic_error
from router.dialects.messages.request import MessagesPlan
from router.dialects.writer import Stamp, Writer
from router.errors import ApiError

# Several clients drop a thinking block that has no signature, and the prompt cache would then miss the whole answer.
_SIGNATURE = "mlx-swap"


class MessagesWriter(Writer):
    def __init__(self, plan: MessagesPlan, stamp: Stamp) -> None:
        self._plan, self._stamp = plan, stamp
        self._blocks: list[Json] = []  # the finished ones
        self._open_kind: str | None = None  # `text` or `thinking`, which also names the block's field
        self._open_texts: list[str] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._tokens: TokenCounts | None = None  # from `message_start` on

    def begin(self) -> list[Json]:
        """`message_start` has the prompt's length, so it waits for that, or else for the first piece."""
        return self._start() if self.prompt_tokens else []

    def add(self, piece: Piece) -> list[Json]:
        return self._start() + self._events_for(piece)

    def sign_of_life(self) -> list[Json]:
        return [*self.begin(), {"type": "ping"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self) -> Json:
        head = {"id": f"msg_{self._stamp.id}", "type": "message", "role": "assistant", "model": self._plan.model}
        return {**head, "content": list(self._blocks), **self._stop, "usage": self._usage()}

    def _start(self) -> list[Json]:
        if self._tokens is not None:
            return []
        self._tokens = TokenCounts(prompt=self.prompt_tokens)
        return [{"type": "message_start", "message": self.whole()}]

    def _events_for(self, piece: Piece) -> list[Json]:
        match piece:
            case Text(text) if text:
                return self._write("text", text)
            case Thought(text) if self._plan.shows_thinking:
                return self._write("thinking", text)
            case ToolCall():
                return self._close_block() + self._call(piece)
            case Ending():
                is_empty = not self._blocks and self._open_kind is None  # many programs read the first block unseen
                return (self._write("text", "") if is_empty else []) + self._close_block() + self._end(piece)
        return []

    def _write(self, kind: str, text: str) -> list[Json]:
        events = []
        if kind != self._open_kind:
            events = [*self._close_block(), self._event("start", content_block=_block(kind, "", ""))]
            self._open_kind = kind
        self._open_texts.append(text)
        return [*events, self._event("delta", delta={"type": f"{kind}_delta", kind: text})]

    def _close_block(self) -> list[Json]:
        if self._open_kind is None:
            return []
        signing = self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        events = [signing] * (self._open_kind == "thinking") + [self._event("stop")]
        self._blocks.append(_block(self._open_kind, "".join(self._open_texts), _SIGNATURE))
        self._open_kind, self._open_texts = None, []
        return events

    def _call(self, call: ToolCall) -> list[Json]:
        block: Json = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        events = [
            self._event("start", content_block=block),
            self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments}),
            self._event("stop"),
        ]
        self._blocks.append(block | {"input": call.as_written()})
        return events

    def _end(self, ending: Ending) -> list[Json]:
        if ending.cut_short:
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if ending.stop_sequence else "end_turn"
        sequence = ending.stop_sequence if reason == "stop_sequence" else None
        self._stop, self._tokens = {"stop_reason": reason, "stop_sequence": sequence}, ending.tokens
        return [{"type": "message_delta", "delta": self._stop, "usage": self._usage()}, {"type": "message_stop"}]

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks), **fields}

    def _usage(self) -> Json:
        tokens = self._tokens or TokenCounts()
        return {
            "input_tokens": tokens.prompt - tokens.cached,  # clients add the cached ones to it
            "cache_read_input_tokens": tokens.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": tokens.generated,
        }


def _block(kind: str, text: str, signature: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": signature} if kind == "thinking" else {})
