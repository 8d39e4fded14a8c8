"""Where a model's server listens, and an HTTP client that changes nothing on the way there."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

# Below the idle timeout of common servers (2 s and up), so that a request is never written to a closing connection.
FOREIGN_KEEPALIVE_SECONDS = 1.5
BUILTIN_KEEPALIVE_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 30.0


class _BareRequest(aiohttp.ClientRequest):
    """Adds no header of its own. `skip_auto_headers` would do the same, but sorts and copies for each request."""

    _skip_auto_headers = CIMultiDict({"Content-Type": None})

    def update_auto_headers(self, skip_auto_headers: Iterable[str] | None) -> None:
        pass


def _session(connector: aiohttp.BaseConnector, **options: Any) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_SECONDS),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        request_class=_BareRequest,
        max_line_size=64 * 1024,
        max_field_size=64 * 1024,
        **options,
    )
    # aiohttp would send a GET again after a disconnect, though the worker may have acted on the first.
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

    async def open_socket(
        self, raw_path: str, headers: Mapping[str, str], protocols: Sequence[str], max_msg_size: int
    ) -> aiohttp.ClientWebSocketResponse:
        # Only a session's middleware can stop ws_connect from following a redirect, and it would slow every request.
        async with _session(self._connector, connector_owner=False, middlewares=(_refuse_redirect,)) as session:
            url = self.url(raw_path)
            return await session.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=max_msg_size)
