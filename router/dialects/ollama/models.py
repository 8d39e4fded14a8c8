"""Models as Ollama's listings describe them, and the progress of their download."""

import hashlib
from dataclasses import dataclass

from router.dialects.documents import Json
from router.dialects.ollama.answer import LinesWriter, timestamp
from router.models.locate import Located

# The release whose API is followed. Clients compare it with the least that they need.
VERSION = "0.33.0"
_NEVER_SECONDS = 200 * 365 * 86400  # Ollama's CLI shows a date this far off as "Forever"
# A server that the router can't look into is taken for a chat server, since clients hide a model that can do nothing.
_ASSUMED_CAPABILITIES = ("completion", "tools")
# Editors learn that a model can fill in the middle by finding Go's `.Suffix` in its template. This is a Jinja comment.
_FILLS_IN = "{#- It fills in the middle, between {{ .Prompt }} and {{ .Suffix }}. -#}"


@dataclass(frozen=True)
class Card:
    name: str  # of a model or an alias
    model_name: str
    kind: str | None
    files: Located
    system: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.model_name}\n{self.files.digest}".encode(errors="replace")).hexdigest()

    def listed(self) -> Json:
        size = {"size": self.files.weights.size_bytes, "modified_at": timestamp(self.files.modified_at)}
        return self._named() | size | {"capabilities": self._capabilities()}

    def running(self, size_bytes: int, now: float, expires_in_seconds: float | None) -> Json:
        """On Apple silicon, all of a model's memory is the GPU's as well."""
        expires_at = now + min(_NEVER_SECONDS, _NEVER_SECONDS if expires_in_seconds is None else expires_in_seconds)
        sizes = {"size": size_bytes, "size_vram": size_bytes, "context_length": self.files.context_length or 0}
        return self._named() | sizes | {"expires_at": timestamp(expires_at)}

    def shown(self) -> Json:
        files = self.files
        architecture = files.architecture or files.details.family or "unknown"
        facts: Json = {"general.architecture": architecture}
        if files.details.parameter_count:
            facts["general.parameter_count"] = files.details.parameter_count
        if files.context_length:
            facts[f"{architecture}.context_length"] = files.context_length
        system = f'SYSTEM """{self.system}"""\n' if self.system else ""
        return {
            "modelfile": f"FROM {self.model_name}\n{system}",
            **({"system": self.system} if self.system else {}),
            "details": self._details(),
            "model_info": facts,
            "capabilities": self._capabilities(),
            "template": _FILLS_IN * ("insert" in self._capabilities()) + (files.details.template or ""),
            "parameters": f"num_ctx {files.context_length}" if files.context_length else "",
            "modified_at": timestamp(files.modified_at),
        }

    def _named(self) -> Json:
        tagged = self.name if ":" in self.name else f"{self.name}:latest"
        return {"name": tagged, "model": tagged, "digest": self.digest, "details": self._details()}

    def _details(self) -> Json:
        details = self.files.details
        return {
            "parent_model": "",
            "format": details.format or "",
            "family": details.family or "",
            "families": [details.family] if details.family else [],
            "parameter_size": details.parameter_size or "",
            "quantization_level": details.quantization or "",
        }

    def _capabilities(self) -> list[str]:
        return list(self.files.capabilities or (("embedding",) if self.kind == "embedding" else _ASSUMED_CAPABILITIES))


class PullWriter(LinesWriter):
    """The whole model counts as one layer."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self.done_bytes = self.total_bytes = 0

    def begin(self) -> list[Json]:
        return [{"status": "pulling manifest"}]

    def sign_of_life(self) -> list[Json]:
        if not self.total_bytes:
            return self.begin()
        layer = {"status": f"pulling {self._digest[:12]}", "digest": f"sha256:{self._digest}"}
        return [{**layer, "total": self.total_bytes, "completed": self.done_bytes}]

    def succeed(self) -> list[Json]:
        self.done_bytes = self.total_bytes
        return [*(self.sign_of_life() if self.total_bytes else ()), self.whole()]

    def whole(self) -> Json:
        return {"status": "success"}
