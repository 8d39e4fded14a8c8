"""Where a model's server listens, and an HTTP client that changes nothing on the way there."""

from collections.abc import AsyncIterator, Mapping, Sequence
from functools import lru_cache

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

# Below the idle timeout of common servers (2 s and up), so that a request is never written to a closing connection.
FOREIGN_KEEPALIVE_SECONDS = 1.5
BUILTIN_KEEPALIVE_SECONDS = 30.0
CONNECT_SECONDS = 30.0
LONGEST_HEADER_BYTES = 64 * 1024
# What an exchange raises when its connection fails after it was made.
BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)
_NO_CONNECTION = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class NotConnected(Exception):
    """Nothing has been sent."""


class _ForeignResponse(aiohttp.ClientResponse):
    """Keeps its connection for the next request only after a success with a length.

    llama-server closes after every stream, and uvicorn after an exception, though neither says so in the answer.
    A request written just then would be lost, and may not be sent twice.
    """

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        transport = connection.transport
        await super().start(connection)
        if transport and not (self.ok and self.content_length is not None):
            self.content.on_eof(transport.close)  # any later, and another request could have taken it
        return self


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """After these errors aiohttp repeats a GET, PUT or DELETE, though the worker may have acted on the first."""
    try:
        return await send(request)
    except _NO_CONNECTION:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


async def _refuse_redirect(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise aiohttp.WSServerHandshakeError(response.request_info, (), status=response.status)
    return response


def _session(
    connector: aiohttp.BaseConnector, connect_seconds: float, *, for_socket: bool = False
) -> aiohttp.ClientSession:
    is_foreign = isinstance(connector, aiohttp.TCPConnector)
    return aiohttp.ClientSession(
        connector=connector,
        connector_owner=not for_socket,
        response_class=_ForeignResponse if is_foreign and not for_socket else aiohttp.ClientResponse,
        middlewares=(_send_once, _refuse_redirect) if for_socket else (),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_line_size=LONGEST_HEADER_BYTES,
        max_field_size=LONGEST_HEADER_BYTES,
    )


@lru_cache(maxsize=256)
def _url(text: str) -> URL:
    return URL(text, encoded=True)  # a URL remembers its parts, which the client asks for on every request


class Endpoint:
    def __init__(
        self, base_url: str, connector: aiohttp.BaseConnector, connect_seconds: float = CONNECT_SECONDS
    ) -> None:
        self._base_url, self._connector, self._connect_seconds = base_url, connector, connect_seconds
        self.session = _session(connector, connect_seconds)

    @classmethod
    def unix(cls, path: str) -> "Endpoint":
        return cls(
            "http://localhost", aiohttp.UnixConnector(path, limit=0, keepalive_timeout=BUILTIN_KEEPALIVE_SECONDS)
        )

    @classmethod
    def tcp(cls, base_url: str, connect_seconds: float = CONNECT_SECONDS) -> "Endpoint":
        # People give a base URL as OpenAI's clients want it, ending in /v1, and every path brings its own.
        url = URL(base_url)
        base_url = str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")
        return cls(
            base_url, aiohttp.TCPConnector(limit=0, keepalive_timeout=FOREIGN_KEEPALIVE_SECONDS), connect_seconds
        )

    def url(self, raw_path: str) -> URL:
        return _url(self._base_url + raw_path)

    async def send(
        self, method: str, raw_path: str, headers: Mapping[str, str], body: bytes | AsyncIterator[bytes] | None
    ) -> aiohttp.ClientResponse:
        middlewares = () if method == "POST" else (_send_once,)
        try:
            return await self.session.request(
                method, self.url(raw_path), headers=headers, data=body, allow_redirects=False, middlewares=middlewares
            )
        except _NO_CONNECTION as error:
            raise NotConnected(str(error)) from error

    async def open_socket(
        self, raw_path: str, headers: Mapping[str, str], protocols: Sequence[str], max_msg_size: int
    ) -> aiohttp.ClientWebSocketResponse:
        # `ws_connect` takes no middleware of its own, and the session's would slow every other request.
        async with _session(self._connector, self._connect_seconds, for_socket=True) as session:
            url = self.url(raw_path)
            try:
                return await session.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=max_msg_size)
            except _NO_CONNECTION as error:
                raise NotConnected(str(error)) from error

    async def close(self) -> None:
        await self.session.close()
