"""Where a model's server listens, and an HTTP client that changes nothing on the way there.

Only this file leans on undocumented parts of aiohttp's client. `tests/proxy` fails where they change.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import aiohttp
from aiohttp import hdrs
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from multidict import CIMultiDict
from yarl import URL

# Below the idle timeout of common servers (2 s and up), so that a request is never written to a closing connection.
FOREIGN_KEEPALIVE_SECONDS = 1.5
BUILTIN_KEEPALIVE_SECONDS = 30.0
ONE_WRITE_BYTES = 32 * 1024  # a transport buffers this much without waiting for the server to read
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30.0)
_READING: dict[str, Any] = {"auto_decompress": False, "max_line_size": 64 * 1024, "max_field_size": 64 * 1024}
_UNUSED: dict[str, Any] = {"writer": None, "continue100": None, "timer": None, "traces": [], "session": None}


class NotConnected(Exception):
    """Nothing has been sent."""


class _BareRequest(aiohttp.ClientRequest):
    """Adds no header but `Host`. `skip_auto_headers` would do the same, but sorts and copies for each request."""

    _skip_auto_headers = CIMultiDict({"Content-Type": None})

    def update_headers(self, headers: Any) -> None:
        self.headers = CIMultiDict({hdrs.HOST: self.url.host_port_subcomponent or ""})
        self.headers.extend(headers or ())

    def update_auto_headers(self, skip_auto_headers: Iterable[str] | None) -> None:
        pass

    async def send_with(self, body: bytes, connection: Connection) -> aiohttp.ClientResponse:
        """In one write. `send` would start a task for the body, so as to read an early answer meanwhile."""
        assert connection.protocol is not None
        writer = StreamWriter(connection.protocol, self.loop)
        await writer.write_headers(f"{self.method} {self.url.raw_path_qs} HTTP/1.1", self.headers)
        await writer.write_eof(body)
        return self.response_class(
            self.method, self.url, request_info=self.request_info, loop=self.loop, stream_writer=writer, **_UNUSED
        )


def _session(connector: aiohttp.BaseConnector, **options: Any) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        request_class=_BareRequest,
        **_READING,
        **options,
    )
    # aiohttp would repeat a WebSocket's handshake after a disconnect, though the worker may have acted on the first.
    session._retry_connection = False
    return session


async def _refuse_redirect(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise aiohttp.WSServerHandshakeError(response.request_info, (), status=response.status)
    return response


@lru_cache(maxsize=256)
def _url(text: str) -> URL:
    return URL(text, encoded=True)  # a URL remembers its parts, which the client asks for on every request


class Endpoint:
    def __init__(self, base_url: str, connector: aiohttp.BaseConnector) -> None:
        self._base_url, self._connector = base_url, connector
        self._loop = asyncio.get_running_loop()
        self.session = _session(connector)

    @classmethod
    def unix(cls, path: str) -> "Endpoint":
        return cls(
            "http://localhost", aiohttp.UnixConnector(path, limit=0, keepalive_timeout=BUILTIN_KEEPALIVE_SECONDS)
        )

    @classmethod
    def tcp(cls, base_url: str) -> "Endpoint":
        # People give a base URL as OpenAI's clients want it, ending in /v1, and every path brings its own.
        url = URL(base_url)
        base_url = str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")
        return cls(base_url, aiohttp.TCPConnector(limit=0, keepalive_timeout=FOREIGN_KEEPALIVE_SECONDS))

    def url(self, raw_path: str) -> URL:
        return _url(self._base_url + raw_path)

    async def send(
        self, method: str, raw_path: str, headers: CIMultiDict[str], body: bytes | AsyncIterator[bytes] | None
    ) -> aiohttp.ClientResponse:
        """One exchange, without the session: its redirects, cookies and retries cost a tenth of a small request."""
        small = body if isinstance(body, bytes) and len(body) <= ONE_WRITE_BYTES else None
        data = None if small else body
        request = _BareRequest(method, self.url(raw_path), headers=headers, data=data, loop=self._loop)
        try:
            connection = await self._connector.connect(request, [], _TIMEOUT)
        except OSError as error:
            raise NotConnected(str(error) or "the connection timed out") from error
        response = None
        try:
            assert connection.protocol is not None
            connection.protocol.set_response_params(skip_payload=method == "HEAD", read_until_eof=True, **_READING)
            response = await (request.send_with(small, connection) if small else request.send(connection))
            return await response.start(connection)
        except BaseException:
            if response is not None:
                response.close()  # which also stops sending the body
            connection.close()
            raise

    async def open_socket(
        self, raw_path: str, headers: Mapping[str, str], protocols: Sequence[str], max_msg_size: int
    ) -> aiohttp.ClientWebSocketResponse:
        # Only a session's middleware can stop ws_connect from following a redirect, and it would slow every request.
        async with _session(self._connector, connector_owner=False, middlewares=(_refuse_redirect,)) as session:
            url = self.url(raw_path)
            return await session.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=max_msg_size)
