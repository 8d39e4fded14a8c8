"""Translating a request's body, in memory that doesn't grow with its images.

The bulk of a large body is base64, which no translation looks into. So each long run of it stays where it is, on disk,
and a short marker stands for it while the rest is parsed and translated. The runs are then copied into the new body.
"""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import TypeVar

from router.api.calls import new_body
from router.api.service import Service
from router.calls import json_outline
from router.calls.body import BLOCK_BYTES, Body
from router.calls.call import Call
from router.calls.json_fields import JsonBodyFields, not_an_object
from router.dialects.chat_request import Destination
from router.dialects.documents import Json
from router.errors import ApiError
from router.units import format_size

Result = TypeVar("Result")

# These two bound what a parse takes outside the budget. Each is more than a million tokens of prose or code have.
LARGEST_TEXT_BYTES = 8 * 10**6
MOST_SEPARATORS = 250_000
ON_LOOP_BYTES = 64 * 1024  # a translation of this much holds up other requests for a few milliseconds at worst
# Some JSON writers escape every slash. A run's start stays in the text, since it may finish an escape or tell an
# image's format, and its end is never inside an escape.
_LONG_RUN = re.compile(rb"[A-Za-z0-9+/]{16}((?:[A-Za-z0-9+/]++|\\/)++)")
_SHORTEST_RUN_BYTES = 4096
_INDEX_DIGITS = 8
# Parses run one at a time, in two lines, so that an ordinary conversation never waits behind a body full of images.
_ordinary_line, _large_line = asyncio.Lock(), asyncio.Lock()


class SlimBody:
    """A JSON body's text, with markers for its long runs of base64."""

    def __init__(self, source: Body) -> None:
        self._source = source
        self._text = bytearray()
        self._marker = secrets.token_hex(16).encode()
        self._runs: list[tuple[int, int]] = []

    async def read(self) -> None:
        if self._source.size <= BLOCK_BYTES:
            self._text += await self._source.fetch(0, self._source.size)
        else:
            for start in range(0, self._source.size, ON_LOOP_BYTES):
                self._take(await self._source.fetch(start, min(self._source.size, start + ON_LOOP_BYTES)), start)
        if sum(map(self._text.count, b",[{")) > MOST_SEPARATORS:
            raise _too_large(f"{MOST_SEPARATORS:,} commas and opening brackets")

    async def apply(self, translate: Callable[[Json], Result]) -> Result:
        def run() -> Result:
            text, self._text = bytes(self._text), bytearray()
            try:
                document = json_outline.parse(text)
            except ValueError as error:
                raise ApiError(400, "invalid_json", f"The body is not usable JSON: {error}.") from error
            return translate(document)

        return run() if len(self._text) <= ON_LOOP_BYTES else await asyncio.to_thread(run)

    def is_marked(self, text: bytes) -> bool:
        return self._marker in text

    async def write(self, text: bytes, into: Body) -> None:
        """Add translated text to a body, with the runs back in place."""
        first, *marked = text.split(self._marker)
        await into.fill(first)
        for stretch in marked:
            await into.fill(await self._source.fetch(*self._runs[int(stretch[:_INDEX_DIGITS])]))
            await into.fill(stretch[_INDEX_DIGITS:])
        await finish(into)

    def _take(self, block: bytes, offset: int) -> None:
        taken = 0
        for run in _LONG_RUN.finditer(block):
            start, end = run.span(1)
            if end - start >= _SHORTEST_RUN_BYTES:
                self._text += b"%s%s%0*d" % (block[taken:start], self._marker, _INDEX_DIGITS, len(self._runs))
                self._runs.append((offset + start, offset + end))
                taken = end
        self._text += block[taken:]
        if len(self._text) > LARGEST_TEXT_BYTES:
            raise _too_large(f"{format_size(LARGEST_TEXT_BYTES)} besides its images")


@asynccontextmanager
async def slimmed(body: Body) -> AsyncIterator[SlimBody]:
    """Hold what the block makes only within it: a request may then wait for long, among many others."""
    line = _large_line if body.size > BLOCK_BYTES else _ordinary_line
    async with line if body.size > ON_LOOP_BYTES else nullcontext():
        slim = SlimBody(body)
        await slim.read()
        yield slim


@asynccontextmanager
async def empty_body(service: Service) -> AsyncIterator[Body]:
    body = new_body(service)
    try:
        yield body
    finally:
        body.close()


async def translate_into(
    body: Body, call: Call, translate: Callable[[Json, Destination], tuple[bytes, Result]]
) -> Result:
    """Fill `body` with the call's translation, and return its plan."""
    destination = destination_of(call)
    async with slimmed(json_body(call)) as slim:
        text, plan = await slim.apply(lambda document: translate(document, destination))
        await slim.write(text, body)
    return plan


def json_body(call: Call) -> Body:
    if not isinstance(call.fields, JsonBodyFields):
        raise not_an_object()
    return call.body


def destination_of(call: Call) -> Destination:
    model = call.target.model
    return Destination(call.name, model.builtin, call.target.defaults, bool(model.entry.options.get("max_tokens")))


async def finish(body: Body) -> None:
    """A body that has begun to go to disk can be read only once all of it is there."""
    if body.file:
        await body.flush()


def _too_large(limit: str) -> ApiError:
    return ApiError(413, "too_large", f"A body that is translated to chat completions may have {limit} at most.")
