"""From a Responses request to a chat request."""

from dataclasses import dataclass, field

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Destination
from router.dialects.documents import Json, JsonObject, dump, without_nulls
from router.dialects.responses import history, tools

# A response repeats parts of its request, which the router must hold meanwhile.
LARGEST_ECHO_BYTES = 256 * 1024
CLOSING = b"]}"  # what follows the last message of a chat request
_REFUSED = {
    "background": "Wait for the answer, or stream it.",
    "conversation": "Send the conversation in `input`, or use `previous_response_id`.",
    "prompt": "Send the text itself, as `instructions` and `input`.",
    "top_logprobs": "Use /v1/chat/completions.",
}
_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_ECHOED_STRINGS = ("previous_response_id", "safety_identifier", "prompt_cache_key")
# The words that a response may have for these. A request may have others.
_EFFORTS = ("none", "low", "medium", "high", "xhigh")
_SUMMARIES = ("auto", "concise", "detailed")
_VERBOSITIES = ("low", "medium", "high")


@dataclass(frozen=True)
class ResponsesPlan(AnswerPlan):
    settings_echo: bytes = b"{}"
    texts_echo: bytes = b"{}"
    offered: dict[str, tools.OfferedTool] = field(default_factory=dict)
    store: bool = True
    encodes_reasoning: bool = False
    previous_id: str | None = None  # the stored conversation that goes before this one
    has_instructions: bool = False
    # The request's bytes from here up to its CLOSING are the messages that a later request may carry on.
    conversation_at: int = 0
    compact_at_tokens: int | None = None
    only_compacts: bool = False  # it asks for a compaction item, and for no answer


def translate(document: Json, destination: Destination, find_item: history.FindItem) -> tuple[bytes, ResponsesPlan]:
    request = destination.with_defaults(document)
    request.refuse(_REFUSED)
    items = history.items_of(request)
    for update in (item for item in items if item.fields.get("type") == "configuration_update"):
        request.fields |= {name: given for name in ("reasoning", "text") if (given := update.get(name, dict))}
    only_compacts = bool(items) and items[-1].fields.get("type") == "compaction_trigger"
    messages, is_compacted = history.read(items, find_item)
    instructions, previous_id = request.get("instructions", str), request.get("previous_response_id", str)
    if not (messages or instructions or previous_id):
        raise request.invalid("input", "must be a string, or a list with at least one message")
    if only_compacts or not messages:
        # Many templates demand a user's turn. And a summary stands for all but the latest one.
        messages.append({"role": "user", "content": ""})
    tool_fields, offered = tools.read_tools(request, items)
    wanted_format = _format(request.child("text").child("format"))
    own = {"max_tokens": request.integer("max_output_tokens", 1), "response_format": wanted_format}
    fields = chat.common_fields(request, destination) | tool_fields | without_nulls(own)
    opening = [{"role": "system", "content": instructions}] if instructions else []
    before = chat.encode(destination, fields, messages=opening).removesuffix(CLOSING) + b"," * len(opening)
    plan = ResponsesPlan(
        destination.name,
        bool(request.get("stream", bool)),
        settings_echo=_echo(_settings(request, fields)),
        texts_echo=_echo(_texts(request, wanted_format)),
        offered={name: tool for name, tool in offered.items() if tool != tools.OfferedTool("function", name)},
        store=request.get("store", bool) is not False,
        encodes_reasoning="reasoning.encrypted_content" in (request.get("include", list) or ()),
        previous_id=None if is_compacted else previous_id or None,
        has_instructions=bool(instructions),
        conversation_at=len(before),
        compact_at_tokens=_compaction_threshold(request),
        only_compacts=only_compacts,
    )
    return chat.encode(destination, fields, messages=opening + messages), plan


def _format(wanted: JsonObject) -> Json | None:
    match wanted.word("type", ("text", "json_object", "json_schema"), default="text"):
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            holder = wanted.child("json_schema") if wanted.get("json_schema", dict) else wanted  # as chat nests it
            schema, name = holder.need("schema", dict), holder.get("name", str)
            return chat.schema_format(schema, name, holder.get("description", str))
    return None


def _compaction_threshold(request: JsonObject) -> int | None:
    for rule in request.children("context_management"):
        rule.word("type", ("compaction",))
        if (tokens := rule.integer("compact_threshold", 1)) is None:
            raise rule.invalid("compact_threshold", "is missing")
        return tokens
    return None


def _settings(request: JsonObject, fields: Json) -> Json:
    reasoning = request.fields.get("reasoning")
    effort, summary = fields.get("reasoning_effort"), reasoning.get("summary") if isinstance(reasoning, dict) else None
    return {
        **{name: fields.get(name) for name in _ECHOED_SAMPLING},
        **{name: request.get(name, str) for name in _ECHOED_STRINGS},
        "max_output_tokens": request.integer("max_output_tokens", 1),
        "max_tool_calls": request.integer("max_tool_calls", 0),
        "parallel_tool_calls": request.get("parallel_tool_calls", bool),
        "reasoning": {
            "effort": effort if effort in _EFFORTS else None,
            "summary": summary if summary in _SUMMARIES else None,
        },
    }


def _texts(request: JsonObject, wanted_format: Json | None) -> Json:
    text: Json = {"format": wanted_format or {"type": "text"}}
    if schema := text["format"].get("json_schema"):
        text["format"] = {"type": "json_schema", "description": None, **schema, "strict": True}
    if (verbosity := request.child("text").fields.get("verbosity")) in _VERBOSITIES:
        text["verbosity"] = verbosity
    given = {"instructions": request.get("instructions", str), "metadata": request.get("metadata", dict)}
    return given | {"text": text} | tools.echo(request)


def _echo(fields: Json) -> bytes:
    echo = dump(without_nulls(fields))
    return echo if len(echo) <= LARGEST_ECHO_BYTES else b"{}"
