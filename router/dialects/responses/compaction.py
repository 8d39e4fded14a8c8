"""`context_management`: the model summarises the older messages, and a `compaction` item stands for them afterwards.

The item holds the messages that replace the conversation. They are encoded but not encrypted, since the client could
send any messages anyway.
"""

import base64
from itertools import takewhile

from router.dialects.chat_request import STREAMED
from router.dialects.conversation import Conversation, parts_of, text_part
from router.dialects.documents import Json, JsonObject, dump, load

MOST_SUMMARY_TOKENS = 1024
_PREFIX = "mlx-swap.1."
_MLX_VLM_PREFIX = "mlx-vlm.compaction."
_REQUEST = (
    "Summarise this conversation for someone who must carry it on without having seen it. Keep the goals, decisions, "
    "names, figures and open tasks. Answer with the summary alone."
)
_HEADING = "This is a summary of the conversation so far:"
# An alias's defaults reach every request to its model. These undo the ones that would spoil a summary.
_PLAIN = {
    "context_management": [],
    "response_format": {"type": "text"},
    "chat_template_kwargs": {"enable_thinking": False},
    "stop": [],
}


def summary_request(chat_request: Json, threshold_tokens: int | None) -> tuple[bytes, bool]:
    """The request for a summary, and whether there is anything to summarise."""
    system, older, _ = _split(chat_request["messages"])
    conversation = Conversation(system + older)
    conversation.say("user", [text_part(_REQUEST)])
    fields = {"model": chat_request["model"], **STREAMED, "temperature": 0, "reasoning_effort": "none"}
    fields |= {name: value for name, value in _PLAIN.items() if name in chat_request}
    limit = max(64, min(MOST_SUMMARY_TOKENS, threshold_tokens // 4)) if threshold_tokens else MOST_SUMMARY_TOKENS
    return dump({**fields, "max_tokens": limit, "messages": conversation.finish()}), bool(older)


def compacted(chat_request: Json, summary: str, has_instructions: bool) -> tuple[bytes, int]:
    """The request with the summary in place of the older messages, and where its conversation starts."""
    system, _, latest = _split(chat_request.pop("messages"))
    conversation = Conversation(system)
    conversation.say("user", [text_part(_HEADING), text_part(summary)])
    if latest[0]["role"] == "user":
        conversation.say("user", parts_of(latest.pop(0)))
    messages = conversation.finish() + latest
    body = dump({**chat_request, "messages": messages})
    return body, len(body) - len(dump(messages[has_instructions:]))


def encoded(content: bytes) -> str:
    """An item's `encrypted_content`. It has line breaks, so that the router doesn't take it for an image."""
    return _PREFIX + base64.encodebytes(content).decode()


def decoded_text(item: JsonObject) -> str:
    """Empty for another server's item."""
    content = item.get("encrypted_content", str) or ""
    try:
        return base64.b64decode(content.removeprefix(_PREFIX)).decode() if content.startswith(_PREFIX) else ""
    except ValueError:
        raise item.invalid("encrypted_content", "is damaged") from None


def is_own(item: JsonObject) -> bool:
    content = item.need("encrypted_content", str)
    if content.startswith(_MLX_VLM_PREFIX):
        raise item.invalid("encrypted_content", "was made by mlx-vlm's server. Send the whole conversation instead")
    return content.startswith(_PREFIX)


def restore(item: JsonObject) -> list[Json]:
    try:
        messages = load(decoded_text(item))
    except ValueError:
        messages = None
    if not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise item.invalid("encrypted_content", "is damaged")
    return messages


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str(), **rest}:
            return isinstance(rest.get("tool_calls", []), list) and isinstance(rest.get("reasoning_content", ""), str)
        case {"role": "user" | "tool", "content": list(parts), **rest}:
            return "reasoning_content" not in rest and all(map(_is_part, parts))
    return False


def _is_part(part: object) -> bool:
    match part:
        case {"type": str(kind), **rest}:
            return kind != "text" or isinstance(rest.get("text"), str)
    return False


def _split(messages: list[Json]) -> tuple[list[Json], list[Json], list[Json]]:
    """The opening system messages, the older ones, and the latest: a user's message, or calls with their results."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    start = len(messages) - 1
    while start > len(system) and messages[start]["role"] in ("tool", "system"):
        start -= 1
    start = max(start, len(system))
    return system, messages[len(system) : start], messages[start:]
