"""From a Messages request to a chat request."""

from dataclasses import dataclass

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Conversation, Destination, image_part, text_part
from router.dialects.documents import Json, JsonObject, as_text, without_nulls

# Claude Code's first system block. It differs from request to request, so nothing after it would be found in a cache.
BILLING_PREFIX = "x-anthropic-billing-header:"
_REFUSED = {
    "mcp_servers": "Offer their functions in `tools`.",
    "container": "Send the whole conversation with each request.",
}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


@dataclass(frozen=True)
class MessagesPlan(AnswerPlan):
    shows_thinking: bool = False


def translate(document: Json, destination: Destination) -> tuple[bytes, MessagesPlan]:
    request = destination.with_defaults(document)
    request.refuse(_REFUSED)
    fields = chat.continued(_messages(request)) | chat.common_fields(request, destination) | _tools(request)
    output = request.child("output_config")
    fields |= without_nulls({"stop": request.strings("stop_sequences"), "response_format": _format(request, output)})
    thinks = _set_thinking(fields, request.child("thinking"), output.get("effort", str), destination)
    plan = MessagesPlan(destination.name, bool(request.get("stream", bool)), shows_thinking=thinks)
    return chat.encode(destination, fields), plan


def _messages(request: JsonObject) -> list[Json]:
    conversation = Conversation()
    _add_system(conversation, request.parts("system"))
    if not (messages := request.children("messages")):
        raise request.invalid("messages", "must have at least one message")
    for message in messages:
        role, blocks = message.word("role", ("user", "assistant", "system")), message.parts("content")
        if message.fields.get("content") is None:
            raise message.invalid("content", "is missing")
        if role == "system":
            _add_system(conversation, blocks)
        elif role == "user":
            _add_user(conversation, blocks)
        else:
            _add_assistant(conversation, blocks)
    translated = conversation.finish()
    if not any(message["content"] or "tool_calls" in message for message in translated):
        raise request.invalid("messages", "must have some content")
    return translated


def _add_system(conversation: Conversation, blocks: list[JsonObject]) -> None:
    texts = [block.need("text", str) for block in blocks if block.word("type", ("text", *_TOOL_CHANGES)) == "text"]
    texts = [text.partition("\n")[2] if text.startswith(BILLING_PREFIX) else text for text in texts]
    if any(texts):
        conversation.say("system", [text_part(text) for text in texts if text])


def _add_user(conversation: Conversation, blocks: list[JsonObject]) -> None:
    own: list[Json] = []
    for block in blocks:
        if block.need("type", str) == "tool_result":
            parts = [text_part("The tool failed:")] if block.get("is_error", bool) else []
            parts += [part for each in block.result("content") for part in _parts(each)]
            conversation.result(block.need("tool_use_id", str), parts)
        else:
            own += _parts(block)
    if own:
        conversation.say("user", own)


def _add_assistant(conversation: Conversation, blocks: list[JsonObject]) -> None:
    for block in blocks:
        match block.word("type", ("text", "thinking", "redacted_thinking", "tool_use")):
            case "text":
                conversation.extend_reply("content", block.need("text", str))
            case "thinking":
                conversation.extend_reply("reasoning_content", block.need("thinking", str))
            case "tool_use":
                arguments = as_text(block.get("input", dict) or {})
                conversation.call(block.need("id", str), block.need("name", str), arguments)


def _parts(block: JsonObject) -> list[Json]:
    match block.word("type", ("text", "image", "document", "search_result", "tool_reference")):
        case "text":
            return [text_part(block.need("text", str))]
        case "image":
            return [_image(block.child("source"))]
        case "document":
            return _labels(block, "title", "context") + _document(block.child("source"))
        case "search_result":
            return _labels(block, "title", "source") + _content(block)
        case _:
            return [text_part(f"The tool {block.need('tool_name', str)} is available.")]


def _content(holder: JsonObject) -> list[Json]:
    return [part for block in holder.parts("content") for part in _parts(block)]


def _labels(block: JsonObject, *names: str) -> list[Json]:
    return [text_part(text) for name in names if (text := block.get(name, str))]


def _image(source: JsonObject) -> Json:
    match source.need("type", str):
        case "base64":
            return image_part(f"data:{source.need('media_type', str)};base64,{source.need('data', str)}")
        case "url":
            return image_part(source.need("url", str))
    raise source.unsupported("type", "Send the image as `base64` or `url`.")


def _document(source: JsonObject) -> list[Json]:
    match source.need("type", str):
        case "text":
            return [text_part(source.need("data", str))]
        case "content":
            return _content(source)
    raise source.unsupported("type", "Send the document's text, or its pages as images.")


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
    """The tools at the conversation's end, since a system message may add or remove one."""
    tools = {tool.get("name", str): tool for tool in request.children("tools")}
    removed = set()
    late = [message for message in request.children("messages") if message.fields["role"] == "system"]
    for change in (block for message in late for block in message.parts("content")):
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


def _set_thinking(fields: Json, thinking: JsonObject, effort: str | None, destination: Destination) -> bool:
    """In this protocol a model thinks only when asked to. Returns whether it was."""
    if kind := thinking.get("type", str):
        thinks = kind != "disabled"
    else:  # by one of chat's fields, which the worker will read
        has_effort = fields.get("reasoning_effort", "none") != "none" or "reasoning" in fields
        thinks = bool(fields.get("chat_template_kwargs", {}).get("enable_thinking", has_effort))
    if kind or (destination.builtin and not thinks):  # another server may refuse a field that it doesn't know
        chat.set_thinking(fields, thinks)
    if thinks:
        fields |= without_nulls({"thinking_budget": thinking.integer("budget_tokens", 0), "reasoning_effort": effort})
    return thinks
