"""From a Responses request to a chat request."""

from dataclasses import dataclass, field

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Conversation, Destination, image_part, text_part
from router.dialects.documents import Json, JsonObject, as_text, dump, without_nulls
from router.dialects.responses import compaction, tools

# A response repeats parts of its request, which the router must hold meanwhile.
LARGEST_ECHO_BYTES = 256 * 1024
CLOSING = b"]}"  # what follows the last message of a chat request
_SEND_IT_ALL = "Send the conversation in `input`, or use `previous_response_id`."
_REFUSED = {
    "background": "Wait for the answer, or stream it.",
    "conversation": _SEND_IT_ALL,
    "prompt": "Send the text itself, as `instructions` and `input`.",
    "top_logprobs": "Use /v1/chat/completions.",
}
_ECHOED_SETTINGS = ("temperature", "top_p", "max_output_tokens", "previous_response_id", "parallel_tool_calls")
_ECHOED_TEXTS = ("instructions", "tools", "tool_choice", "metadata", "reasoning", "text")
_HIDDEN_TOOL_ITEMS = ("_call", "_output", "_list_tools")  # records of tools that the model isn't shown
_TEXT_PARTS = ("input_text", "output_text", "text")


@dataclass(frozen=True)
class ResponsesPlan(AnswerPlan):
    settings_echo: bytes = b"{}"
    texts_echo: bytes = b"{}"
    offered: dict[str, tools.OfferedTool] = field(default_factory=dict)
    store: bool = True
    previous_id: str | None = None  # the stored conversation that goes before this one
    has_instructions: bool = False
    # The request's bytes from here up to its CLOSING are the messages that a later request may carry on.
    conversation_at: int = 0
    compact_at_tokens: int | None = None


def translate(document: Json, destination: Destination) -> tuple[bytes, ResponsesPlan]:
    request = destination.with_defaults(document)
    request.refuse(_REFUSED)
    request.get("metadata", dict)
    messages, is_compacted = _messages(request)
    tool_fields, offered = tools.read_tools(request)
    own = {
        "max_tokens": request.integer("max_output_tokens", 1),
        "response_format": _format(request.child("text").child("format")),
    }
    fields = chat.common_fields(request, destination) | tool_fields | without_nulls(own)
    instructions = request.get("instructions", str)
    opening = [{"role": "system", "content": instructions}] if instructions else []
    body = chat.encode(destination, fields, messages=opening + messages)
    before = chat.encode(destination, fields, messages=opening).removesuffix(CLOSING) + b"," * len(opening)
    plan = ResponsesPlan(
        destination.name,
        bool(request.get("stream", bool)),
        settings_echo=_echo(request, _ECHOED_SETTINGS),
        texts_echo=_echo(request, _ECHOED_TEXTS),
        offered={name: tool for name, tool in offered.items() if tool != tools.OfferedTool("function", name)},
        store=request.get("store", bool) is not False,
        previous_id=None if is_compacted else request.get("previous_response_id", str) or None,
        has_instructions=bool(instructions),
        conversation_at=len(before),
        compact_at_tokens=_compaction_threshold(request),
    )
    return body, plan


def _messages(request: JsonObject) -> tuple[list[Json], bool]:
    """The messages, and whether a compaction item among them stands for all that came before it."""
    conversation, is_compacted = Conversation(), False
    text = request.fields.get("input")
    for item in [JsonObject({"role": "user", "content": text})] if isinstance(text, str) else request.children("input"):
        if item.get("type", str) == "compaction":
            conversation, is_compacted = Conversation(compaction.restore(item)), True
        else:
            _add_item(conversation, item)
    messages = conversation.finish()
    if not messages and not any(request.get(name, str) for name in ("instructions", "previous_response_id")):
        raise request.invalid("input", "must be a string, or a list with at least one message")
    return messages or [{"role": "user", "content": ""}], is_compacted  # many templates demand a user's turn


def _add_item(conversation: Conversation, item: JsonObject) -> None:
    kind = item.get("type", str) or "message"
    if kind == "message":
        _add_message(conversation, item)
    elif kind == "reasoning":
        thoughts = item.children("content") or item.children("summary")
        if text := "\n".join(thought.need("text", str) for thought in thoughts):
            conversation.extend_reply("reasoning_content", text)
    elif kind in tools.CALL_TYPES:
        call = tools.past_call(item)
        conversation.call(call.id, call.name, call.arguments)
    elif kind in tools.RESULT_TYPES:
        conversation.result(item.need("call_id", str), _result(item, kind))
    elif kind not in tools.TOOL_LIST_TYPES and not kind.endswith(_HIDDEN_TOOL_ITEMS):
        raise item.unsupported("type", _SEND_IT_ALL)


def _add_message(conversation: Conversation, item: JsonObject) -> None:
    """Programs that were written for chat completions also put its calls and results here."""
    role, calls = item.word("role", ("user", "assistant", "system", "developer", "tool")), item.children("tool_calls")
    if item.fields.get("content") is None and not calls:
        raise item.invalid("content", "is missing")
    parts = [_part(part, takes_images=role in ("user", "tool")) for part in item.parts("content")]
    if role == "tool":
        conversation.result(item.need("tool_call_id", str), parts)
    else:
        conversation.say("system" if role == "developer" else role, parts)
    for call in calls:
        function = call.child("function")
        arguments = as_text(function.fields.get("arguments") or {})
        conversation.call(call.need("id", str), function.need("name", str), arguments)


def _result(item: JsonObject, kind: str) -> list[Json]:
    status = item.get("status", str) if kind == "apply_patch_call_output" else None
    parts = [_part(part, takes_images=True) for part in item.result("output")]
    return [text_part(status), *parts] if status else parts


def _part(part: JsonObject, takes_images: bool) -> Json:
    kind = part.need("type", str)
    if kind in _TEXT_PARTS:
        return text_part(part.need("text", str))
    if kind == "refusal":
        return text_part(part.need("refusal", str))
    if kind in ("input_image", "image_url") and takes_images:
        part.refuse({"file_id": "Send the image itself, as a data URL in `image_url`."})
        is_nested = isinstance(part.fields.get("image_url"), dict)
        return image_part(part.child("image_url").need("url", str) if is_nested else part.need("image_url", str))
    raise part.unsupported("type", "Send text, or images in a user's message or a tool's output.")


def _format(wanted: JsonObject) -> Json | None:
    match wanted.word("type", ("text", "json_object", "json_schema"), default="text"):
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            holder = wanted.child("json_schema") if wanted.get("json_schema", dict) else wanted  # as chat nests it
            return chat.schema_format(holder.need("schema", dict), holder.get("name", str))
    return None


def _compaction_threshold(request: JsonObject) -> int | None:
    for rule in request.children("context_management"):
        rule.word("type", ("compaction",))
        if (tokens := rule.integer("compact_threshold", 1)) is None:
            raise rule.invalid("compact_threshold", "is missing")
        return tokens
    return None


def _echo(request: JsonObject, names: tuple[str, ...]) -> bytes:
    echo = dump({name: request.fields[name] for name in names if name in request.fields})
    return echo if len(echo) <= LARGEST_ECHO_BYTES else b"{}"
