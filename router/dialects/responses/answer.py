"""From the pieces of a chat answer to a response and its events."""

import re
from typing import Any

from router.dialects.chat_stream import OVERFLOW, Ending, Piece, Text, Thought, TokenCounts, ToolCall
from router.dialects.conversation import function_call
from router.dialects.documents import Json, dump, load
from router.dialects.responses import compaction
from router.dialects.responses.request import ResponsesPlan
from router.dialects.responses.tools import call_item
from router.dialects.writer import Stamp, Writer
from router.errors import ApiError

# It gives the answer's id and the item's index. An item that was never stored has no second underscore, so that it can
# be told from one that is gone, also after a restart.
STORED_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_(\d{1,6})")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "compaction": "cmp", "function_call": "fc"}
# The Open Responses schema demands each of these. Where a request sets no sampling the model's own applies, which only
# its worker knows, but the schema allows no null there.
_UNSET: Json = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_logprobs": 0,
    "truncation": "disabled",
    "background": False,
    "service_tier": "default",
    "metadata": {},
    **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", "instructions", "reasoning")),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls", "previous_response_id")),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key")),
}
# For the calls that have events of their own: the field that those carry, and their name.
_CALL_EVENTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponsesWriter(Writer):
    def __init__(self, plan: ResponsesPlan, stamp: Stamp) -> None:
        self._plan, self._stamp = plan, stamp
        self.items: list[Json] = []  # the finished ones
        self._open_kind: str | None = None  # `message` or `reasoning`
        self._open_texts: list[str] = []
        self._said: dict[str, list[str]] = {"message": [], "reasoning": []}
        self._calls: list[Json] = []
        self._outcome: Json = {"status": "in_progress"}
        self._sequence_number = -1
        self._began_ns = stamp.clock_ns()

    def begin(self) -> list[Json]:
        return [self._event("created", response=self.whole()), *self.sign_of_life()]

    def add(self, piece: Piece) -> list[Json]:
        match piece:
            case Text(text) if text:
                return self._write("message", text)
            case Thought(text):
                return self._write("reasoning", text)
            case ToolCall():
                return self._close_item() + self._call(piece)
            case Ending():
                return self._end(piece)
        return []

    def add_compaction(self, messages: bytes) -> list[Json]:
        content = compaction.encoded(b"[%s]" % messages)
        item = {"type": "compaction", "id": self._item_id("compaction"), "encrypted_content": content}
        return [self._item_event("added", item), self._finish_item(item)]

    def close_item(self, ending: Ending) -> list[Json]:
        """Makes `items` complete ahead of the ending, so that they can be stored first."""
        return self._close_item("incomplete" if ending.cut_short else "completed")

    def sign_of_life(self) -> list[Json]:
        return [self._event("in_progress", response=self.whole())]

    def fail(self, error: ApiError) -> list[Json]:
        """Codex acts on `response.failed`, while OpenAI's SDKs raise only at an event that has an `error`."""
        details = {"param": None} | error.body()["error"]
        general = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        code = OVERFLOW if error.code == OVERFLOW else general
        self._outcome = {"status": "failed", "error": {"code": code, "message": details["message"]}}
        return [
            self._event("failed", response=self.whole()),
            self._event("error", code=error.code, message=details["message"], param=None, error=details)
            | {"type": "error"},
        ]

    def whole(self) -> Json:
        head = {"id": f"resp_{self._stamp.id}", "object": "response", "created_at": int(self._stamp.created_at)}
        echo: Json = load(self._plan.settings_echo) | load(self._plan.texts_echo)
        texts = [item["content"][0]["text"] for item in self.items if item["type"] == "message"]
        output = {"output": list(self.items), "output_text": "".join(texts)}
        return {
            **head,
            "model": self._plan.model,
            "store": self._plan.store,
            **_UNSET,
            **echo,
            **self._outcome,
            **output,
        }

    def reply(self) -> bytes:
        """The answer as a chat message, for a later request to carry on from."""
        message = {"role": "assistant", "content": "".join(self._said["message"])}
        extras = {"reasoning_content": "".join(self._said["reasoning"]), "tool_calls": self._calls}
        return dump(message | {name: value for name, value in extras.items() if value})

    def _write(self, kind: str, text: str) -> list[Json]:
        events = []
        if kind != self._open_kind:
            events = self._close_item()
            self._open_kind = kind
            events.append(self._item_event("added", self._text_item([], "in_progress")))
            events.append(self._part_event("part", "added", part=self._part("")))
        self._open_texts.append(text)
        self._said[kind].append(text)
        return [*events, self._part_event("text", "delta", delta=text)]

    def _close_item(self, status: str = "completed") -> list[Json]:
        if self._open_kind is None:
            return []
        text = "".join(self._open_texts)
        item = self._text_item([self._part(text)], status)
        if self._open_kind == "reasoning" and self._plan.encodes_reasoning:  # some clients send back no other
            item["encrypted_content"] = compaction.encoded(text.encode())
        events = [
            self._part_event("text", "done", text=text),
            self._part_event("part", "done", part=self._part(text)),
            self._finish_item(item),
        ]
        self._open_kind, self._open_texts = None, []
        return events

    def _part(self, text: str) -> Json:
        if self._open_kind == "message":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "summary_text", "text": text}

    def _text_item(self, parts: list[Json], status: str) -> Json:
        assert self._open_kind
        item = {"type": self._open_kind, "id": self._item_id(self._open_kind), "status": status}
        return item | ({"role": "assistant", "content": parts} if self._open_kind == "message" else {"summary": parts})

    def _part_event(self, subject: str, step: str, **fields: Any) -> Json:
        """`subject` is the open item's one `part`, or that part's `text`."""
        assert self._open_kind
        fields |= {"item_id": self._item_id(self._open_kind), "output_index": len(self.items)}
        if self._open_kind == "reasoning":
            return self._event(f"reasoning_summary_{subject}.{step}", summary_index=0, **fields)
        if subject == "part":
            return self._event(f"content_part.{step}", content_index=0, **fields)
        return self._event(f"output_text.{step}", content_index=0, logprobs=[], **fields)

    def _call(self, call: ToolCall) -> list[Json]:
        self._calls.append(function_call(call.id, call.name, call.arguments))
        item = call_item(call, self._plan.offered)
        item |= {"id": self._item_id(item["type"]), "status": "completed"}
        begun = item | {"status": "in_progress"}
        if item["type"] not in _CALL_EVENTS:
            return [self._item_event("added", begun), self._finish_item(item)]
        field, name = _CALL_EVENTS[item["type"]]
        place = {"item_id": item["id"], "output_index": len(self.items)}
        return [
            self._item_event("added", begun | {field: ""}),
            self._event(f"{name}.delta", delta=item[field], **place),
            self._event(f"{name}.done", **{"name": item["name"], field: item[field]}, **place),
            self._finish_item(item),
        ]

    def _end(self, ending: Ending) -> list[Json]:
        status = "incomplete" if ending.cut_short else "completed"
        events = self.close_item(ending)
        details = {"reason": "max_output_tokens"} if ending.cut_short else None
        self._outcome = {"status": status, "incomplete_details": details, "usage": _usage(ending.tokens)}
        if not ending.cut_short:
            seconds = (self._stamp.clock_ns() - self._began_ns) / 1e9
            self._outcome["completed_at"] = int(self._stamp.created_at + seconds)
        return [*events, self._event(status, response=self.whole())]

    def _item_id(self, kind: str) -> str:
        return f"{_ID_PREFIXES.get(kind, 'tc')}_{self._stamp.id}{'_' * self._plan.store}{len(self.items)}"

    def _finish_item(self, item: Json) -> Json:
        event = self._item_event("done", item)
        self.items.append(item)
        return event

    def _item_event(self, step: str, item: Json) -> Json:
        return self._event(f"output_item.{step}", output_index=len(self.items), item=item)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}


def _usage(tokens: TokenCounts) -> Json:
    return {
        "input_tokens": tokens.prompt,
        "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
        "output_tokens": tokens.generated,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.prompt + tokens.generated,
    }
