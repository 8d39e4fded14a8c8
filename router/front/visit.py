"""One client's request at the front, and asking the routers in its name."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from aiohttp import web

from router.api import guards
from router.calls.json_body import encode_json
from router.calls.records import ID_HEADER, request_id
from router.errors import ApiError
from router.front.front import Front
from router.front.machines import Machine, Reply
from router.front.protocol import FRONT_HEADER

# All that a router needs to decide who asks, and in which form to answer.
_OF_CALLER = (
    *("Authorization", "x-api-key", "Sec-WebSocket-Protocol", "Host", "Origin", "Sec-Fetch-Site"),
    *("anthropic-version", ID_HEADER, FRONT_HEADER),
)
_CORS = ("Vary", "Access-Control-Allow-Origin", "Access-Control-Expose-Headers")


class Visit:
    def __init__(self, http: web.BaseRequest, front: Front) -> None:
        self.http, self.front, self.id = http, front, request_id(http.headers.get(ID_HEADER, ""))
        self.headers = {name: http.headers[name] for name in _OF_CALLER if name in http.headers}
        self.cors: dict[str, str] = {}  # as the routers grant it

    async def ask(
        self, raw_path: str | None = None, method: str = "GET", among: Iterable[Machine] | None = None
    ) -> list[Reply]:
        """The replies of those that answer. By default every machine is asked for the request's own path."""
        path = raw_path or self.http.rel_url.raw_path_qs
        machines = self.front.reachable if among is None else among
        asked = await asyncio.gather(*(machine.ask(method, path, self.headers) for machine in machines))
        replies = [reply for reply in asked if reply]
        for reply in replies:
            self.cors |= {name: reply.headers[name] for name in _CORS if name in reply.headers}
        return replies

    async def accepted(self, raw_path: str | None = None, method: str = "GET") -> list[Reply]:
        """The replies that are successes. Raises ApiError if there is none."""
        replies = await self.ask(raw_path, method)
        if not (successes := [reply for reply in replies if reply.is_ok]):
            raise self.refusal(replies)
        return successes

    async def admit(self) -> None:
        """Raises ApiError unless a router accepts the caller. While all are down, only the front's own key will do."""
        if self.front.reachable:
            await self.accepted("/api/version")
            return
        try:
            guards.check(self.http, self.front.config, is_open=False)
        except ApiError as error:
            raise (self.refusal([]) if error.status == 401 else error) from None

    async def check_origin(self) -> None:
        """For a route that needs no key. Raises ApiError for a `Host` or `Origin` that no router allows."""
        try:
            guards.check(self.http, self.front.config, is_open=True)
        except ApiError:
            if not any(reply.status != 403 for reply in await self.ask("/health")):
                raise

    def refusal(self, replies: Sequence[Reply]) -> ApiError:
        """The refusal that says most. A router that accepts the key and knows the model has more to say."""
        if not replies:
            return ApiError(503, "no_machine", "No machine is up. The front's log has the causes.", 5)
        errors = (reply.error() for reply in replies)
        error = max(errors, key=lambda each: (each.status != 401, each.code != "model_not_found", len(each.message)))
        if error.code == "model_not_found":
            error.message += self.absent()
        return error

    def absent(self) -> str:
        names = [machine.name for machine in self.front.machines.values() if not machine.report]
        return f" Down, and so not asked: {', '.join(names)}." if names else ""

    def answer(self, data: Any, status: int = 200) -> web.Response:
        return web.json_response(body=encode_json(data), status=status, headers=self.cors)

    async def begin(self, content_type: str) -> web.StreamResponse:
        own = {"Content-Type": content_type, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=self.cors | own)
        await response.prepare(self.http)
        return response
