"""Which headers cross the proxy. The rest belong to one hop, or to the router."""

from urllib.parse import quote

from multidict import CIMultiDict, CIMultiDictProxy, istr

from router.config import Model
from workers.protocol import MODEL_HEADER

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"}
_HOP_BY_HOP |= {"proxy-authenticate", "proxy-authorization"}
_NOT_TO_WORKER = frozenset(
    _HOP_BY_HOP | {"host", "content-length", "expect", "authorization", "x-api-key", MODEL_HEADER.lower()}
)
_NOT_TO_CLIENT = frozenset(_HOP_BY_HOP)
_MODEL_HEADER = istr(MODEL_HEADER)


def _passed(headers: CIMultiDictProxy[str], dropped: frozenset[str], prefix: str) -> CIMultiDict[str]:
    if "Connection" in headers:
        dropped = dropped.union(",".join(headers.getall("Connection")).lower().replace(" ", "").split(","))
    return CIMultiDict(
        [item for item in headers.items() if (name := item[0].lower()) not in dropped and not name.startswith(prefix)]
    )


def to_worker(sent: CIMultiDictProxy[str], model: Model, name_as_sent: str) -> CIMultiDict[str]:
    headers = _passed(sent, _NOT_TO_WORKER, "sec-websocket-")
    if model.builtin:
        headers[_MODEL_HEADER] = quote(name_as_sent, errors="replace")
    elif key := model.entry.api_key:
        headers["Authorization"] = f"Bearer {key}"
        if "anthropic-version" in sent:
            headers["x-api-key"] = key
    return headers


def to_client(received: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _passed(received, _NOT_TO_CLIENT, "access-control-")
