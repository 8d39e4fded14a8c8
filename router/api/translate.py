"""The table of the dialects' routes, and the handlers of Messages, which are the simplest to copy from."""

from aiohttp import web

from router.api import ollama, ollama_models, translate_responses
from router.api.calls import incoming
from router.api.forward import relay
from router.api.service import Handler, Service
from router.api.translate_answer import Reply, json_response, speaks
from router.api.translate_body import empty_body, translate_into
from router.api.translate_counts import count_tokens
from router.dialects.messages.answer import MessagesWriter
from router.dialects.messages.request import translate
from router.dialects.writer import Stamp


async def _create_message(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    async with incoming(request, service) as call, empty_body(service) as body:
        if speaks(call, "messages"):
            return await relay(request, service, call)
        plan, stamp = await translate_into(body, call, translate), Stamp()
        reply = Reply(request, service, call, MessagesWriter(plan, stamp), plan.stream)
        return await reply.give_answer(plan.path, body, stamp)


async def _count_message(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    async with incoming(request, service) as call, empty_body(service) as body:
        if speaks(call, "messages"):
            return await relay(request, service, call)
        await translate_into(body, call, translate)
        return json_response({"input_tokens": await count_tokens(service, call, body)})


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
