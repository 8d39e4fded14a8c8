"""Chat, Responses and Messages for a `vlm` model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from typing import Any

import orjson
from fastapi import HTTPException
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, ValidationError

from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host
from workers.payloads import event
from workers.text.fields import read_options
from workers.text.old_refusals import invalid, unsupported
from workers.text.server import Answer, Call, Events
from workers.vlm import media, upstream
from workers.vlm.request import VIDEO_PARTS, VlmOptions, prepare
from workers.vlm.shapes import SHAPES, Shape
from workers.vlm.turn import CURRENT, Turn

# mlx-vlm blocks a thread for each request, and asyncio's own pool has only a few more than there are cores.
MAX_THREADS = 512


class VlmApi:
    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self._spec = spec
        self._options = read_options(VlmOptions, spec.options, spec.kind)
        self._generator = upstream.load_generator(spec, host, self._options)
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="request")

    async def answer(self, call: Call) -> Answer:
        asyncio.get_running_loop().set_default_executor(self._threads)
        body = call.body | {"model": call.model}
        turn = Turn(prepare(call.path, body, self._options, self._generator.vocabulary_size))
        self._check_tools(turn)
        CURRENT.set(turn)
        shape = SHAPES.get(call.path, Shape)(turn.request)
        with ExitStack() as cleanup:
            cleanup.callback(turn.cancel)
            try:
                await self._copy_videos(turn.request.body, cleanup)
                result = await upstream.call_route(call.path, turn.request.body)
            except ValidationError as error:
                raise invalid(error) from None
            except HTTPException as error:
                raise _failure(turn, error.status_code, error.detail) from None
            if isinstance(result, StreamingResponse):
                return _events(result.body_iterator, turn, shape, cleanup.pop_all())
            if isinstance(result, Response):
                raise _failure(turn, result.status_code, orjson.loads(result.body)["error"]["message"])
            return shape.whole(result.model_dump(mode="json") if isinstance(result, BaseModel) else result)

    def _check_tools(self, turn: Turn) -> None:
        if not turn.request.uses_tools:
            return
        try:
            call_end = self._generator.tool_call_end(turn.request.body.get("tool_parser"))
        except (ValueError, KeyError, TypeError) as error:
            raise ApiError(f"Correct the request's `tool_parser`: {error}") from None
        if call_end is None:
            raise unsupported("`tools`", "mlx-vlm knows no tool-call format for this model: use another model.")
        if turn.request.one_call:
            turn.call_end = call_end

    async def _copy_videos(self, body: dict[str, Any], cleanup: ExitStack) -> None:
        """Images and audio are checked where the prompt is prepared, but mlx-vlm may open a video before that."""
        messages = body["messages"] if isinstance(body.get("messages"), list) else []
        contents = [message.get("content") for message in messages if isinstance(message, dict)]
        for part in (part for content in contents if isinstance(content, list) for part in content):
            if isinstance(part, dict) and part.get("type") in VIDEO_PARTS:
                folder = cleanup.enter_context(media.scratch(self._spec))
                path = await asyncio.to_thread(media.video, upstream.video_source(part), self._spec, folder)
                part.clear()
                part.update(type="video", video=path)


def _failure(turn: Turn, status: int, message: object) -> Exception:
    if turn.refusal is not None:
        return turn.refusal
    if status == 404:
        return ApiError(f"{message}. Send the whole conversation in `input`.", status=404, code="not_found")
    if status >= 500 and turn.submitted:
        return ApiError(
            f"The model failed, and its log has the traceback: {message}", status=500, code="inference_failed"
        )
    return ApiError(f"Correct the request. {str(message).removeprefix('An unexpected error occurred: ')[:1000]}")


async def _events(source: Any, turn: Turn, shape: Shape, cleanup: ExitStack) -> Events:
    # mlx-vlm opens a stream before it has read the prompt. Holding those events back lets a refusal have its status.
    held = b""
    with cleanup:
        async with aclosing(source):
            async for text in source:
                if turn.refusal is not None:
                    raise turn.refusal
                held += b"".join(_reshaped(block, turn, shape) for block in text.split("\n\n") if block)
                if held and (turn.admitted or text.startswith(":")):
                    yield held
                    held = b""
    if held:
        yield held


def _reshaped(block: str, turn: Turn, shape: Shape) -> bytes:
    payload = block.partition("data: ")[2]
    if not payload.startswith("{"):  # a comment, or the closing [DONE]
        return f"{block}\n\n".encode()
    data = orjson.loads(payload)
    if "error" in data:
        raise _failure(turn, 500, data["error"]["message"])
    shaped = shape.event(data)
    return b"" if shaped is None else event(shaped, shaped.get("type"))
