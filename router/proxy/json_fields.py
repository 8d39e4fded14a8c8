"""The fields of a JSON body."""

import asyncio
import json
import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import orjson

from router.errors import ApiError
from router.processes.launcher import PYTHON_MODULE
from router.proxy import json_outline
from router.proxy.body import BLOCK_BYTES, Body, Splice
from router.proxy.fields import READ_FIELDS, Fields, Span

# Each parse of a large body takes several times its size, outside the budget.
_parsers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="json")


class JsonFields(Fields):
    def __init__(self, values: Mapping[str, Any], body: Body, spans: list[Span] | None = None) -> None:
        self.values = {name: values[name] for name in READ_FIELDS if name in values}
        self._body, self._spans = body, spans

    def spans(self) -> list[Span]:
        if self._spans is None:
            try:
                self._spans = [Span(*field) for field in json_outline.outline(self._body.read(0, self._body.size))]
            except ValueError as error:
                raise _invalid(str(error)) from error
        return self._spans

    def encode(self, value: Any) -> bytes:
        return json.dumps(value).encode()

    def insertion(self, added: dict[str, Any]) -> Splice:
        members = self.encode(added)[1:-1]
        if spans := self.spans():
            return Splice(spans[-1].end, spans[-1].end, b", " + members)
        return Splice(0, self._body.size, b"{" + members + b"}")


async def read_json(body: Body) -> JsonFields:
    if body.file is None:
        return JsonFields(parse_small(body.read(0, body.size)), body)
    if body.size <= BLOCK_BYTES:
        return JsonFields(parse_small(await asyncio.to_thread(body.read, 0, body.size)), body)
    result = await asyncio.get_running_loop().run_in_executor(_parsers, _parse_apart, body.file)
    if "error" in result:
        raise _invalid(result["error"])
    return JsonFields(result["values"], body, [Span(*field) for field in result["outline"]])


def parse_small(raw: bytes) -> dict[str, Any]:
    try:
        try:
            document: dict[str, Any] = orjson.loads(raw)
        except orjson.JSONDecodeError:
            # It also refuses half a surrogate pair, which JavaScript clients send when they cut a string short.
            return json_outline.parse(raw)
        json_outline.check_shape(raw, document)
    except ValueError as error:
        raise _invalid(str(error)) from error
    return document


def _parse_apart(file: IO[bytes]) -> Any:
    command = [*PYTHON_MODULE, json_outline.__name__, *READ_FIELDS]
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    try:
        return json.loads(subprocess.run(command, stdin=file, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ApiError(503, "parser_failed", f"The body could not be parsed just now: {error}") from error
    finally:
        file.seek(0, os.SEEK_END)  # the child has moved the offset behind the file object's back


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_json", f"The body is not usable JSON: {cause}.")
