"""The table of the dialects' routes, and the handlers of Messages, which are the simplest to copy from."""

from aiohttp import web

from router.api import ollama, ollama_models, translate_responses
from router.api.client import Client, for_model
from router.api.dialects.reply import Reply, count_tokens, json_response, speaks, translate_into
from router.api.service import Handler
from router.dialects.messages.answer import MessagesWriter
from router.dialects.messages.request import translate
from router.dialects.writer import Stamp


@for_model
async def _create_message(client: Client) -> web.StreamResponse:
    if speaks(client, "messages"):
        return await client.relay()
    (body, plan), stamp = await translate_into(client, translate), Stamp()
    reply = Reply(client, MessagesWriter(plan, stamp), plan.stream)
    await reply.add(await reply.follow(plan.path, body, stamp))
    return await reply.end()


@for_model
async def _count_message(client: Client) -> web.StreamResponse:
    if speaks(client, "messages"):
        return await client.relay()
    body, _ = await translate_into(client, translate)
    return json_response({"input_tokens": await count_tokens(client.call, body)})


ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/messages": {"POST": _create_message},
    "/v1/messages/count_tokens": {"POST": _count_message},
    "/v1/responses": {"POST": translate_responses.create},
    "/v1/responses/input_tokens": {"POST": translate_responses.count},
    "/api/chat": {"POST": ollama.chat},
    "/api/generate": {"POST": ollama.generate},
    "/api/embed": {"POST": ollama.embed},
    "/api/embeddings": {"POST": ollama.embed},
    "/api/version": {"GET": ollama_models.version},
    "/api/tags": {"GET": ollama_models.tags},
    "/api/ps": {"GET": ollama_models.ps},
    "/api/show": {"POST": ollama_models.show},
    "/api/pull": {"POST": ollama_models.pull},
    "/api/create": {"POST": ollama_models.refuse},
    "/api/copy": {"POST": ollama_models.refuse},
    "/api/push": {"POST": ollama_models.refuse},
    "/api/delete": {"DELETE": ollama_models.refuse},
    "/api/blobs/": {"GET": ollama_models.refuse, "POST": ollama_models.refuse},
}
