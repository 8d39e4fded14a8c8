"""Which handler answers each route of a dialect."""

from router.api.dialects import attachments, messages, ollama, responses
from router.api.service import Handler

DIALECT_ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/chat/completions": {"POST": attachments.chat},
    "/v1/messages": {"POST": messages.create},
    "/v1/messages/count_tokens": {"POST": messages.count},
    "/v1/responses": {"POST": responses.create},
    "/v1/responses/input_tokens": {"POST": responses.count},
    "/api/chat": {"POST": ollama.chat},
    "/api/generate": {"POST": ollama.generate},
    "/api/embed": {"POST": ollama.embed},
    "/api/embeddings": {"POST": ollama.embed},
    "/api/version": {"GET": ollama.version},
    "/api/tags": {"GET": ollama.tags},
    "/api/ps": {"GET": ollama.ps},
    "/api/show": {"POST": ollama.show},
    "/api/pull": {"POST": ollama.pull},
    "/api/create": {"POST": ollama.refuse},
    "/api/copy": {"POST": ollama.refuse},
    "/api/push": {"POST": ollama.refuse},
    "/api/delete": {"DELETE": ollama.refuse},
    "/api/blobs/": {"GET": ollama.refuse, "POST": ollama.refuse},
}
