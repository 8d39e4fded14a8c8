"""What HAProxy does with a request: find the model's name, look it up in the map, and choose among its machines.

Each machine is a server of weight 0, which only `use-server` reaches. The one server with a weight is the front
itself, so it gets whatever HAProxy can't route, and each retry. Finding nothing is therefore always safe.

The map has two kinds of entry. A router's tag leads to its number. The SHA-1 of a name, which keeps users' text off
HAProxy's socket, leads to a value like `2/o2/l2/l3/shared/`: the home, each open machine, and each loaded one.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence

from router.calls.records import ID_HEADER, ID_PATTERN
from router.errors import ApiError
from router.front.placement import Route
from router.front.protocol import (
    CONVERSATION_HEADER,
    DECLINED_HEADER,
    DECLINED_STATUS,
    FRONT_HEADER,
    LOOPBACK,
    MACHINE_HEADER,
    NEW,
)

MAP, RUNTIME_SOCKET, PLACER_SOCKET = "places.map", "runtime", "placer"
PLACER = "front"
BUFFER_BYTES = 2**20  # how much of a body HAProxy searches, and the most that it can send again

# The tag in a request's `previous_response_id`, or in an item that is nothing but a reference. Python reads it too.
_IS_REFERENCE = r"\x22type\x22\s*:\s*(?:\x22item_reference\x22|null)"
STORED_ID = (
    rf"(?:\x22previous_response_id\x22\s*:|\x7b\s*(?:{_IS_REFERENCE}\s*\x2c\s*)?\x22id\x22\s*:"
    rf"(?=\s*\x22\w+\x22\s*(?:\x2c\s*{_IS_REFERENCE}\s*)?\x7d))\s*\x22[a-z]+_([0-9a-f]{{8}})[0-9a-f]{{24}}"
)
# It stops at a file's first zero byte, so a name that comes after the file is left to the front.
_IN_MULTIPART = r"(?s)^(?:.*?; name=\x22?model\x22?(?=\r).*?\r\n\r\n([^\r]+)\r\n)?.*"
_HAS_HISTORY = r"\x22role\x22\s*:\s*\x22assistant\x22|\x22function_call\x22|\x22context\x22\s*:\s*\x5b\s*\d"
_ERRORS = (
    ApiError(400, "invalid_request", "The request is not valid HTTP."),
    ApiError(408, "upload_stalled", "The request took too long to arrive."),
    ApiError(502, "machine_failed", "The machine stopped answering during this request."),
    ApiError(503, "front_unavailable", "The front can't take this request just now. Try again shortly."),
)


def entries(routes: Mapping[str, Route], tags: Mapping[str, int]) -> dict[str, str]:
    found = {tag: str(number) for tag, number in tags.items() if tag.isalnum()}
    for name, route in routes.items():
        marks = [*(f"o{number}" for number in route.open), *(f"l{number}" for number in route.loaded)]
        marks += ["shared"] * (len(route.loaded) > 1) + ["keeps"] * route.keeps_responses
        key = hashlib.sha1(name.encode(errors="replace"), usedforsecurity=False).hexdigest().upper()
        found[key] = f"{route.open[0]}/{'/'.join(marks)}/"
    return found


def text(descriptors: Sequence[int], names: Sequence[str], on_loopback: bool, most_connections: int) -> str:
    def for_each_machine(*lines: str) -> str:
        numbered = enumerate(names, 1)
        return "\n    ".join(
            line.replace("<n>", str(n)).replace("<name>", name) for n, name in numbered for line in lines
        )

    binds = "\n    ".join(f"bind fd@{descriptor}" for descriptor in descriptors)
    errors = "\n    ".join(map(_error_page, _ERRORS))
    conversation = "\n    ".join(_conversation_rules())
    less_busy = "if shared is_new { var(txn.places) -m sub /o<n>/ } { srv_conn(routers/<n>),sub(txn.least) lt 0 }"
    least_busy = for_each_machine(
        f"http-request set-var(txn.to) int(<n>) {less_busy}",
        f"http-request set-var(txn.least) srv_conn(routers/<n>) {less_busy}",
    )
    staying = for_each_machine(
        "http-request set-var(txn.to) int(<n>) if { var(txn.stay) -m int <n> } { var(txn.places) -m sub /l<n>/ }"
    )
    naming = for_each_machine(
        f"http-response set-header {MACHINE_HEADER} <name> if {{ srv_id <n> }} !declined",
        f"http-response sc-set-gpt0(0) <n> if has_opening {{ res.fhdr({MACHINE_HEADER}) -m str <name> }}",
    )
    servers = for_each_machine("server <n> 0.0.0.0:1 id <n> weight 0 disabled")
    statuses = "\n    ".join(
        f"http-response set-status {status} if {{ res.hdr_val({DECLINED_HEADER}) {status} }}"
        for status in (401, 404, 502, 503, 507)
    )
    return rf"""
global
    stats socket unix@{RUNTIME_SOCKET} mode 600 level admin
    maxconn {most_connections}
    tune.bufsize {BUFFER_BYTES}
    nbthread 1

