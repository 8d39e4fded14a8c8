"""Questions that the router itself puts to a model on a client's behalf."""

import re

from router.api.calls import ask
from router.api.service import Service
from router.api.translate_answer import raise_refusal, read_small
from router.api.translate_body import empty_body, slimmed
from router.calls.body import Body
from router.calls.call import Call
from router.dialects.chat_request import CHAT_PATH
from router.dialects.chat_stream import ChatReader, Ending, Overflow, Text
from router.dialects.documents import Json, dump
from router.errors import ApiError

_COUNT = re.compile(rb'{"count":(\d+)')  # the tokens that follow it may be megabytes


async def count_tokens(service: Service, call: Call, chat_request: Body) -> int:
    if call.target.model.builtin:
        async with ask(service, call.name, "/tokenize", chat_request, within=call) as answer:
            await raise_refusal(answer)
            found = _COUNT.match(await read_small(answer))
        assert found
        return int(found[1])
    # Servers agree on no route that counts a chat's tokens, but all report them with an answer.
    async with empty_body(service) as shortest:
        await _limit_to_one_token(chat_request, shortest)
        try:
            tokens = (await complete(service, call, shortest))[1].tokens.prompt
        except Overflow as error:
            if not error.prompt_tokens:
                raise
            tokens = error.prompt_tokens
    if not tokens:
        raise ApiError(502, "worker_failed", f"The server of {call.name!r} reports no `usage`, so it can't count.")
    return tokens


async def complete(service: Service, call: Call, chat_request: Body) -> tuple[str, Ending]:
    reader = ChatReader("")
    async with ask(service, call.name, CHAT_PATH, chat_request, within=call) as answer:
        await raise_refusal(answer)
        pieces = [piece async for data in answer for piece in reader.feed(data)]
    pieces += reader.close()
    ending = pieces[-1]
    assert isinstance(ending, Ending)
    return "".join(piece.text for piece in pieces if isinstance(piece, Text)), ending


async def _limit_to_one_token(chat_request: Body, into: Body) -> None:
    def limited(fields: Json) -> bytes:
        return dump(fields | {"max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens": 1})

    async with slimmed(chat_request) as slim:
        await slim.write(await slim.apply(limited), into)
