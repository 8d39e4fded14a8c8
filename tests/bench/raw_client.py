"""HTTP clients on bare sockets, light enough to leave the cores to what is being measured."""

import asyncio
import json
import re
import time

import uvloop

from tests.support.router import CHAT


def request_bytes(**fields):
    body = json.dumps(fields).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\nUser-Agent: bench\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def small_requests(port, count, connections=8):
    request = request_bytes(model="quick", messages=[{"role": "user", "content": "What is the capital of France?"}])

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(count // connections):
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(re.search(rb"(?i)Content-Length: (\d+)", head)[1]))
        writer.close()

    async def run():
        await asyncio.gather(*(client() for _ in range(connections)))

    uvloop.run(run())


class _Stream(asyncio.Protocol):
    def __init__(self, samples):
        self.samples, self.rest = samples, b""
        self.done = asyncio.get_running_loop().create_future()

    def data_received(self, data):
        now = time.monotonic()
        *events, self.rest = (self.rest + data).split(b"\n\n")
        for event in events:
            stamp = event.rpartition(b"data: ")[2]
            self.done.set_result(None) if stamp == b"[DONE]" else self.samples.append((now, now - float(stamp)))


def chunk_delays(port, streams, seconds, per_second=20):
    """Each chunk's time of arrival, and its delay since the worker sent it. The streams begin over one second."""
    request = request_bytes(model="quick", chunks=int(seconds * per_second), interval=1 / per_second)
    samples = []

    async def client(index):
        await asyncio.sleep(index / streams)
        loop = asyncio.get_running_loop()
        transport, stream = await loop.create_connection(lambda: _Stream(samples), "127.0.0.1", port)
        transport.write(request)
        await asyncio.wait_for(stream.done, seconds + 60)
        transport.close()

    async def run():
        await asyncio.gather(*map(client, range(streams)))

    uvloop.run(run())
    return samples


def p99(samples, since=0, until=float("inf")):
    delays = sorted(delay for at, delay in samples if since <= at <= until)
    return delays[int(len(delays) * 0.99)]
