"""A client's history as chat messages, built so that no past turn blocks a later one.

An attachment stays in the user's or the tool's message that it came in, and a built-in worker reads it or puts a note
in its place. What chat has no part for becomes a note here. Only the user's newest message can get a request refused,
since its sender can still change it.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from router.dialects.documents import Json, JsonObject, as_text, dump, without_nulls
from router.errors import ApiError

_BOOKKEEPING = ("type", "id", "call_id", "tool_use_id", "cache_control", "caller", "signature", "fingerprint")
_BINARY = re.compile(r"data:[^,]{0,100};base64,.*|[A-Za-z0-9+/=]{160,}", re.DOTALL)
_ATTACHMENT_NAMES = {"image_url": "an image", "file": "a file", "input_audio": "a recording", "video_url": "a video"}


class Unreadable(Json):
    """A part of text that stands for something which no model here can read."""

    def __init__(self, note: str, refusal: ApiError) -> None:
        super().__init__(text_part(note))
        self.problem = refusal.message  # the error itself, once raised, would hold the request in a cycle


class Conversation:
    """Chat messages, in the client's order: moving a late system message up would spoil the prompt cache.

    A message's texts stay a list of parts until `finish`, since joining them at each step would take quadratic time.
    """

    def __init__(self, earlier: Iterable[Json] = ()) -> None:
        self._messages = list(earlier)
        self._newest_parts: list[Json] = []  # of a user's message that nothing has answered

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self.extend_reply("content", join_text(parts))
        elif role == "system":
            if text := join_text(parts):
                self._messages.append({"role": role, "content": text})
        else:
            # Many templates refuse two user messages in a row. But an attachment that was refused must not become
            # part of the message that its sender wrote next.
            if self._last_role() != "user" or not all(map(is_text, self._newest_parts)):
                self._messages.append({"role": role})
            _extend(self._messages[-1], "content", parts)
            self._newest_parts = parts

    def extend_reply(self, name: str, text: str) -> None:
        """Reasoning, text and calls that a dialect lists one after another are one chat message."""
        reply = self._reply()
        if text:
            _extend(reply, name, [text_part(text)])

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self._reply().setdefault("tool_calls", []).append(function_call(call_id, name, arguments))

    def result(self, call_id: str, parts: list[Json], name: str | None = None) -> None:
        self._messages.append(without_nulls({"role": "tool", "tool_call_id": call_id, "name": name, "content": parts}))
        self._newest_parts = []

    def finish(self) -> list[Json]:
        for part in self._newest_parts:
            if isinstance(part, Unreadable):
                raise ApiError(400, "unsupported", part.problem)
        for message in self._messages:
            for name in ("content", "reasoning_content"):
                if isinstance(parts := message.get(name), list) and all(map(is_text, parts)):
                    message[name] = join_text(parts)
        return self._messages

    def _last_role(self) -> str | None:
        return self._messages[-1]["role"] if self._messages else None

    def _reply(self) -> Json:
        if self._last_role() != "assistant":
            self._messages.append({"role": "assistant", "content": ""})
        self._newest_parts = []
        return self._messages[-1]


def _extend(message: Json, name: str, parts: list[Json]) -> None:
    if not isinstance(before := message.get(name), list):
        message[name] = [text_part(before)] if before else []
    message[name] += parts


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(data_url: str, filename: str | None) -> Json:
    return {"type": "file", "file": without_nulls({"file_data": data_url, "filename": filename})}


def function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parts_of(message: Json) -> list[Json]:
    content: str | list[Json] = message["content"]
    return [text_part(content)] if isinstance(content, str) else content


def is_text(part: Json) -> bool:
    return bool(part["type"] == "text")


def is_attachment(part: Json) -> bool:
    return isinstance(part, Unreadable) or not is_text(part)


def join_text(parts: list[Json]) -> str:
    """With a note for each attachment."""
    return "\n".join(part["text"] if is_text(part) else _note_for(part) for part in parts)


def left_out(what: str) -> str:
    return f"[Left out, because it can't be read here: {what}.]"


def _note_for(attachment: Json) -> str:
    what = _ATTACHMENT_NAMES.get(attachment["type"], "an attachment")
    match attachment:
        case {"file": {"filename": str(name)}}:
            what += f", {name[:200]}"
    return left_out(what)


def elsewhere(holder: JsonObject, name: str, what: str) -> Unreadable:
    """For an attachment that the field only points to, such as a file in a provider's storage."""
    note = left_out(f"{what}, {place[:200]}" if (place := holder.get(name, str)) else what)
    return Unreadable(note, holder.unsupported(name, f"Send {what} itself, in base64."))


def unknown_part(part: JsonObject) -> Unreadable:
    return Unreadable(record_of(part), part.unsupported("type", "Send text, an image or a file."))


def record_of(item: JsonObject) -> str:
    """What a model can read of something that chat has no form for, such as a search that the provider ran."""
    content = {name: value for name, value in item.fields.items() if name not in _BOOKKEEPING}
    return f"[{item.need('type', str)[:100]}: {as_text(readable(content))}]"


def readable(value: Any) -> Any:
    match value:
        case dict():
            members = without_nulls(value).items()
            return {name: "(left out)" if name.startswith("encrypted_") else readable(each) for name, each in members}
        case list():
            return [readable(each) for each in value]
        case str() if _BINARY.fullmatch(value):
            return "(left out)"
    return value


def note_past_attachments(request: Json, kinds: Collection[str]) -> bytes | None:
    """A client's own chat request, with notes for past parts of these types. None if it has no such part."""
    messages = request["messages"] if isinstance(request.get("messages"), list) else []
    turns = [each for each in messages if isinstance(each, dict) and each.get("role") not in ("system", "developer")]
    newest = turns[-1] if turns and turns[-1].get("role") == "user" else None
    has_notes = False
    for message in messages:
        match message:
            case {"content": list(parts)} if message is not newest:
                for index, part in enumerate(parts):
                    if isinstance(part, dict) and part.get("type") in kinds:
                        parts[index], has_notes = text_part(_note_for(part)), True
    return dump(request) if has_notes else None


def for_another_server(messages: list[Json], with_past_images: bool) -> list[Json]:
    """The messages for a server that puts no notes, and that takes attachments only from a user.

    Of past attachments it gets images at most: hardly any such server reads the others, and some drop them unsaid.
    """
    newest = next((message for message in reversed(messages) if message["role"] != "system"), None)
    conversation: list[Json] = []
    result_images: list[Json] = []
    for message in messages:
        if result_images and message["role"] != "tool":  # nothing may come between the results of one reply's calls
            conversation.append({"role": "user", "content": result_images})
            result_images = []
        is_past = message is not newest or message["role"] != "user"
        if is_past and isinstance(parts := message["content"], list):
            kept = ("text", "image_url") if with_past_images else ("text",)
            parts = [part if part["type"] in kept else text_part(_note_for(part)) for part in parts]
            if message["role"] == "tool":
                result_images += [part for part in parts if not is_text(part)]
                parts = list(filter(is_text, parts))
            message = message | {"content": join_text(parts) if all(map(is_text, parts)) else parts}
        conversation.append(message)
    return _with_users_joined(conversation + [{"role": "user", "content": result_images}] * bool(result_images))


def _with_users_joined(messages: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for message in messages:
        if message["role"] != "user":
            joined.append(message)
            continue
        if not joined or joined[-1]["role"] != "user":
            joined.append({"role": "user"})
        _extend(joined[-1], "content", parts_of(message))
    return Conversation(joined).finish()
