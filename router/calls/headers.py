"""Which headers cross the proxy. The rest belong to one hop, or to the router."""

from functools import lru_cache
from urllib.parse import quote

from multidict import CIMultiDict, CIMultiDictProxy, istr

from router.config import Model
from workers.contract.protocol import KEY_HEADER, MODEL_HEADER, PRIORITY_HEADER

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"}
_HOP_BY_HOP |= {"proxy-authenticate", "proxy-authorization"}
_NOT_TO_WORKER = frozenset(
    _HOP_BY_HOP
    | {"host", "content-length", "expect", "authorization", "x-api-key"}
    | {name.lower() for name in (MODEL_HEADER, PRIORITY_HEADER, KEY_HEADER)}
)
_NOT_TO_CLIENT = frozenset(_HOP_BY_HOP)
_MODEL_HEADER, _PRIORITY_HEADER = istr(MODEL_HEADER), istr(PRIORITY_HEADER)


def _passed(headers: CIMultiDictProxy[str], dropped: frozenset[str], prefix: str) -> CIMultiDict[str]:
    names, passed = tuple(headers), headers.copy()
    if len(names) < len(headers):  # of a name repeated in two spellings, aiohttp's client would send only the last
        spellings = {name.lower(): name for name in names}
        passed = CIMultiDict((spellings[name.lower()], value) for name, value in headers.items())
    for name in _dropped_among(names, dropped, prefix):
        passed.popall(name, None)
    for options in headers.getall("Connection", ()):
        for name in options.split(","):
            passed.popall(name.strip(), None)
    return passed


@lru_cache(maxsize=64)
def _dropped_among(names: tuple[str, ...], dropped: frozenset[str], prefix: str) -> list[str]:
    """A client or a server sends the same names every time."""
    return [name for name in names if name.lower() in dropped or name.lower().startswith(prefix)]


def to_worker(
    sent: CIMultiDictProxy[str], model: Model, name_as_sent: str, priority: str, key_id: str = ""
) -> CIMultiDict[str]:
    headers = _passed(sent, _NOT_TO_WORKER, "sec-websocket-")
    if model.builtin:
        headers[_MODEL_HEADER] = quote(name_as_sent, errors="replace")
        headers[_PRIORITY_HEADER] = priority
        if key_id:
            headers[KEY_HEADER] = key_id
    elif key := model.entry.api_key:
        headers["Authorization"] = f"Bearer {key}"
        if "anthropic-version" in sent:
            headers["x-api-key"] = key
    return headers


def to_client(received: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _passed(received, _NOT_TO_CLIENT, "access-control-")
