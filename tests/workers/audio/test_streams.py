import json

import aiohttp
import pytest
from aiohttp import web

from workers.audio import server
from workers.errors import ApiError


async def failing_after(first, content_type, aiohttp_client):
    async def chunks():
        yield first
        raise ApiError("It broke.", "inference_failed", 500)

    async def handle(request):
        return await server.stream_response(request, chunks(), content_type)

    app = web.Application()
    app.router.add_get("/", handle)
    return await (await aiohttp_client(app)).get("/")


@pytest.mark.parametrize(("content_type", "frame"), [(server.EVENT_STREAM, server.event), (server.NDJSON, server.line)])
async def test_a_stream_of_json_that_fails_ends_with_the_error(aiohttp_client, content_type, frame):
    response = await failing_after(frame({"text": "So far"}), content_type, aiohttp_client)
    last = (await response.text()).strip().splitlines()[-1]
    assert json.loads(last.removeprefix("data: "))["error"]["message"] == "It broke."


async def test_a_stream_of_audio_that_fails_is_cut_off(aiohttp_client):
    response = await failing_after(b"audio", "audio/pcm", aiohttp_client)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
