"""What every dialect does around its translation: write the chat request, ask the model, and answer in kind."""

import re
from collections.abc import Callable, Iterable

from aiohttp import web

from router.api.client import LARGEST_ERROR_BYTES, Client, raise_refusal
from router.api.streams import EVENTS
from router.calls.body import Body
from router.calls.call import Call
from router.calls.json_body import Result, read_json, slimmed
from router.calls.request import translated
from router.dialects.chat_request import CHAT_PATH, Destination
from router.dialects.chat_stream import ChatReader, Ending, Overflow, Piece, Text
from router.dialects.documents import Json, dump
from router.dialects.writer import Stamp, Writer
from router.errors import ApiError
from workers.contract.protocol import PROMPT_TOKENS_HEADER

_COUNT = re.compile(rb'{"count":(\d+)')  # the tokens that follow it may be megabytes


def speaks(client: Client, api: str) -> bool:
    """Whether the model's own server takes this dialect, so that the request can pass as bytes."""
    model = client.call.target.model
    return not model.builtin and api in model.entry.apis


def destination_of(call: Call) -> Destination:
    return Destination(call.name, call.target.model.builtin, call.target.defaults)


async def translate_into(
    client: Client, translate: Callable[[Json, Destination], tuple[bytes, Result]]
) -> tuple[Body, Result]:
    """A new body with the request's translation, and the plan for its answer."""
    body, destination = client.call.new_body(), destination_of(client.call)
    async with slimmed(client.json) as slim:
        text, plan = await slim.apply(lambda document: translate(document, destination))
        await slim.write(text, body)
    return body, plan


def json_response(document: Json, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dump(document), content_type="application/json", headers=headers)


class Reply:
    """One answer in a dialect, streamed or whole. To its client it is the `Stream`."""

    def __init__(self, client: Client, writer: Writer, stream: bool) -> None:
        self._client, self._writer, self._is_stream = client, writer, stream
        self.content_type = writer.content_type
        if stream:
            client.expect(self)

    async def follow(self, path: str, body: Body, stamp: Stamp) -> list[Piece]:
        """Ask the model and pass its answer on. Returns the last pieces, which the caller is to `add`."""
        reader = ChatReader(stamp.id)
        async with self._client.call.open(translated(path, body)) as answer:
            await raise_refusal(answer)
            self._client.stream_headers["Server-Timing"] = answer.lease.server_timing()
            self._writer.waited_ns = round((answer.lease.queue_seconds + answer.lease.load_seconds) * 1e9)
            if self._client.call.target.model.builtin:
                self._writer.prompt_tokens = int(answer.headers.get(PROMPT_TOKENS_HEADER, 0))
            if answer.headers.get("Content-Type", "").startswith(EVENTS):
                await self.send(list)  # the worker has admitted it, so the stream can begin
            async for data in answer:
                await self.add(reader.feed(data))
        return list(reader.close())

    async def add(self, pieces: Iterable[Piece]) -> None:
        events: list[Json] = []
        try:
            for piece in pieces:
                if self._is_stream and not self._client.is_streaming:
                    await self._client.write()
                events += self._writer.add(piece)
        finally:  # what came before an error in the same bytes still belongs to the client
            if events and self._is_stream:
                await self._client.write(self._writer.encode(events))

    async def send(self, make_events: Callable[[], list[Json]]) -> None:
        """The events are made only now, because some dialects number them in order."""
        if self._is_stream:
            await self._client.write()
        if (events := make_events()) and self._is_stream:
            await self._client.write(self._writer.encode(events))

    async def end(self) -> web.StreamResponse:
        if self._client.is_streaming:
            return await self._client.end()
        return json_response(self._writer.whole(), self._client.stream_headers)

    def begin(self) -> bytes:
        return self._writer.encode(self._writer.begin())

    def sign_of_life(self) -> bytes:
        return self._writer.encode(self._writer.sign_of_life())

    def fail(self, error: ApiError) -> bytes:
        return self._writer.encode(self._writer.fail(error))


async def count_tokens(call: Call, chat_request: Body) -> int:
    if call.target.model.builtin:
        async with call.open(translated("/tokenize", chat_request)) as answer:
            await raise_refusal(answer)
            found = _COUNT.match(await answer.read(LARGEST_ERROR_BYTES))
        assert found
        return int(found[1])
    # Servers agree on no route that counts a chat's tokens, but all report them with an answer.
    shortest = call.new_body()
    async with slimmed(await read_json(chat_request)) as slim:
        await slim.write(await slim.apply(_limited_to_one_token), shortest)
    try:
        tokens = (await complete(call, shortest))[1].tokens.prompt
    except Overflow as error:
        if not error.prompt_tokens:
            raise
        tokens = error.prompt_tokens
    if not tokens:
        raise ApiError(502, "worker_failed", f"The server of {call.name!r} reports no `usage`, so it can't count.")
    return tokens


async def complete(call: Call, chat_request: Body) -> tuple[str, Ending]:
    """Put a question of the router's own to the model."""
    reader = ChatReader("")
    async with call.open(translated(CHAT_PATH, chat_request)) as answer:
        await raise_refusal(answer)
        pieces = [piece async for data in answer for piece in reader.feed(data)]
    pieces += reader.close()
    ending = pieces[-1]
    assert isinstance(ending, Ending)
    return "".join(piece.text for piece in pieces if isinstance(piece, Text)), ending


def _limited_to_one_token(fields: Json) -> bytes:
    return dump(fields | {"max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens": 1})
