"""A stand-in that costs next to nothing to start or to ask, so that a benchmark measures the router and not it.

`quick_standin.py PORT NAME [START_SECONDS]`. A small JSON body may hold `sleep`, or `chunks` and `interval`; each
event of a stream is the monotonic time at which it was sent. Other bodies are read and dropped.
"""

import asyncio
import json
import re
import sys
import time

BEGAN = time.monotonic()
PORT, NAME, *START = sys.argv[1:]
ANSWER = json.dumps({"name": NAME, "pad": "x" * 200}).encode()


async def serve(reader, writer):
    try:
        while True:
            length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
            left = int(length[1]) if length else 0
            orders = json.loads(await reader.readexactly(left)) if 0 < left < 4096 else {}
            while left >= 4096 or (left and not orders):
                left -= len(await reader.readexactly(min(left, 2**18)))
            if "sleep" in orders:
                await asyncio.sleep(orders["sleep"])
            if "chunks" not in orders:
                head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
                writer.write(head % len(ANSWER) + ANSWER)
                continue
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            began = time.monotonic()
            for index in range(orders["chunks"]):
                await asyncio.sleep(began + index * orders["interval"] - time.monotonic())
                event = b"data: %.6f\n\n" % time.monotonic()
                writer.write(b"%x\r\n%s\r\n" % (len(event), event))
                await writer.drain()
            writer.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    await asyncio.sleep(sum(map(float, START)) - (time.monotonic() - BEGAN))
    server = await asyncio.start_server(serve, "127.0.0.1", int(PORT), backlog=2048, limit=2**20)
    await server.serve_forever()


asyncio.run(main())
