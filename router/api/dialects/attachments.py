"""Sending a translated request to a server that isn't built in, so that no past attachment blocks it.

Nothing tells the router whether such a server reads images. So it gets them, and if it refuses the request, it gets the
request once more with notes in place of the past ones.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import read_json, slimmed
from router.dialects.chat_stream import Refusal
from router.dialects.conversation import for_another_server, is_text, parts_of
from router.dialects.documents import Json, dump

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LISTED_CONTENT = b'"content":['  # a translated message has a list of parts only if one is an attachment
_REFUSALS = (400, 415, 422, 500, 501)  # llama-server says 500 to an image that its model can't read


async def send_fitted(call: Call, chat_request: Body, send: Callable[[Body], Awaitable[Result]]) -> Result:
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
