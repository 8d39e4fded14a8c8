"""Keeping past attachments from blocking a conversation with a server that isn't built in, and so puts no notes."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiohttp import web

from router.api.client import Client, for_model
from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import JsonBody, read_json, slimmed
from router.dialects.chat_stream import Refusal
from router.dialects.conversation import for_another_server, is_text, note_past_attachments, parts_of
from router.dialects.documents import Json, dump

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LISTED_CONTENT = b'"content":['  # a translated message has a list of parts only if one is an attachment
_REFUSALS = (400, 415, 422, 500, 501)  # llama-server says 500 to an image that its model can't read
# The types of part that a GGUF model can't read, by its kind. A projector, which makes it `vlm`, may also hear.
_UNREAD_BY_GGUF = {"vlm": ("file", "video_url"), "chat": ("file", "video_url", "image_url", "input_audio")}


@for_model
async def chat(client: Client) -> web.StreamResponse:
    """Chat completions pass as bytes. Only of a GGUF model does the router know what it can't read."""
    model, request = client.call.target.model, client.request
    is_gguf = model.entry.command and model.folder
    kinds = _UNREAD_BY_GGUF.get(model.entry.kind or "") if is_gguf and isinstance(request.fields, JsonBody) else None
    if kinds:
        await _note_past_attachments(client, kinds)
    return await client.relay()


async def _note_past_attachments(client: Client, kinds: tuple[str, ...]) -> None:
    sent = client.request.body
    is_mentioned = await asyncio.to_thread(lambda: any(sent.find(dump(kind), 0) >= 0 for kind in kinds))
    if not is_mentioned:
        return
    async with slimmed(client.json) as slim:
        if text := await slim.apply(lambda request: note_past_attachments(request, kinds)):
            await slim.write(text, body := client.call.new_body())
            client.request = dataclasses.replace(client.request, body=body, fields=await read_json(body))


async def send_fitted(call: Call, chat_request: Body, send: Callable[[Body], Awaitable[Result]]) -> Result:
    """Send a translated request.

    Nothing says whether any server reads images. So it gets them, and if it refuses the request, it gets the request
    once more with notes in place of the past ones.
    """
    if call.target.model.builtin or await asyncio.to_thread(chat_request.find, _LISTED_CONTENT, 0) < 0:
        return await send(chat_request)
    with_images, attachment_count = await _fitted(call, chat_request, with_past_images=True)
    try:
        return await send(with_images)
    except Refusal as refusal:
        if refusal.status not in _REFUSALS:
            raise
        without_images, left_count = await _fitted(call, chat_request, with_past_images=False)
        if left_count == attachment_count:  # it has no past image
            raise
        log.info("%s refused a conversation (%s), so it gets notes in place of past images", call.name, refusal.status)
    return await send(without_images)


async def _fitted(call: Call, chat_request: Body, with_past_images: bool) -> tuple[Body, int]:
    """The request for that server, and how many attachments it has."""

    def fit(request: Json) -> tuple[bytes, int]:
        if "messages" not in request:  # a raw prompt, whose schema has those bytes
            return dump(request), 0
        messages = for_another_server(request["messages"], with_past_images)
        return dump(request | {"messages": messages}), sum(
            not is_text(part) for each in messages for part in parts_of(each)
        )

    body = call.new_body()
    async with slimmed(await read_json(chat_request)) as slim:
        text, count = await slim.apply(fit)
        await slim.write(text, body)
    return body, count
