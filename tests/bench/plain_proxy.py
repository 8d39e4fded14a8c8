"""The baseline: a plain aiohttp pass-through with its defaults and no log. `plain_proxy.py PORT UPSTREAM_PORT`."""

import sys

import aiohttp
from aiohttp import web

PORT, UPSTREAM_PORT = map(int, sys.argv[1:])
SESSION = web.AppKey("session", aiohttp.ClientSession)


async def forward(request):
    url = f"http://127.0.0.1:{UPSTREAM_PORT}{request.rel_url}"
    sent = request.app[SESSION].request(request.method, url, headers=request.headers, data=await request.read())
    async with sent as upstream:
        response = web.StreamResponse(status=upstream.status, headers=upstream.headers)
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
    return response


async def session(app):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app[SESSION]:
        yield


app = web.Application()
app.cleanup_ctx.append(session)
app.router.add_route("*", "/{path:.*}", forward)
web.run_app(app, host="127.0.0.1", port=PORT, access_log=None, print=None, backlog=2048)
