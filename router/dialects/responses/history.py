"""The items of a Responses request's `input`, as chat messages."""

from collections.abc import Callable

from router.dialects.conversation import (
    Conversation,
    elsewhere,
    file_part,
    image_part,
    left_out,
    readable,
    record_of,
    text_part,
    unknown_part,
)
from router.dialects.documents import Json, JsonObject, as_text
from router.dialects.responses import compaction, tools

# Gives the item of an earlier answer by its id, or None if that is no longer kept. It raises for an id that is unknown.
FindItem = Callable[[str], Json | None]

_NOTHING_TO_READ = ("additional_tools", "configuration_update", "compaction_trigger", "mcp_list_tools")
# Who says an item that has no form in chat, where that isn't the assistant.
_SPEAKERS = {"mcp_approval_response": "user", "current_time_reminder": "system", "reasoning_deadline": "system"}
_PDF_IN_BASE64 = "JVBER"


def items_of(request: JsonObject) -> list[JsonObject]:
    text = request.fields.get("input")
    return [JsonObject({"role": "user", "content": text})] if isinstance(text, str) else request.children("input")


def read(items: list[JsonObject], find_item: FindItem) -> tuple[list[Json], bool]:
    """The messages, and whether a compaction item among them stands for all that came before it."""
    summaries = [index for index, item in enumerate(items) if _kind(item) == "compaction" and compaction.is_own(item)]
    start = summaries[-1] if summaries else 0  # references before it need not be found
    conversation, is_compacted = Conversation(), False
    for item in items[start:]:
        if _kind(item) == "item_reference":
            if (found := find_item(item.need("id", str))) is None:
                conversation.extend_reply("content", left_out("a part of this answer that is no longer stored"))
                continue
            item = JsonObject(found)
        if _kind(item) == "compaction" and compaction.is_own(item):
            conversation, is_compacted = Conversation(compaction.restore(item)), True
        else:
            _add_item(conversation, item)
    return conversation.finish(), is_compacted


def _kind(item: JsonObject) -> str:
    is_reference = "id" in item.fields and not item.fields.keys() & {"role", "content"}
    return item.get("type", str) or ("item_reference" if is_reference else "message")


def _add_item(conversation: Conversation, item: JsonObject) -> None:
    kind, call_id = _kind(item), item.get("call_id", str)
    if kind == "message":
        _add_message(conversation, item)
    elif kind == "reasoning":
        thoughts = item.children("content") or item.children("summary")
        if text := "\n".join(thought.need("text", str) for thought in thoughts) or compaction.decoded_text(item):
            conversation.extend_reply("reasoning_content", text)
    elif kind == "agent_message":
        conversation.say("user", [text_part(_heading(item)), *map(_part, item.parts("content"))])
    elif kind == "compaction":
        conversation.say("user", [text_part(left_out("another server's summary of the conversation so far"))])
    elif kind in tools.CALL_TYPES or (call_id and (kind.endswith("_call") or kind == "program")):
        call = tools.past_call(item)
        conversation.call(call.id, call.name, call.arguments)
    elif kind == "tool_search_output" and not call_id:
        pass  # the tools that it found are offered
    elif kind.endswith("_output"):
        conversation.result(call_id or item.get("id", str) or "call", _result(item, kind), item.get("name", str))
    elif kind not in _NOTHING_TO_READ:
        conversation.say(_SPEAKERS.get(kind, "assistant"), [text_part(record_of(item))])


def _add_message(conversation: Conversation, item: JsonObject) -> None:
    """Programs that were written for chat completions also put its calls and results here."""
    role, calls = item.word("role", ("user", "assistant", "system", "developer", "tool")), item.children("tool_calls")
    if item.fields.get("content") is None and role != "assistant":
        raise item.invalid("content", "is missing")
    parts = [_part(part) for part in item.parts("content")]
    if role == "tool":
        conversation.result(item.need("tool_call_id", str), parts)
    else:
        conversation.say("system" if role == "developer" else role, parts)
    for call in calls:
        function = call.child("function")
        arguments = as_text(function.fields.get("arguments") or {})
        conversation.call(call.need("id", str), function.need("name", str), arguments)


def _heading(message: JsonObject) -> str:
    return f"Message from {message.get('author', str) or 'an agent'} to {message.get('recipient', str) or 'you'}:"


def _result(item: JsonObject, kind: str) -> list[Json]:
    match kind:
        case "computer_call_output":
            return [_part(item.child("output"))]
        case "program_output":
            return [text_part(item.get("result", str) or "")]
        case "tool_search_output":
            names = [tool.get("name", str) or tool.need("type", str) for tool in item.children("tools")]
            return [text_part(f"These tools are available: {', '.join(names) or 'none'}.")]
        case "video_read_call_output":
            return [text_part(as_text(readable(item.fields.get("output"))))]
    status = item.get("status", str) if kind == "apply_patch_call_output" else None
    parts = [_part(part) for part in item.result("output")]
    return [text_part(status), *parts] if status else parts


def _part(part: JsonObject) -> Json:
    """Chat's own forms are taken too."""
    match part.need("type", str), part.fields:
        case (("input_text" | "output_text" | "text" | "summary_text" | "reasoning_text"), _):
            return text_part(part.need("text", str))
        case "refusal", _:
            return text_part(part.need("refusal", str))
        case "encrypted_content", _:
            return text_part(left_out("encrypted content"))
        case (("input_image" | "image_url"), {"image_url": dict()}):
            return image_part(part.child("image_url").need("url", str))
        case (("input_image" | "image_url" | "computer_screenshot"), {"image_url": str(url)}) if url:
            return image_part(url)
        case (("input_image" | "computer_screenshot"), {"file_id": str()}):
            return elsewhere(part, "file_id", "an image")
        case "input_file", _:
            return _file(part)
        case "file", {"file": dict()}:
            return _file(part.child("file"))
        case "input_audio", {"audio_url": str(url)}:
            return {"type": "input_audio", "input_audio": {"data": url}}
        case "input_audio", {"input_audio": dict(audio)}:
            return {"type": "input_audio", "input_audio": audio}
        case "input_video", {"video_url": str(url)}:
            return {"type": "video_url", "video_url": {"url": url}}
    return unknown_part(part)


def _file(file: JsonObject) -> Json:
    if not (data := file.get("file_data", str)):
        name = next((name for name in ("file_url", "file_id", "filename") if file.get(name, str)), "file_data")
        return elsewhere(file, name, "a file")
    if not data.startswith("data:"):
        data = f"data:application/{'pdf' if data.startswith(_PDF_IN_BASE64) else 'octet-stream'};base64,{data}"
    return file_part(data, file.get("filename", str))
