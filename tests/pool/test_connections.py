"""The limits on clients' connections."""

import asyncio

import pytest
from aiohttp import web

from router import connections
from router.calls.records import Records
from router.connections import HttpServer
from tests.pool.support import until

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def begun():
    return []


@pytest.fixture
async def connect(monkeypatch, begun):
    """Connects to a server whose /slow takes several times as long as a head may."""
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)

    async def handle(request):
        begun.append(request)
        await request.read()
        await asyncio.sleep(1 if request.path == "/slow" else 0)
        return web.Response(status=204)

    runner = web.ServerRunner(server := HttpServer(handle, Records()), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    chore, writers = asyncio.create_task(server.time_out_heads()), []

    async def connect(data):
        reader, writer = await asyncio.open_connection(*runner.addresses[0])
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield connect
    chore.cancel()
    for writer in writers:
        writer.close()
    await runner.cleanup()


async def status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


@pytest.mark.parametrize("sent", [b"", REQUEST[:20]], ids=["nothing", "half a head"])
async def test_a_connection_that_never_finishes_its_head_is_closed(connect, sent):
    reader, _ = await connect(sent)
    assert await reader.read() == b""


async def test_a_slow_answer_and_a_pause_between_requests_are_let_be_but_a_later_half_head_is_not(connect):
    (idle, writer), (slow, _) = await connect(REQUEST), await connect(REQUEST.replace(b"/ ", b"/slow "))
    assert [await status(idle), await status(slow)] == [204, 204]
    writer.write(REQUEST)
    assert await status(idle) == 204
    writer.write(REQUEST[:20])
    assert await idle.read() == b""


async def test_past_the_limit_a_client_gets_503_unless_an_unused_connection_can_make_way(connect, begun, monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda: 8)
    monkeypatch.setattr(connections, "UNUSED_SECONDS", 0)
    monkeypatch.setattr(connections, "HEAD_SECONDS", 60)
    upload = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1\r\n\r\n"
    busy = []
    for _ in range(8):
        busy.append(await connect(upload))
    await until(lambda: len(begun) == 8)
    refused, _ = await connect(REQUEST)
    assert await status(refused) == 503
    assert b"too_many_connections" in await refused.read()
    busy[0][1].write(b"x")
    assert await status(busy[0][0]) == 204
    assert await status((await connect(REQUEST))[0]) == 204
    assert await busy[0][0].read() == b""
