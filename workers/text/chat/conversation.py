"""A request's messages, read as turns: one form for all that clients put into a history.

Nothing here depends on the model's template. `fitting` reshapes the turns for that.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from workers.text.chat.request import ChatRequest, Message, Part, PastCall

# A message as a template reads it. Its content is text, or a list of parts if it has media.
Turn = dict[str, Any]
Content = str | list[dict[str, Any]]

_ROLES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# For each type of part, its medium and the names under which clients put its source.
_ATTACHMENT_PARTS = {
    **dict.fromkeys(("image_url", "input_image"), ("image", ("image_url",))),
    **dict.fromkeys(("video", "video_url", "input_video"), ("video", ("video", "video_url"))),
    **dict.fromkeys(("input_audio", "audio_url"), ("audio", ("input_audio", "audio_url"))),
    **dict.fromkeys(("file", "input_file"), ("file", ("file", "file_data", "file_url"))),
}


@dataclass(eq=False)
class Attachment:
    """A part of a message that is not text. `attachments` decides what stands for it in the prompt."""

    medium: str  # image, audio, video, file, or a part's unknown type
    source: object
    name: str
    role: str
    is_new: bool  # it is in the user's newest message, so the user can still be told to correct it
    parts: list[dict[str, Any]] = field(default_factory=list)


class Conversation:
    def __init__(self, request: ChatRequest) -> None:
        self.attachments: list[Attachment] = []
        newest = len(request.messages) - 1 - request.continue_final_message
        while newest > 0 and request.messages[newest].role in ("system", "developer"):
            newest -= 1
        self._turns = [
            self._turn(message, at == newest and message.role == "user") for at, message in enumerate(request.messages)
        ]

    def turns(self) -> list[Turn]:
        """With each attachment replaced by what stands for it now."""
        return [
            turn if isinstance(turn["content"], str) else turn | {"content": _filled(turn["content"])}
            for turn in self._turns
        ]

    def _turn(self, message: Message, is_new: bool) -> Turn:
        turn: Turn = {**(message.model_extra or {}), "role": _ROLES.get(message.role, message.role)}
        given = [turn.pop(name, None) for name in _REASONING_FIELDS]
        thoughts = [each for each in given if each and isinstance(each, str)][:1]
        if isinstance(message.content, str):
            turn["content"] = message.content or message.refusal
        else:
            turn["content"] = []
            for part in message.content:
                if part.type in _TEXT_PARTS:
                    turn["content"].append(part.text or part.refusal)
                elif part.type in _THOUGHT_PARTS and message.role == "assistant":
                    thoughts.append(_thought(part))
                else:
                    self.attachments.append(_attachment(part, turn["role"], is_new))
                    turn["content"].append(self.attachments[-1])
        if reasoning := "\n\n".join(filter(None, thoughts)):
            turn["reasoning_content"] = reasoning
        calls = message.tool_calls or ([PastCall(function=message.function_call)] if message.function_call else [])
        if calls and message.role == "assistant":
            turn["tool_calls"] = [_past_call(call) for call in calls]
        if turn["role"] == "tool":
            turn["tool_call_id"] = message.tool_call_id
        return turn


def joined(contents: Iterable[Content], separator: str = "\n\n") -> Content:
    """Templates put nothing between two texts, so that "12" and "34" would read as one number."""
    parts = [part for content in contents for part in as_parts(content) if part.get("text") != ""]
    merged: list[dict[str, Any]] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        run = list(group)
        merged += as_parts(separator.join(part["text"] for part in run)) if is_text else run
    return merged if any(part["type"] != "text" for part in merged) else "".join(part["text"] for part in merged)


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def with_texts(turn: Turn, change: Callable[[str], str]) -> Turn:
    """The turn, with `change` made to each text of its content and to its reasoning."""
    content = turn["content"]
    if isinstance(content, str):
        content = change(content)
    else:
        content = [part | {"text": change(part["text"])} if "text" in part else part for part in content]
    reasoning = {"reasoning_content": change(turn["reasoning_content"])} if "reasoning_content" in turn else {}
    return turn | reasoning | {"content": content}


def media_in(turns: Sequence[Turn], medium: str) -> list[Any]:
    """The decoded images or clips, or the paths of the videos, in the order of the turns."""
    listed = (turn["content"] for turn in turns if not isinstance(turn["content"], str))
    return [part[medium] for parts in listed for part in parts if part["type"] == medium]


def _filled(pieces: Sequence[str | Attachment]) -> Content:
    return joined((piece if isinstance(piece, str) else piece.parts for piece in pieces), "\n")


def _thought(part: Part) -> str:
    thinking = (part.model_extra or {}).get("thinking")
    return thinking if isinstance(thinking, str) else part.text


def _attachment(part: Part, role: str, is_new: bool) -> Attachment:
    given = part.model_extra or {}
    medium, keys = _ATTACHMENT_PARTS.get(part.type, (f"part of type {part.type[:40]!r}", ()))
    source = next((given[key] for key in keys if key in given), None)
    if isinstance(source, dict):
        given, source = source, next(filter(None, map(source.get, ("url", "data", "file_data", "file_url"))), None)
    return Attachment(medium, source, " ".join(str(given.get("filename") or "")[:200].split()), role, is_new)


def _past_call(call: PastCall) -> dict[str, Any]:
    name, arguments = call.function.name, call.function.arguments
    if call.custom is not None:
        name, arguments = call.custom.name, {"input": call.custom.input}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = None
        # A call that was cut short stays in the history for good, and templates need an object.
        arguments = parsed if isinstance(parsed, dict) else {"invalid_arguments": arguments}
    return {"id": call.id, "type": "function", "function": {"name": name or "unknown", "arguments": arguments}}
