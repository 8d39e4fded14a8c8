"""The routes of the Responses API, with its stored conversations and their compaction."""

import dataclasses
import logging
from functools import partial

from aiohttp import web

from router.api.client import Client, for_model
from router.api.dialects.attachments import send_fitted
from router.api.dialects.reply import Reply, complete, count_tokens, destination_of, json_response, speaks
from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import read_json, slimmed
from router.dialects.chat_stream import Ending, Piece, TokenCounts
from router.dialects.responses import compaction
from router.dialects.responses.answer import ResponsesWriter
from router.dialects.responses.request import CLOSING, ResponsesPlan, translate
from router.dialects.writer import Stamp
from router.errors import ApiError

log = logging.getLogger(__name__)


@for_model
async def create(client: Client) -> web.StreamResponse:
    if speaks(client, "responses"):
        return await client.relay()
    call, stamp = client.call, Stamp()
    body, plan = await _translate(client)
    writer = ResponsesWriter(plan, stamp)
    reply = Reply(client, writer, plan.stream)
    start = plan.conversation_at
    if summary := await _summary_if_due(call, plan, body):
        body, start = await _compacted(call, body, summary, plan)
        messages = await body.fetch(start, body.size - len(CLOSING))
        await reply.send(lambda: writer.add_compaction(messages))
    pieces: list[Piece] = [Ending(False, None, TokenCounts())]
    if not plan.only_compacts:
        pieces = await send_fitted(call, body, lambda fitted: reply.follow(plan.path, fitted, stamp))
    *calls, ending = pieces
    assert isinstance(ending, Ending)
    await reply.add(calls)
    await reply.send(lambda: writer.close_item(ending))
    if plan.store:  # before the last event, at which a client may already send its next request
        stretch, said = range(start, body.size - len(CLOSING)), b"" if plan.only_compacts else b"," + writer.reply()
        await client.service.responses.put(stamp.id, call.caller.key_id, body, stretch, said, writer.items)
    await reply.add([ending])
    return await reply.end()


@for_model
async def count(client: Client) -> web.StreamResponse:
    if speaks(client, "responses"):
        return await client.relay()
    body, _ = await _translate(client)
    return json_response({"object": "response.input_tokens", "input_tokens": await _count(client.call, body)})


async def _translate(client: Client) -> tuple[Body, ResponsesPlan]:
    """A stored conversation goes in as the bytes that it was sent as before, so it is never parsed again."""
    call, store = client.call, client.service.responses
    body, destination, references = call.new_body(), destination_of(call), store.references(call.caller.key_id)
    async with slimmed(client.json) as slim:
        text, plan = await slim.apply(lambda document: translate(document, destination, references.find))
        await slim.write(text[: plan.conversation_at], body)
        conversation_at = body.size
        if plan.previous_id:
            await store.copy_conversation(plan.previous_id, call.caller.key_id, body)
            body.append(b",")
        await slim.write(text[plan.conversation_at :], body)
        echo = b"{}" if slim.is_marked(plan.texts_echo) else plan.texts_echo
    if references.lost:
        log.warning("%s gets notes for %d referenced items that are no longer stored", call.name, references.lost)
    return body, dataclasses.replace(plan, conversation_at=conversation_at, texts_echo=echo)


async def _count(call: Call, body: Body) -> int:
    return await send_fitted(call, body, partial(count_tokens, call))


async def _summary_if_due(call: Call, plan: ResponsesPlan, body: Body) -> str | None:
    threshold = plan.compact_at_tokens
    if not plan.only_compacts and (threshold is None or await _count(call, body) < threshold):
        return None
    question = call.new_body()
    async with slimmed(await read_json(body)) as slim:
        text, has_older = await slim.apply(lambda fields: compaction.summary_request(fields, threshold))
        await slim.write(text, question)
    if not has_older:
        return None
    if summary := (await send_fitted(call, question, partial(complete, call)))[0].strip():
        return summary
    message = f"{call.name!r} wrote an empty summary. Shorten the conversation, or leave out `context_management`."
    raise ApiError(502, "compaction_failed", message)


async def _compacted(call: Call, body: Body, summary: str, plan: ResponsesPlan) -> tuple[Body, int]:
    """The shorter request, and where its conversation starts."""
    compacted = call.new_body()
    async with slimmed(await read_json(body)) as slim:
        text, start = await slim.apply(lambda fields: compaction.compacted(fields, summary, plan.has_instructions))
        await slim.write(text[:start], compacted)
        conversation_at = compacted.size
        await slim.write(text[start:], compacted)
    return compacted, conversation_at
