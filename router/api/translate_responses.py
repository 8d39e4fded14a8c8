"""The routes of the Responses API, with its stored conversations and their compaction."""

import dataclasses

from aiohttp import web

from router.api.client import Client, for_model
from router.api.dialects.reply import Reply, complete, count_tokens, destination_of, json_response, speaks
from router.api.translate_sealed import unsealed
from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import read_json, slimmed
from router.dialects.responses import compaction
from router.dialects.responses.answer import ResponsesWriter
from router.dialects.responses.request import CLOSING, ResponsesPlan, translate
from router.dialects.writer import Stamp
from router.errors import ApiError


@for_model
async def create(client: Client) -> web.StreamResponse:
    if speaks(client, "responses"):
        return await client.relay()
    call, body = client.call, client.call.new_body()
    plan, stamp = await _translate_into(body, client), Stamp()
    writer = ResponsesWriter(plan, stamp)
    reply, start = Reply(client, writer, plan.stream), plan.conversation_at
    if summary := await _summary_if_due(call, plan, body):
        whole, body = body, call.new_body()
        start = await _compact_into(body, whole, summary, plan)
        content = compaction.item_content(await body.fetch(start, body.size - len(CLOSING)))
        await reply.send(lambda: writer.add_compaction(content))
    *calls, ending = await reply.follow(plan.path, body, stamp)
    await reply.add(calls)
    if plan.store:  # before the last event, at which a client may already send its next request
        end = body.size - len(CLOSING)
        await client.service.responses.put(writer.id, call.caller.key_id, body, start, end, b"," + writer.reply())
    await reply.add([ending])
    return await reply.end()


@for_model
async def count(client: Client) -> web.StreamResponse:
    if speaks(client, "responses"):
        return await client.relay()
    await _translate_into(body := client.call.new_body(), client)
    return json_response({"object": "response.input_tokens", "input_tokens": await count_tokens(client.call, body)})


async def _translate_into(body: Body, client: Client) -> ResponsesPlan:
    """A stored conversation goes in as the bytes that it was sent as before, so it is never parsed again."""
    call, service = client.call, client.service
    destination, env = destination_of(call), call.target.model.entry.env
    async with slimmed(client.json) as slim:
        text, plan = await slim.apply(lambda document: translate(unsealed(document, env), destination))
        await slim.write(text[: plan.conversation_at], body)
        conversation_at = body.size
        if plan.previous_id:
            await service.responses.copy(plan.previous_id, call.caller.key_id, body)
            body.append(b",")
        await slim.write(text[plan.conversation_at :], body)
        echo = b"{}" if slim.is_marked(plan.texts_echo) else plan.texts_echo
    return dataclasses.replace(plan, conversation_at=conversation_at, texts_echo=echo)


async def _summary_if_due(call: Call, plan: ResponsesPlan, body: Body) -> str | None:
    threshold = plan.compact_at_tokens
    if threshold is None or await count_tokens(call, body) < threshold:
        return None
    if not await _summary_request_into(question := call.new_body(), body, threshold):
        return None
    if summary := (await complete(call, question))[0].strip():
        return summary
    message = f"{call.name!r} wrote an empty summary. Shorten the conversation, or leave out `context_management`."
    raise ApiError(502, "compaction_failed", message)


async def _summary_request_into(question: Body, body: Body, threshold_tokens: int) -> bool:
    async with slimmed(await read_json(body)) as slim:
        text, has_older = await slim.apply(lambda fields: compaction.summary_request(fields, threshold_tokens))
        await slim.write(text, question)
    return has_older


async def _compact_into(compacted: Body, body: Body, summary: str, plan: ResponsesPlan) -> int:
    """Returns where its conversation starts."""
    async with slimmed(await read_json(body)) as slim:
        text, start = await slim.apply(lambda fields: compaction.compacted(fields, summary, plan.has_instructions))
        await slim.write(text[:start], compacted)
        conversation_at = compacted.size
        await slim.write(text[start:], compacted)
    return conversation_at
