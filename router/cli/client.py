"""Talking to a running router. `http.client` imports quickly, follows no redirect and knows nothing of HTTP_PROXY."""

import codecs
import contextlib
import http.client
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from router.errors import NOT_USED_YET
from router.front.protocol import MACHINE_HEADER

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", "8000"
CONNECT_SECONDS = 10.0
ANSWER_SECONDS = 30.0
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a router on every address is on this one too


class ClientError(Exception):
    """Its text is for the user."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(ClientError):
    """There is no router to ask, so another call would fail as well."""


class NotRunning(Unreachable):
    """Nothing listens at the address."""


def find_router(url: str | None, registry: Path | None) -> str:
    if url:
        return url if "://" in url else f"http://{url}"
    if registry:
        from router.config import ConfigError, Sources
        from router.config.loading import read_address

        try:
            host, port = map(str, read_address(Sources(registry.expanduser())))
        except ConfigError as error:
            raise ClientError(str(error)) from error
    else:
        host = os.environ.get("MLX_SWAP_HOST", "").strip() or DEFAULT_HOST
        port = os.environ.get("MLX_SWAP_PORT", "").strip() or DEFAULT_PORT
    return url_of(host, port)


def url_of(host: str, port: str) -> str:
    if port == "0":
        raise ClientError("With port 0 the router picks its own port. Give the address from its log with --url.")
    host = _LOOPBACK_OF.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def lines_of(pieces: Iterator[bytes]) -> Iterator[str]:
    unfinished = ""
    for text in codecs.iterdecode(pieces, "utf-8", "replace"):
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines


class Client:
    def __init__(self, url: str, api_key: str | None, listing_command: str = "ps") -> None:
        self._listing_command = listing_command
        # People paste the base URL that their OpenAI client has.
        self.url = url.strip().rstrip("/").removesuffix("/v1")
        advice = "The router's address should look like http://127.0.0.1:8000, with any key in --api-key."
        try:
            parts = urlsplit(self.url)
            self._address = (parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))
        except ValueError as error:
            raise ClientError(advice) from error
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[^!-~]|[@?#]", self.url):
            raise ClientError(advice)
        self._is_secure, self._prefix = parts.scheme == "https", parts.path
        self.key = key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise ClientError("An API key is ASCII without spaces.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def status(self) -> dict[str, Any]:
        with self._call("GET", "/api/status", {}, ANSWER_SECONDS) as response:
            return self._json(response, "models")

    def card(self, name: str) -> dict[str, Any]:
        with self._call("GET", f"/v1/models/{quote(name, safe='', errors='replace')}", {}, ANSWER_SECONDS) as response:
            return self._json(response, "state")

    def knows(self, name: str) -> bool:
        """Whether it has the model, or would download it."""
        try:
            return bool(self.card(name))
        except ClientError as error:
            return error.code != "model_not_found" or NOT_USED_YET in str(error)

    def forget(self, name: str | None) -> dict[str, Any]:
        with self._call("DELETE", "/api/prompts", {"model": name} if name else {}, ANSWER_SECONDS) as response:
            return self._json(response, "entries")

    def post(self, path: str, body: dict[str, Any] | bytes, content_type: str = "application/json") -> Iterator[bytes]:
        """The answer's pieces, as they come."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with self._call("POST", path, {}, None, data, content_type) as response:
            yield from iter(response.read1, b"")

    def load(self, name: str) -> dict[str, Any]:
        with self._call("POST", "/v1/models", {"model_name": name}, None) as response:
            return self._json(response, "state") | {"machine": response.headers.get(MACHINE_HEADER)}

    def unload(self, name: str, force: bool) -> str | None:
        """Returns the machines that it was on, if this is a front."""
        with self._call("DELETE", "/v1/models", {"model_name": name, "force": str(force).lower()}, None) as response:
            if response.status != 204:
                raise self._stranger(response)
            return response.headers.get(MACHINE_HEADER)

    def logs(self, name: str, follow: bool) -> Iterator[str]:
        query = {"model": name, "follow": str(follow).lower()}
        with self._call("GET", "/api/logs", query, None if follow else ANSWER_SECONDS) as response:
            if response.headers.get_content_type() != "text/plain":
                raise self._stranger(response)
            # Not readline, which takes a connection that breaks between chunks for a clean end.
            yield from lines_of(iter(response.read1, b""))

    @contextlib.contextmanager
    def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout_seconds: float | None,
        body: bytes | None = None,
        content_type: str = "",
    ) -> Iterator[http.client.HTTPResponse]:
        target = f"{self._prefix}{path}?{urlencode(query, errors='replace')}".removesuffix("?")
        with contextlib.closing(self._connect()) as connection:
            try:
                connection.sock.settimeout(timeout_seconds)
                connection.request(
                    method, target, body, self._headers | ({"Content-Type": content_type} if body else {})
                )
                response = connection.getresponse()
                if response.status >= 300:
                    raise self._refusal(response, is_for_model=body is not None)
                yield response
            except TimeoutError as error:
                raise Unreachable(f"The router at {self.url} did not answer in time.") from error
            except (OSError, http.client.HTTPException) as error:
                raise Unreachable(f"The connection to {self.url} broke. Has the router stopped?") from error

    def _connect(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        connection = kind(*self._address, timeout=CONNECT_SECONDS)
        try:
            connection.connect()
        except ConnectionRefusedError as error:
            advice = "Start one with `mlx-swap serve`, or give its address with --url."
            raise NotRunning(f"No router is running at {self.url}. {advice}") from error
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"Can't reach a router at {self.url}: {error}") from error
        return connection

    def _json(self, response: http.client.HTTPResponse, expected_key: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(body := json.loads(response.read()), dict) and expected_key in body:
                return body
        raise self._stranger(response)

    def _refusal(self, response: http.client.HTTPResponse, is_for_model: bool) -> ClientError:
        text = response.read().decode(errors="replace")
        try:
            error = json.loads(text)["error"]
            message = str(error["message"])
        except (ValueError, LookupError, TypeError):
            if is_for_model:  # a `command` or `url` server's errors are relayed in whatever shape they have
                return ClientError(f"The model's server answered {response.status}: {text[:400].strip()}")
            return self._stranger(response)
        if response.status == 401:
            problem = "refused the key" if self._headers else "needs a key"
            return Unreachable(f"The router at {self.url} {problem}. Give one with --api-key or MLX_SWAP_API_KEY.")
        message = message.replace("GET /v1/models lists", f"`mlx-swap {self._listing_command}` lists")
        if response.status >= 500 and (request_id := response.headers.get("X-Request-Id")):
            message += f"\nThe router's log has it as request {request_id}."
        return ClientError(message, error.get("code"))

    def _stranger(self, response: http.client.HTTPResponse) -> ClientError:
        return Unreachable(f"The server at {self.url} answered {response.status}, but not as mlx-swap does.")
