"""Stands in for another speech server. Its transcript describes the upload, and its samples spell the request."""

import asyncio
import io
import json
import sys
import wave

from aiohttp import web


async def transcribe(request):
    form = await request.post()
    with wave.open(form["file"].file, "rb") as audio:
        heard = f"{audio.getnframes()} frames at {audio.getframerate()} in {form.get('language')}"
    if form.get("language") == "xx":
        await asyncio.Event().wait()
    return web.json_response({"text": f" {heard} "})


async def speak(request):
    body = await request.json()
    if body.get("voice") == "nobody":
        return web.json_response({"error": {"message": "There is no such voice.", "code": "bad_voice"}}, status=400)
    file = io.BytesIO()
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 1, 22_050, 0, "NONE", ""))
        audio.writeframes(json.dumps([body.get("voice"), body["input"]]).encode() + b"\n")
    return web.Response(body=file.getvalue(), content_type="audio/wav")


async def health(request):
    return web.Response()


app = web.Application(client_max_size=10**8)
app.add_routes([web.post("/v1/audio/transcriptions", transcribe), web.post("/v1/audio/speech", speak)])
app.add_routes([web.get("/health", health)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, handler_cancellation=True, shutdown_timeout=0)
