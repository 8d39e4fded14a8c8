"""Where a model's server listens, and an HTTP client that changes nothing on the way there."""

import aiohttp
from yarl import URL

# Below the idle timeout of common servers (2 s and up), so that a request is never written to a closing connection.
FOREIGN_KEEPALIVE_SECONDS = 1.5
BUILTIN_KEEPALIVE_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 30.0


class Endpoint:
    def __init__(self, base_url: str, connector: aiohttp.BaseConnector) -> None:
        self._base_url = base_url
        self.session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_SECONDS),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=64 * 1024,
            max_field_size=64 * 1024,
        )
        # aiohttp would send a GET again after a disconnect, though the worker may have acted on the first.
        self.session._retry_connection = False

    @classmethod
    def unix(cls, path: str) -> "Endpoint":
        return cls(
            "http://localhost", aiohttp.UnixConnector(path, limit=0, keepalive_timeout=BUILTIN_KEEPALIVE_SECONDS)
        )

    @classmethod
    def tcp(cls, base_url: str) -> "Endpoint":
        # People give a base URL as OpenAI's clients want it, ending in /v1, and every path brings its own.
        base_url = str(URL(base_url)).rstrip("/").removesuffix("/v1")
        return cls(base_url, aiohttp.TCPConnector(limit=0, keepalive_timeout=FOREIGN_KEEPALIVE_SECONDS))

    def url(self, raw_path: str) -> URL:
        return URL(self._base_url + raw_path, encoded=True)
