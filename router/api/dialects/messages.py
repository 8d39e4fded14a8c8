"""The routes of the Messages API, whose handlers are the simplest to copy from."""

from functools import partial

from aiohttp import web

from router.api.client import Client, for_model
from router.api.dialects.attachments import send_fitted
from router.api.dialects.reply import Reply, count_tokens, json_response, speaks, translate_into
from router.dialects.messages.answer import MessagesWriter
from router.dialects.messages.request import translate
from router.dialects.writer import Stamp


@for_model
async def create(client: Client) -> web.StreamResponse:
    if speaks(client, "messages"):
        return await client.relay()
    (body, plan), stamp = await translate_into(client, translate), Stamp()
    reply = Reply(client, MessagesWriter(plan, stamp), plan.stream)
    await reply.add(await send_fitted(client.call, body, lambda fitted: reply.follow(plan.path, fitted, stamp)))
    return await reply.end()


@for_model
async def count(client: Client) -> web.StreamResponse:
    if speaks(client, "messages"):
        return await client.relay()
    body, _ = await translate_into(client, translate)
    return json_response({"input_tokens": await send_fitted(client.call, body, partial(count_tokens, client.call))})
