"""Who gets in. Everything here is decided from the request's head, before its body is read."""

from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from router.calls.caller import ANYONE, Caller, key_digest
from router.calls.sockets import KEY_PROTOCOL, offered_protocols
from router.config import Config, Key
from router.config.resolved import is_loopback
from router.config.schema import PRIORITIES
from router.errors import ApiError
from router.front.protocol import FRONT_HEADER, LOOPBACK

_LOCAL_HOSTS = ("host.docker.internal", "host.containers.internal", "0.0.0.0")
# The schemes that Ollama allows. Only an installed program can give a page one of them: a browser sends `null` for a
# file, and a web site's origin is always http or https.
_DESKTOP_ORIGINS = ("app://", "file://", "tauri://", "vscode-file://", "vscode-webview://")


def check(request: web.BaseRequest, config: Config, *, is_open: bool) -> None:
    settings, headers = config.settings, request.headers
    keys = config.keys
    host = headers.get("Host")
    # A web page can point its own name at 127.0.0.1, and would then count as the same origin.
    checks_host = not keys and (config.on_loopback or settings.allowed_hosts or headers.get(FRONT_HEADER) == LOOPBACK)
    if checks_host and host and not _is_allowed_host(host, settings.allowed_hosts):
        raise ApiError(403, "host_not_allowed", f"Host {host[:100]!r} is not allowed. Add it to allowed_hosts.")
    if (origin := headers.get("Origin")) is not None:
        if not is_allowed_origin(origin, host, settings.allowed_origins):
            message = f"Origin {origin[:100]!r} is not allowed. Add it to allowed_origins."
            raise ApiError(403, "origin_not_allowed", message)
    elif not (keys or is_open or "*" in settings.allowed_origins) and headers.get("Sec-Fetch-Site") == "cross-site":
        # A page's <img> or link sends no Origin, but could still load a model.
        raise ApiError(403, "origin_not_allowed", "Another site sent the browser here. Open the address directly.")
    if keys and not (is_open or is_preflight(request)):
        _find_key(request, keys)


def caller(request: web.BaseRequest, config: Config) -> Caller:
    key = _find_key(request, config.keys) if config.keys else None
    priority = request.headers.get("X-Priority", "").strip().lower() or None
    if priority and priority not in PRIORITIES:
        raise ApiError(400, "invalid_priority", f"X-Priority must be high, normal or low, not {priority[:40]!r}.")
    if not (key or priority):
        return ANYONE
    return Caller(key, key is None or key.admin or not config.settings.admin_keys, priority)


def key_holder(request: web.BaseRequest, config: Config) -> Caller:
    """Who it is, whatever else is wrong with the request."""
    return Caller(_find_key(request, config.keys)) if config.keys else ANYONE


def require_admin(request: web.BaseRequest, config: Config, *, of_all_models: bool = False) -> Caller:
    if not (who := caller(request, config)).is_admin:
        raise ApiError(403, "admin_only", "This needs one of the admin_keys.")
    if of_all_models and who.is_bounded:
        raise ApiError(403, "admin_only", "This concerns every model, so it needs a key without a list of `models`.")
    return who


def cors_headers(request: web.BaseRequest, config: Config) -> dict[str, str]:
    if not (origin := request.headers.get("Origin")):
        return {}
    if not is_allowed_origin(origin, None, config.settings.allowed_origins):  # the router's own needs no permission
        return {"Vary": "Origin"}
    return {"Vary": "Origin", "Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def _find_key(request: web.BaseRequest, keys: tuple[Key, ...]) -> Key:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    offered += [
        name.removeprefix(KEY_PROTOCOL) for name in offered_protocols(request) if name.startswith(KEY_PROTOCOL)
    ][:1]
    # Only digests are compared, so the time taken tells nothing about any key.
    known = _by_digest(keys)
    if found := [key for secret in offered if secret and (key := known.get(key_digest(secret)))]:
        return max(found, key=lambda key: key.admin)
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise ApiError(401, "invalid_api_key", message)


@lru_cache(maxsize=2)
def _by_digest(keys: tuple[Key, ...]) -> dict[str, Key]:
    return {key_digest(key.key): key for key in keys}


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    return is_loopback(name) or name.endswith(".localhost")


@lru_cache(maxsize=256)
def _is_allowed_host(host: str, allowed: tuple[str, ...]) -> bool:
    name = _hostname(f"//{host}")
    listed = any(fnmatchcase(form, glob.lower()) for glob in allowed for form in (name, host.lower()))
    return listed or _is_local(name) or name in _LOCAL_HOSTS


@lru_cache(maxsize=256)
def is_allowed_origin(origin: str, host: str | None, allowed: tuple[str, ...]) -> bool:
    origin = origin.lower()
    is_own = host is not None and origin.partition("://")[2] == host.lower()
    is_local = origin.startswith(_DESKTOP_ORIGINS) or _is_local(name := _hostname(origin)) or name == "0.0.0.0"
    return is_own or is_local or any(fnmatchcase(origin, glob.lower().rstrip("/")) for glob in allowed)
