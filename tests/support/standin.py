"""A server that stands in for a model, for tests of timing and faults. It is a real process holding real memory.

Its flags shape its life. A request's JSON fields shape its answer:

    sleep: s            wait before answering           chunks: n, interval: s    stream n events, then [DONE]
    size: n             pad each event or the answer    crash_after: n            exit after n events
    allocate_mb: n      hold this much more from now    print_lines: n            write to stdout
    status: n           answer with this status         headers: {...}            add these to the answer
    hang_after: n       go silent after n events        stop_listening: true      close the port but live on
    usage: {...}        report this

Any other answer describes the request as it arrived. WebSockets echo.
"""

import time

BEGAN = time.monotonic()

import argparse  # noqa: E402
import asyncio  # noqa: E402
import hashlib  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import sys  # noqa: E402

from aiohttp import WSMsgType, web  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--name", default="standin")
parser.add_argument("--start-seconds", type=float, default=0, help="listen no sooner than this after starting")
parser.add_argument("--exit-seconds", type=float, default=0, help="linger this long after SIGTERM")
parser.add_argument("--memory-mb", type=int, default=0)
parser.add_argument("--ignore-sigterm", action="store_true")
parser.add_argument("--fail-while", help="exit with status 3 at the start while this file exists")
parser.add_argument("--events", help="append a JSON line to this file for each thing that happens")
parser.add_argument("--weights", help="unused, but the router may weigh it")
args = parser.parse_args()
held = []
sites = []


def note(event, **details):
    if args.events:
        line = json.dumps({"event": event, "name": args.name, "pid": os.getpid(), "time": time.time(), **details})
        with open(args.events, "a") as file:
            file.write(line + "\n")


def allocate(megabytes):
    held.append(bytearray(b"\1") * (megabytes * 10**6))


async def echo_socket(request):
    socket = web.WebSocketResponse(protocols=["echo"], max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        if message.type is WSMsgType.BINARY:
            await socket.send_bytes(message.data)
        elif message.data == "close":
            await socket.close(code=4001, message=b"as asked")
        elif message.data == "describe":
            await socket.send_json({"path": request.raw_path, "headers": dict(request.headers), "pid": os.getpid()})
        else:
            await socket.send_str(message.data)
    note("socket_closed", code=socket.close_code)
    return socket


async def stream(request, orders):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for index in range(orders["chunks"]):
        if index == orders.get("crash_after"):
            print("standin: crashing as asked", flush=True)
            os._exit(7)
        if index == orders.get("hang_after"):
            await asyncio.Event().wait()
        event = {"index": index, "name": args.name, "pid": os.getpid(), "sent_at": time.time()}
        await response.write(f"data: {json.dumps(event | {'pad': 'x' * orders.get('size', 0)})}\n\n".encode())
        await asyncio.sleep(orders.get("interval", 0))
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def answer(request):
    digest, size, start = hashlib.sha256(), 0, b""
    async for chunk in request.content.iter_any():
        digest.update(chunk)
        size += len(chunk)
        start += chunk[: 2**16 - len(start)]
    is_small_json = start.lstrip().startswith(b"{") and size == len(start)
    orders = json.loads(start) if is_small_json else {}
    allocate(orders.get("allocate_mb", 0))
    for index in range(orders.get("print_lines", 0)):
        print(f"line {index} {orders.get('print_text', 'x' * 80)}")
    if orders.get("stop_listening"):
        await sites[0].stop()
    await asyncio.sleep(orders.get("sleep", 0))
    if "chunks" in orders:
        return await stream(request, orders)
    if "crash_after" in orders:
        os._exit(7)
    description = {
        "name": args.name,
        "pid": os.getpid(),
        "method": request.method,
        "path": request.raw_path,
        "headers": list(request.headers.items()),
        "body": start.decode("latin-1"),
        "size": size,
        "sha256": digest.hexdigest(),
        "pad": "x" * orders.get("size", 0),
        "usage": orders.get("usage"),
    }
    response = web.json_response(description, status=orders.get("status", 200), headers=orders.get("headers"))
    if orders.get("stop_listening"):
        response.force_close()
    return response


async def handle(request):
    if request.path == "/health":
        return web.Response(text="ok")
    if request.headers.get("Upgrade", "").lower() == "websocket":
        return await echo_socket(request)
    note("request")
    try:
        response = await answer(request)
    except (asyncio.CancelledError, ConnectionError):
        note("abandoned")
        raise
    note("answered")
    return response


async def main():
    stop = asyncio.Event()
    note("started")
    if args.ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if args.fail_while and os.path.exists(args.fail_while):
        print("standin: the weights are corrupt", file=sys.stderr)
        sys.exit(3)
    allocate(args.memory_mb)
    await asyncio.sleep(args.start_seconds - (time.monotonic() - BEGAN))
    if not args.ignore_sigterm:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True, access_log=None, auto_decompress=False))
    await runner.setup()
    sites.append(web.TCPSite(runner, "127.0.0.1", args.port, backlog=1024))
    await sites[0].start()
    await stop.wait()
    note("sigterm")
    await asyncio.sleep(args.exit_seconds)
    note("exited")
    os._exit(0)


asyncio.run(main())