defaults
    mode http
    option abortonclose
    timeout connect 1s
    timeout http-request 30s
    timeout http-keep-alive 1h
    # A request is silent while its model queues, downloads and loads. The routers keep the real deadlines.
    timeout client 1h
    timeout server 24d
    timeout tunnel 24d
    {errors}

frontend clients
    {binds}
    http-request set-header {FRONT_HEADER} {LOOPBACK if on_loopback else "network"}
    http-request del-header {CONVERSATION_HEADER}
    http-request set-header {ID_HEADER} %[uuid()] unless {{ req.fhdr({ID_HEADER}) -m reg '^{ID_PATTERN}$' }}
    http-request set-var(txn.id) req.fhdr({ID_HEADER})
    http-after-response set-header {ID_HEADER} %[var(txn.id)]
    acl socket req.hdr(upgrade) -i websocket
    acl of_all_machines path_reg ^(/v1)?/models ^/api/(?!(chat|generate|embed|embeddings)$)
    use_backend routers if METH_POST !of_all_machines || socket || {{ path_beg /upstream/ }}
    default_backend {PLACER}

backend {PLACER}
    server {PLACER} unix@{PLACER_SOCKET}

backend routers
    # Only what no router has begun is tried again.
    retries 1
    retry-on conn-failure {DECLINED_STATUS}
    option redispatch 1

    acl upstream path_beg /upstream/
    acl multipart req.hdr(content-type) -i -m beg multipart/
    acl encoded req.hdr(content-encoding) -m found
    acl responses path_reg ^(/v1)?/responses
    http-request set-var(txn.name) path,field(3,/),url_dec if upstream
    http-request set-var(txn.name) url_param(model),url_dec(1) if !upstream !METH_POST
    http-request wait-for-body time 5m if !upstream METH_POST
    http-request set-var(txn.name) req.body,json_query('$.model') if !upstream !multipart !encoded
    http-request set-var(txn.name) 'req.body,regsub("{_IN_MULTIPART}","\1")' if !upstream multipart !encoded
    http-request set-var(txn.places) var(txn.name),sha1,hex,map({MAP})
    acl partly_read req.body_len ge {BUFFER_BYTES - 64 * 1024}
    http-request unset-var(txn.places) if responses partly_read
    http-request set-var(txn.to) var(txn.places),field(1,/)

    # A first turn goes to the open machine that is least busy, and a later one follows it. If the table has no entry,
    # the conversation began while the model had only its home.
    stick-table type integer size 100k expire 1d store gpt0
    acl placed var(txn.places) -m found
    acl shared var(txn.places) -m sub /shared/
    acl keeps var(txn.places) -m sub /keeps/
    acl has_choice var(txn.has_choice) -m found
    acl has_opening var(txn.opening) -m found
    acl is_new var(txn.is_new) -m found
    http-request set-var(txn.has_choice) bool(1) if !placed || shared !responses || shared !keeps
    http-request set-var(txn.is_new) bool(1) if has_choice multipart || has_choice !encoded !partly_read !{{ req.body -m reg '{_HAS_HISTORY}' }}
    {conversation}
    http-request track-sc0 var(txn.opening) if has_opening
    http-request set-var(txn.stay) sc_get_gpt0(0) if has_opening !is_new
    http-request set-header {CONVERSATION_HEADER} %[var(txn.stay)] if has_opening !is_new
    http-request set-header {CONVERSATION_HEADER} {NEW} if is_new
    http-request set-var(txn.least) int({most_connections + 1}) if is_new
    {least_busy}

    # A stored response is on one machine. If the model isn't loaded there, the front decides.
    acl refers var(txn.owner) -m found
    http-request set-var(txn.owner) 'req.body,regsub("(?s)^(?:.*{STORED_ID})?.*","\1"),map({MAP})' if responses placed
    http-request set-var(txn.stay) var(txn.owner) if refers
    http-request unset-var(txn.to) if refers
    {staying}

    acl declined res.hdr({DECLINED_HEADER}) -m found
    {naming}
    {statuses}
    http-response del-header {DECLINED_HEADER}

    use-server %[var(txn.to)] if {{ var(txn.to) -m found }}
    server {PLACER} unix@{PLACER_SOCKET} id {len(names) + 1}
    {servers}
"""  # noqa: E501


def _conversation_rules() -> Iterator[str]:
    """A conversation is known by a hash of its first user message, and of the fields that tell sessions apart."""

    def field(path: str) -> str:
        return f"req.body,json_query('$.{path}')"

    unknown = "if has_choice !multipart !has_opening"
    for message in (f"{name}[{index}]" for name in ("messages", "input") for index in range(3)):
        for content in ("content[0].text", "content[1].text", "content"):
            is_users = f"{{ {field(f'{message}.role')} -m str user }}"
            yield f"http-request set-var(txn.opening) {field(f'{message}.{content}')},crc32 {unknown} {is_users}"
    yield f"http-request set-var(txn.opening) {field('input')},crc32 {unknown} responses"
    for path in ("messages[0].content", "prompt_cache_key", "metadata.user_id"):
        yield f"http-request set-var(txn.opening) {field(path)},djb2,xor(txn.opening) if has_opening"


def _error_page(error: ApiError) -> str:
    body = json.dumps({"type": "error", **error.body()}).replace("'", r"\u0027")
    return f"http-error status {error.status} content-type application/json string '{body}'"
