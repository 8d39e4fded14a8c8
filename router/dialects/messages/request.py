"""From a Messages request to a chat request."""

from dataclasses import dataclass

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Destination
from router.dialects.conversation import (
    Conversation,
    elsewhere,
    file_part,
    image_part,
    is_attachment,
    join_text,
    text_part,
    unknown_part,
)
from router.dialects.documents import Json, JsonObject, as_text, without_nulls

# Claude Code's first system block. It differs from request to request, so nothing after it would be found in a cache.
BILLING_PREFIX = "x-anthropic-billing-header:"
_REFUSED = {"mcp_servers": "Offer their functions in `tools`."}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_NOTHING_TO_READ = (*_TOOL_CHANGES, "redacted_thinking", "compaction", "fallback", "mcp_tool_listing")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


@dataclass(frozen=True)
class MessagesPlan(AnswerPlan):
    shows_thinking: bool = True


def translate(document: Json, destination: Destination) -> tuple[bytes, MessagesPlan]:
    request = destination.with_defaults(document)
    request.refuse(_REFUSED)
    fields = chat.continued(_messages(request)) | chat.common_fields(request, destination) | _tools(request)
    output = request.child("output_config")
    fields |= without_nulls({"stop": request.strings("stop_sequences"), "response_format": _format(request, output)})
    shows_thinking = _set_thinking(fields, request.child("thinking"), output.get("effort", str))
    plan = MessagesPlan(destination.name, bool(request.get("stream", bool)), shows_thinking=shows_thinking)
    return chat.encode(destination, fields), plan


def _messages(request: JsonObject) -> list[Json]:
    if not (messages := request.children("messages")):
        raise request.invalid("messages", "must have at least one message")
    turns = [(message.word("role", _ADDERS), message.parts("content")) for message in messages]
    for message in messages:
        if message.fields.get("content") is None and message.fields["role"] != "system":
            raise message.invalid("content", "is missing")
    conversation = Conversation()
    _add_system(conversation, request.parts("system"))
    for role, blocks in _from_last_summary(turns):
        if readable := [block for block in blocks if block.need("type", str) not in _NOTHING_TO_READ]:
            _ADDERS[role](conversation, readable)
    translated = conversation.finish()
    if not any(message["content"] or "tool_calls" in message for message in translated):
        raise request.invalid("messages", "must have some content")
    return translated


def _from_last_summary(turns: list[tuple[str, list[JsonObject]]]) -> list[tuple[str, list[JsonObject]]]:
    """A compaction block stands for all that came before it. One that failed has no content."""
    for number, (role, blocks) in reversed(list(enumerate(turns))):
        for index, block in reversed(list(enumerate(blocks))):
            if block.need("type", str) == "compaction" and block.fields.get("content"):
                return [("user", block.parts("content")), (role, blocks[index + 1 :]), *turns[number + 1 :]]
    return turns


def _add_system(conversation: Conversation, blocks: list[JsonObject]) -> None:
    texts = [join_text(_parts(block)) for block in blocks]
    texts = [text.partition("\n")[2] if text.startswith(BILLING_PREFIX) else text for text in texts]
    conversation.say("system", [text_part(text) for text in texts if text])


def _add_user(conversation: Conversation, blocks: list[JsonObject]) -> None:
    results = [(block, _result(block)) for block in blocks if block.fields["type"] == "tool_result"]
    own = [part for block in blocks if block.fields["type"] != "tool_result" for part in _parts(block)]
    if results:
        # Claude Code puts a PDF that a tool has read beside its result. No user could take that one back.
        results[-1][1].extend(part for part in own if is_attachment(part))
        own = [part for part in own if not is_attachment(part)]
    for block, parts in results:
        conversation.result(block.need("tool_use_id", str), parts)
    if own:
        conversation.say("user", own)


def _add_assistant(conversation: Conversation, blocks: list[JsonObject]) -> None:
    for block in blocks:
        match block.fields["type"]:
            case "thinking":
                conversation.extend_reply("reasoning_content", block.get("thinking", str) or "")
            case "tool_use":
                arguments = as_text(block.fields.get("input") or {})
                conversation.call(block.need("id", str), block.need("name", str), arguments)
            case _:
                conversation.say("assistant", _parts(block))


