"""A server that speaks only chat completions: `python chat_server.py PORT FOLDER`.

It leaves each request's body in FOLDER/request. A cue in the body decides the answer, which is otherwise "Hello".
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

FOLDER = Path(sys.argv[2])
OVERFLOW = {"code": "context_length_exceeded", "message": "Too long.", "prompt_tokens": 900, "context_length": 512}


async def chat(request):
    (FOLDER / "request").write_bytes(body := await request.read())
    while b"[wait]" in body and not (FOLDER / "go").exists():
        await asyncio.sleep(0.01)
    if b"[overflow]" in body:
        return web.json_response({"error": OVERFLOW}, status=400)
    if b"[blind]" in body and (b'"image_url"' in body or b'"file_data"' in body):
        return web.json_response({"error": {"message": "image input is not supported"}}, status=500)
    if b"[whole]" in body:
        return web.json_response({"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(**event):
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    await send(choices=[{"delta": {"content": "Hello"}}])
    while b"[forever]" in body:
        await send(choices=[{"delta": {"content": "o"}}])
        await asyncio.sleep(0.01)
    if b"[die]" in body:
        os._exit(1)
    if b"[fail]" in body:
        await send(error={"message": "It broke."})
    await send(choices=[{"delta": {}, "finish_reason": "stop"}], usage={"prompt_tokens": len(body)})
    return response


async def other(request):
    return web.Response(body=b"%s %s" % (request.path.encode(), await request.read()))


app = web.Application(client_max_size=10**8)
app.add_routes([web.post("/v1/chat/completions", chat), web.route("*", "/{path:.*}", other)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, handler_cancellation=True)
