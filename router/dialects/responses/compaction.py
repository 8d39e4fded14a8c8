"""`context_management`: the model summarises the older messages, and a `compaction` item stands for them afterwards.

The item holds the messages that replace the conversation. They are encoded but not encrypted, since the client could
send any messages anyway.
"""

import base64
from itertools import takewhile

import orjson

from router.dialects.chat_request import STREAMED, Conversation, text_part
from router.dialects.documents import Json, JsonObject, dump

MOST_SUMMARY_TOKENS = 1024
_PREFIX = "mlx-swap.1."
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


def summary_request(chat_request: Json, threshold_tokens: int) -> tuple[bytes, bool]:
    """The request for a summary, and whether there is anything to summarise."""
    system, older, _ = _split(chat_request["messages"])
    conversation = Conversation(system + older)
    conversation.say("user", [text_part(_REQUEST)])
    fields = {"model": chat_request["model"], **STREAMED, "temperature": 0, "reasoning_effort": "none"}
    fields |= {name: value for name, value in _PLAIN.items() if name in chat_request}
    limit = max(64, min(MOST_SUMMARY_TOKENS, threshold_tokens // 4))
    return dump({**fields, "max_tokens": limit, "messages": conversation.finish()}), bool(older)


def compacted(chat_request: Json, summary: str, has_instructions: bool) -> tuple[bytes, int]:
    """The request with the summary in place of the older messages, and where its conversation starts."""
    system, _, latest = _split(chat_request.pop("messages"))
    conversation = Conversation(system)
    conversation.say("user", [text_part(_HEADING), text_part(summary)])
    if latest[0]["role"] == "user":
        content = latest.pop(0)["content"]
        conversation.say("user", [text_part(content)] if isinstance(content, str) else content)
    messages = conversation.finish() + latest
    body = dump({**chat_request, "messages": messages})
    return body, len(body) - len(dump(messages[has_instructions:]))


def item_content(conversation: bytes) -> str:
    """Its base64 has line breaks, so that the router doesn't take it for an image and leave it unread."""
    return _PREFIX + base64.encodebytes(b"[%s]" % conversation).decode()


def restore(item: JsonObject) -> list[Json]:
    content = item.need("encrypted_content", str)
    problem = item.invalid("encrypted_content", "was not made by mlx-swap. Send the conversation")
    try:
        messages = orjson.loads(base64.b64decode(content.removeprefix(_PREFIX)))
    except ValueError:
        raise problem from None
    if not (content.startswith(_PREFIX) and isinstance(messages, list) and all(map(_is_message, messages))):
        raise problem
    return messages


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str(), **rest}:
            return isinstance(rest.get("tool_calls", []), list) and isinstance(rest.get("reasoning_content", ""), str)
        case {"role": "user", "content": list(parts), **rest}:
            return not rest and all(map(_is_part, parts))
    return False


def _is_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()} | {"type": "image_url"}:
            return True
    return False


def _split(messages: list[Json]) -> tuple[list[Json], list[Json], list[Json]]:
    """The opening system messages, the older ones, and the latest: a user's message, or calls with their results."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    start = len(messages) - 1
    while start > len(system) and messages[start]["role"] in ("tool", "system"):
        start -= 1
    start = max(start, len(system))
    return system, messages[len(system) : start], messages[start:]
