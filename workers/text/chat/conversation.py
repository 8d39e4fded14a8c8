"""A request's messages, reshaped into what a chat template can take.

Every change is made where its message stands, so that the prompt of one turn stays the start of the next turn's, and
the prompt cache stays warm.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from workers.runtime.errors import unsupported
from workers.text.chat.markup import TAUGHT, CallFormat
from workers.text.chat.request import Function, Message, Part, PastCall

Turn = dict[str, Any]  # a message as a template reads it. Its content is text, or a list if it has images

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = {
    **dict.fromkeys(("image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    "input_audio": "audio",
}
_SOURCE_KEYS = {"image": ("image_url",), "video": ("video", "video_url"), "audio": ("input_audio",)}
_TOOLS_LESSON = """You can call these functions:
{functions}

To call one, write its name and its arguments as JSON between tags, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> tags."""


@dataclass(frozen=True)
class Abilities:
    """What a template takes without failing, and without dropping or moving a message."""

    system: bool = True
    late_system: bool = True
    repeated_role: bool = True


@dataclass
class TemplateInput:
    turns: list[Turn] = field(default_factory=list)
    sources: dict[str, list[object]] = field(default_factory=lambda: {"image": [], "audio": [], "video": []})


def read(messages: Sequence[Message], calls: CallFormat) -> TemplateInput:
    conversation = TemplateInput()
    for message in messages:
        role = "system" if message.role == "developer" else message.role
        turn = {**(message.model_extra or {}), "role": role, "content": _content(message, conversation)}
        if (reasoning := turn.get("reasoning")) is not None:
            turn.setdefault("reasoning_content", reasoning)
        if message.tool_calls:
            turn["tool_calls"] = [_past_call(call, calls) for call in message.tool_calls]
            if calls.name == "harmony" and turn["content"] and turn.get("reasoning_content"):
                # gpt-oss's template fails on a call that has both.
                turn["reasoning_content"] = f"{turn['reasoning_content']}\n\n{turn['content']}"
                turn["content"] = ""
        if message.tool_call_id is not None:
            turn["tool_call_id"] = _call_id(message.tool_call_id, calls)
        conversation.turns.append(_as_taught(turn) if calls is TAUGHT else turn)
    return conversation


def described(function: Function, calls: CallFormat) -> dict[str, Any]:
    """A tool as templates read it. Several fail on one that has no parameters, and gpt-oss's on no description."""
    description = {"description": function.description or ""} if function.description or calls.name == "harmony" else {}
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": function.name, **description, "parameters": parameters}}


def with_lesson(turns: list[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    """For a model with no tool format of its own, the tools go into the system message."""
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    lesson = {"role": "system", "content": _TOOLS_LESSON.format(functions=functions)}
    return [_joined(turns[0], lesson), *turns[1:]] if turns[0]["role"] == "system" else [lesson, *turns]


def fitted(turns: Sequence[Turn], can: Abilities) -> list[Turn]:
    """A system message that the template can't take joins the one before it, or else becomes the user's."""
    result: list[Turn] = []
    joins_next = False
    for turn in turns:
        role, before = turn["role"], result[-1]["role"] if result else None
        is_misfit = role == "system" and not (can.late_system if result else can.system)
        if is_misfit and before in ("system", "user", "tool"):
            result[-1] = _joined(result[-1], turn)
        elif is_misfit:
            result.append(turn | {"role": "user"})
            joins_next = True
        elif role == before and _is_plain(turn, result[-1]) and (joins_next or not can.repeated_role):
            result[-1], joins_next = _joined(result[-1], turn), False
        else:
            result.append(turn)
            joins_next = False
    return result


def _is_plain(*turns: Turn) -> bool:
    return all(turn["role"] != "tool" and "tool_calls" not in turn for turn in turns)


def _joined(first: Turn, second: Turn) -> Turn:
    contents = [turn["content"] for turn in (first, second) if turn["content"]]
    if all(isinstance(content, str) for content in contents):
        return first | {"content": "\n\n".join(contents)}
    listed = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents]
    return first | {"content": _merged([part for parts in listed for part in parts], "\n\n")}


def _content(message: Message, conversation: TemplateInput) -> str | list[dict[str, Any]]:
    if isinstance(message.content, str):
        return message.content
    parts: list[dict[str, Any]] = []
    for part in message.content:
        medium = _MEDIA_PARTS.get(part.type) if message.role == "user" else None
        if part.type in _TEXT_PARTS:
            parts.append({"type": "text", "text": part.text or part.refusal})
        elif medium is None:
            where = f"{part.type[:40]!r} content in a message from {message.role[:20]!r}"
            raise unsupported(where, "Send text, or media in a message from the user.")
        else:
            conversation.sources[medium].append(_source(part, medium))
            parts += [{"type": "image"}] * (medium == "image")
    parts = _merged(parts, "\n")
    return parts if {"type": "image"} in parts else "".join(part["text"] for part in parts)


def _merged(parts: list[dict[str, Any]], separator: str) -> list[dict[str, Any]]:
    """Templates put nothing between two texts, so that "12" and "34" would read as one number."""
    runs: list[list[str] | None] = []
    for part in parts:
        if part["type"] == "image":
            runs.append(None)
        elif part["text"] and runs and runs[-1] is not None:
            runs[-1].append(part["text"])
        elif part["text"]:
            runs.append([part["text"]])
    return [{"type": "image"} if run is None else {"type": "text", "text": separator.join(run)} for run in runs]


def _source(part: Part, medium: str) -> object:
    given = part.model_extra or {}
    source = next((given[key] for key in _SOURCE_KEYS[medium] if key in given), None)
    return source.get("data" if medium == "audio" else "url") if isinstance(source, dict) else source


def _past_call(call: PastCall, calls: CallFormat) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            parsed = None
        # A call that was cut short stays in the history for good, and templates need an object.
        arguments = parsed if isinstance(parsed, dict) else {"invalid_arguments": arguments}
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _call_id(call.id, calls), "type": "function", "function": function}


def _call_id(given: str, calls: CallFormat) -> str:
    """Mistral's templates fail on an id that isn't nine letters and digits."""
    if calls.name != "mistral" or (len(given) == 9 and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _as_taught(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", ())]
    written = "\n".join(f"{TAUGHT.start}\n{call}\n{TAUGHT.end}" for call in calls)
    return _joined(turn, {"content": written}) if calls else turn
