"""The HTTP side of an audio worker. It has a thread of its own, so it answers while the model is busy."""

import asyncio
import shutil
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import Any, NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler

from workers.audio.inference import Inference
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError, explain
from workers.host import Host
from workers.payloads import event, json_response, line

MAX_JSON_BYTES = 64 * 2**20
# The router drops connections that it no longer wants. One closed from this end could fail a request.
KEEPALIVE_SECONDS = 365 * 24 * 3600

EVENT_STREAM = "text/event-stream"
NDJSON = "application/x-ndjson"


def scratch_folder(spec: LoadSpec) -> Path:
    """Where this worker keeps audio during a request."""
    return Path(f"{spec.socket_path}.files")


def run(routes: Iterable[web.RouteDef], spec: LoadSpec, host: Host, inference: Inference) -> NoReturn:
    """Listen on the spec's socket, and make the calling thread do the inference."""
    scratch_folder(spec).mkdir(exist_ok=True)
    host.on_stop(lambda: shutil.rmtree(scratch_folder(spec), ignore_errors=True))

    async def listen() -> None:
        app = web.Application(middlewares=[_errors], client_max_size=MAX_JSON_BYTES)
        app.add_routes(routes)
        runner = web.AppRunner(app, handler_cancellation=True, keepalive_timeout=KEEPALIVE_SECONDS, access_log=None)
        await runner.setup()
        await web.UnixSite(runner, spec.socket_path).start()
        host.ready()
        await asyncio.Future()

    def listen_or_fail() -> None:
        try:
            asyncio.run(listen())
        except BaseException as error:
            traceback.print_exc()
            host.fail(f"{type(error).__name__}: {error}")

    threading.Thread(target=listen_or_fail, name="http", daemon=True).start()
    inference.work()


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        code = error.reason.lower().replace(" ", "_")
        failure = ApiError(f"{request.method} {request.path[:200]}: {error.text}", code, error.status)
    except Exception as error:
        failure = explain(error)
    return json_response(failure.body(), failure.status)


_FRAMINGS: dict[str, Callable[[Any], bytes]] = {EVENT_STREAM: event, NDJSON: line}


async def stream_response(
    request: web.Request, chunks: AsyncGenerator[bytes, None], content_type: str, filename: str | None = None
) -> web.StreamResponse:
    """Send `chunks` as they come. The status waits for the first, so an early failure is an ordinary error."""
    response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
    if filename:
        response.headers["Content-Disposition"] = f"attachment; filename={filename}"
    async with aclosing(chunks):
        first = await anext(chunks, b"")
        try:
            await response.prepare(request)
            await response.write(first)
            try:
                async for chunk in chunks:
                    await response.write(chunk)
            except ApiError as error:
                if content_type in _FRAMINGS:
                    await response.write(_FRAMINGS[content_type](error.body()))
                elif request.transport is not None:
                    # Audio has no place for an error. Without its last chunk, the body can't pass for whole.
                    request.transport.close()
        except ConnectionError:
            pass  # the client has left
    return response