_ADDERS = {"user": _add_user, "assistant": _add_assistant, "system": _add_system}


def _result(block: JsonObject) -> list[Json]:
    parts = [text_part("The tool failed:")] if block.get("is_error", bool) else []
    return parts + [part for each in block.result("content") for part in _parts(each)]


def _parts(block: JsonObject) -> list[Json]:
    match block.need("type", str):
        case "text":
            return [text_part(block.need("text", str))]
        case "image":
            return [_image(block.child("source"))]
        case "document":
            return _labels(block, "title", "context") + _document(block.child("source"), block.get("title", str))
        case "search_result":
            return _labels(block, "title", "source") + _content(block)
        case "tool_reference":
            return [text_part(f"The tool {block.need('tool_name', str)} is available.")]
        case "container_upload":
            return [elsewhere(block, "file_id", "a file")]
    return [unknown_part(block)]


def _content(holder: JsonObject) -> list[Json]:
    return [part for block in holder.parts("content") for part in _parts(block)]


def _labels(block: JsonObject, *names: str) -> list[Json]:
    return [text_part(text) for name in names if (text := block.get(name, str))]


def _image(source: JsonObject) -> Json:
    match source.need("type", str):
        case "base64":
            return image_part(_data_url(source, "image/png"))
        case "url":
            return image_part(source.need("url", str))
        case "file":
            return elsewhere(source, "file_id", "an image")
    return unknown_part(source)


def _document(source: JsonObject, title: str | None) -> list[Json]:
    match source.need("type", str):
        case "text":
            return [text_part(source.need("data", str))]
        case "content":
            return _content(source)
        case "base64":
            return [file_part(_data_url(source, "application/pdf"), title)]
        case "url":
            return [elsewhere(source, "url", "a document")]
        case "file":
            return [elsewhere(source, "file_id", "a document")]
    return [unknown_part(source)]


def _data_url(source: JsonObject, usual_type: str) -> str:
    return f"data:{source.get('media_type', str) or usual_type};base64,{source.need('data', str)}"


def _tools(request: JsonObject) -> Json:
    tools = [
        chat.function_tool(
            tool.need("name", str),
            tool.get("description", str),
            tool.get("input_schema", dict),
            tool.get("strict", bool),
        )
        for tool in _offered(request)
        # The others are Anthropic's own, such as web search, and come with no schema to show the model.
        if tool.get("type", str) in (None, "custom") or "input_schema" in tool.fields
    ]
    wanted = request.typed("tool_choice")
    kind = wanted.word("type", (*_CHOICES, "tool"), default="auto")
    choice = _CHOICES.get(kind) or chat.named_choice(wanted.need("name", str))
    return chat.tool_fields(request, tools, choice, not wanted.get("disable_parallel_tool_use", bool))


def _offered(request: JsonObject) -> list[JsonObject]:
    """The tools at the conversation's end, since a message may add or remove one."""
    tools = {tool.get("name", str): tool for tool in request.children("tools")}
    removed = set()
    blocks = [block for message in request.children("messages") for block in message.parts("content")]
    for change in (each for block in blocks for each in (block, *block.children("tool_changes"))):
        if change.fields.get("type") not in _TOOL_CHANGES:
            continue
        subject = change.child("tool")
        if (definition := subject.child("definition")).fields:
            tools[definition.get("name", str)] = subject = definition
        if change.fields["type"] == "tool_removal":
            removed.add(subject.get("name", str))
        else:
            removed.discard(subject.get("name", str))
    return [tool for name, tool in tools.items() if name not in removed]


def _format(request: JsonObject, output: JsonObject) -> Json | None:
    wanted = output.child("format") if output.get("format", dict) else request.child("output_format")
    if not wanted.fields:
        return None
    wanted.word("type", ("json_schema",))
    return chat.schema_format(wanted.need("schema", dict))


def _set_thinking(fields: Json, thinking: JsonObject, effort: str | None) -> bool:
    """Where the client says nothing, the template decides, as in chat. Returns whether to show what is thought."""
    if kind := thinking.get("type", str):
        chat.set_thinking(fields, kind != "disabled")
    if kind != "disabled":
        fields |= without_nulls({"thinking_budget": thinking.integer("budget_tokens", 0), "reasoning_effort": effort})
    return kind != "disabled"
